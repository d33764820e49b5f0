package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/goverbs/goverbs/rdmacm"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

// receives is how many requests can arrive before the server has looked at any. It need not grow
// with the clients: a device that finds no receive sends again a moment later.
const receives = 32

type limits struct {
	keys, clients int
	// timeout is how long a client's device may take to answer, and how long a client may be
	// silent before the server checks that it is still there.
	timeout time.Duration
}

// A server has one goroutine that accepts, one that receives for all, and a session for each client.
type server struct {
	limits
	logf     func(format string, args ...any)
	listener *rdmacm.Listener
	dev      *uverbs.Device
	pd       *uverbs.PD
	srq      *uverbs.SRQ
	requests *uverbs.CQ // the completions of the SRQ's receives
	buffers  *uverbs.MR // maxRequest bytes for each of those
	values   *uverbs.MR // maxValue bytes for each of the store's slots
	store    *store

	mu       sync.Mutex
	sessions map[uint64]*session // by the Tag of their QPs
	lastTag  uint64
}

// listen makes a server, which must then be served.
func listen(address string, l limits, logf func(string, ...any)) (*server, error) {
	listener, err := rdmacm.Listen(address, nil)
	if err != nil {
		return nil, err
	}
	s := &server{limits: l, logf: logf, listener: listener, store: newStore(l.keys, l.clients), sessions: map[uint64]*session{}}
	if err := s.setUp(); err != nil {
		return nil, errors.Join(err, listener.Close(), s.dev.Close())
	}
	return s, nil
}

func (s *server) setUp() (err error) {
	// An SRQ serves one device: the one that has our address, or with a wildcard the first.
	if s.dev, err = uverbs.Open(s.listener.Device()); err != nil {
		return err
	}
	if s.pd, err = s.dev.NewPD(); err != nil {
		return err
	}
	if s.values, err = s.pd.Alloc((s.keys+s.clients)*maxValue, uverbs.MRConfig{Access: uverbs.LocalWrite | uverbs.RemoteRead}); err != nil {
		return err
	}
	if s.buffers, err = s.pd.Alloc(receives*maxRequest, uverbs.MRConfig{}); err != nil {
		return err
	}
	// A receive is posted again only once its completion has been polled, so this CQ cannot overflow.
	if s.requests, err = s.dev.NewCQ(uverbs.CQConfig{Depth: receives}); err != nil {
		return err
	}
	if s.srq, err = s.pd.NewSRQ(uverbs.SRQConfig{Depth: receives}); err != nil {
		return err
	}
	for id := uint64(1); id <= receives && err == nil; id++ {
		err = s.post(id)
	}
	return err
}

// Receives have IDs from 1, which tells them from sends and reads even when they have failed.
func offsetOf(id uint64) int { return int(id-1) * maxRequest }

func (s *server) post(id uint64) error {
	return s.srq.RecvOne(id, s.buffers.Slice(offsetOf(id), maxRequest))
}

// serve runs until ctx ends, which is no error, or the device fails. It then disconnects the
// clients and frees everything.
func (s *server) serve(ctx context.Context) error {
	running, stop := context.WithCancelCause(ctx)
	var wg sync.WaitGroup
	wg.Go(func() { stop(s.receive(running)) })
	stop(s.accept(running, &wg))
	err := s.listener.Close()
	wg.Wait()
	if ctx.Err() == nil {
		err = context.Cause(running)
	}
	return errors.Join(err, s.dev.Close())
}

func (s *server) accept(ctx context.Context, wg *sync.WaitGroup) error {
	for {
		request, err := s.listener.Next(ctx)
		if err != nil && (ctx.Err() != nil || s.listener.Err() != nil) {
			return err
		} else if err != nil { // A shortage passes when a client leaves.
			s.logf("%v", err)
			time.Sleep(time.Second)
			continue
		}
		wg.Go(func() {
			err := s.serveClient(ctx, request)
			if ctx.Err() == nil && !errors.Is(err, rdmacm.ErrDisconnected) {
				s.logf("dropped %v: %v", request.Remote, err)
			}
		})
	}
}

// receive hands each request to its session. It never waits for one, so no client can hold it up.
func (s *server) receive(ctx context.Context) error {
	var batch [receives]work.Completion
	for ctx.Err() == nil {
		n, err := s.requests.Wait(ctx, batch[:])
		if err != nil {
			return err
		}
		for _, c := range batch[:n] {
			s.deliver(c)
			if err := s.post(c.ID); err != nil {
				return err
			}
		}
	}
	return ctx.Err()
}

func (s *server) deliver(c work.Completion) {
	s.mu.Lock()
	to := s.sessions[c.Tag]
	s.mu.Unlock()
	switch {
	case to == nil: // It has gone. Tags are never reused, as QP numbers are.
	case c.Err() != nil:
		to.end(c.Err())
	case c.Kind != work.KindRecv: // The buffer still holds an older request.
		to.end(fmt.Errorf("%w: a write in place of a message", errProtocol))
	default:
		select {
		case to.inbox <- bytes.Clone(s.buffers.Bytes()[offsetOf(c.ID):][:c.Length]):
		default:
			to.end(fmt.Errorf("%w: it did not wait for a reply", errProtocol))
		}
	}
}

// admit gives a session a tag, unless there are too many.
func (s *server) admit(c *session) (tag uint64, ok bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(s.sessions) == s.clients {
		return 0, false
	}
	s.lastTag++
	s.sessions[s.lastTag] = c
	return s.lastTag, true
}

func (s *server) forget(tag uint64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.sessions, tag)
}
