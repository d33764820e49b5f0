package netlinkls

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"runtime/debug"
	"sync"
	"sync/atomic"
	"time"

	"github.com/goverbs/goverbs/internal/netlink"
)

// A session is the state of one call to Serve.
type session struct {
	socket     socket
	paths      PathResolver
	addrs      AddrResolver
	timeout    time.Duration
	log        *slog.Logger
	slots      chan struct{} // holds a token for each call to a resolver
	maxWaiting int
	ctx        context.Context
	cancel     context.CancelCauseFunc

	stalled atomic.Int64 // calls still running after their requests were failed

	mu       sync.Mutex
	pending  int           // requests admitted and not yet replied to
	drained  chan struct{} // made when admission stops, and closed once none is pending
	lastWarn map[string]time.Time
}

// A job is a decoded request.
type job struct {
	request string // for the log
	// resolve returns the attributes of the reply.
	resolve func(context.Context) ([]byte, error)
}

var (
	errNoResolver = errors.New("no resolver")
	errBusy       = errors.New("too many requests are waiting")
	errStalled    = errors.New("every call to the resolver has stalled")
	errTimeout    = fmt.Errorf("no answer in time: %w", context.DeadlineExceeded)
)

// A resolverError is an error that a resolver returned. It is no fault of the server.
type resolverError struct{ error }

func (s *session) serve() error {
	for {
		messages, sender, err := s.socket.receive()
		switch {
		case errors.Is(err, errOverrun):
			s.warn("requests were lost, and the kernel asks the administrator for those", "error", err)
		case errors.Is(err, errMalformed):
			s.warn("ignored a datagram", "error", err)
		case err != nil:
			return err
		case sender != kernelID:
			s.warn("ignored a message that is not from the kernel: is ibacm running too?", "sender", sender)
		default:
			for _, m := range messages {
				s.handle(m)
			}
		}
	}
}

// handle never waits, so that the socket is always being read.
func (s *session) handle(m netlink.Message) {
	if m.Type == netlink.TypeError {
		if err := m.Err(); err != nil {
			s.warn("the kernel refused a reply", "error", err)
		}
		return
	}
	if m.Flags&netlink.FlagRequest == 0 {
		return
	}
	j, err := s.decode(m)
	if err != nil {
		s.reply(m, "malformed", nil, err)
		return
	}
	if err := s.admit(); err != nil {
		s.reply(m, j.request, nil, err)
		return
	}
	ctx, cancel := context.WithTimeoutCause(s.ctx, s.timeout, errTimeout)
	go func() {
		defer s.release()
		defer cancel()
		data, err := s.run(ctx, j)
		s.reply(m, j.request, data, err)
	}()
}

func (s *session) decode(m netlink.Message) (job, error) {
	switch m.Type {
	case kindResolve:
		r, err := decodePathRequest(m.Data)
		return job{r.String(), func(ctx context.Context) ([]byte, error) { return s.resolvePath(ctx, r) }}, err
	case kindIPResolve:
		r, err := decodeAddrRequest(m.Data)
		return job{r.String(), func(ctx context.Context) ([]byte, error) { return s.resolveAddr(ctx, r) }}, err
	}
	return job{}, fmt.Errorf("unknown type of request %#x", m.Type)
}

func (s *session) resolvePath(ctx context.Context, r PathRequest) ([]byte, error) {
	if s.paths == nil {
		return nil, resolverError{errNoResolver}
	}
	paths, err := s.paths.ResolvePath(ctx, r)
	if err != nil {
		return nil, resolverError{err}
	}
	return encodePaths(paths, r.Use)
}

func (s *session) resolveAddr(ctx context.Context, r AddrRequest) ([]byte, error) {
	if s.addrs == nil {
		return nil, resolverError{errNoResolver}
	}
	gid, err := s.addrs.ResolveAddr(ctx, r)
	if err != nil {
		return nil, resolverError{err}
	}
	return encodeGID(gid)
}

func (s *session) admit() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case s.drained != nil:
		return ErrServerClosed
	case s.stalled.Load() >= int64(cap(s.slots)):
		return errStalled
	case s.pending-cap(s.slots) >= s.maxWaiting:
		return errBusy
	}
	s.pending++
	return nil
}

func (s *session) release() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.pending--; s.pending == 0 && s.drained != nil {
		close(s.drained)
	}
}

// run calls the resolver in a goroutine of its own, so that it can return when
// ctx ends even if the resolver does not.
func (s *session) run(ctx context.Context, j job) ([]byte, error) {
	select {
	case s.slots <- struct{}{}:
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	}
	var data []byte
	err := errors.New("the resolver panicked or ended its goroutine")
	var finished atomic.Bool // by the call's return or by ctx, whichever is first
	done := make(chan struct{})
	go func() {
		defer func() {
			if p := recover(); p != nil {
				s.log.Error("the resolver panicked", "request", j.request, "panic", p, "stack", string(debug.Stack()))
			}
			if finished.Swap(true) {
				s.stalled.Add(-1)
			}
			<-s.slots
			close(done)
		}()
		if ctx.Err() != nil {
			err = context.Cause(ctx)
			return
		}
		data, err = j.resolve(ctx)
	}()
	select {
	case <-done:
	case <-ctx.Done():
		if !finished.Swap(true) {
			s.stalled.Add(1)
			return nil, context.Cause(ctx)
		}
	}
	return data, err
}

func (s *session) reply(m netlink.Message, request string, data []byte, err error) {
	reply := netlink.Message{Type: m.Type, Seq: m.Seq, Data: data}
	if err != nil {
		reply = failure(m)
	}
	if err := s.socket.send(reply); err != nil {
		s.warn("could not reply", "error", err)
	}
	switch _, refused := errors.AsType[resolverError](err); {
	case err == nil:
		s.log.Debug("answered", "request", request)
	case refused, errors.Is(err, ErrServerClosed):
		s.log.Debug("left to the kernel", "request", request, "reason", err)
	default:
		s.warn("failed a request", "request", request, "error", err)
	}
}

// warn logs each message at most once a second, and its repeats at the debug
// level, because failures come in bursts.
func (s *session) warn(msg string, args ...any) {
	level := slog.LevelDebug
	s.mu.Lock()
	if time.Since(s.lastWarn[msg]) >= time.Second {
		s.lastWarn[msg], level = time.Now(), slog.LevelWarn
	}
	s.mu.Unlock()
	s.log.Log(s.ctx, level, msg, args...)
}

// drain stops admitting requests. Its channel closes once all have replies.
func (s *session) drain() <-chan struct{} {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.drained == nil {
		s.drained = make(chan struct{})
		if s.pending == 0 {
			close(s.drained)
		}
	}
	return s.drained
}

// stop fails the requests under way, and then closes the socket.
func (s *session) stop() {
	drained := s.drain()
	s.cancel(ErrServerClosed)
	<-drained
	s.socket.close()
}
