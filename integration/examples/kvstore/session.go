package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/goverbs/goverbs/rdmacm"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

// A session is the server's side of one connection. It has its own goroutine and its own send CQ,
// so it can wait for a slow client without keeping the others waiting.
type session struct {
	*server
	inbox chan []byte
	end   context.CancelCauseFunc

	qp   *uverbs.QP
	held *slot // the one that the client may be reading, or that is being filled from it
}

// serveClient returns why the connection ended.
func (s *server) serveClient(ctx context.Context, request *rdmacm.Request) error {
	ctx, end := context.WithCancelCause(ctx)
	defer end(nil)
	c := &session{server: s, inbox: make(chan []byte, 1), end: end}
	tag, ok := s.admit(c)
	if !ok {
		return refuse(request, errors.New("too many clients"))
	}
	defer s.forget(tag)
	// The order matters: deferred calls run last to first, so the QP is closed, and the device has
	// finished with the slot, before anyone else can have it.
	defer func() { s.store.release(c.held) }()

	sends, err := s.dev.NewCQ(uverbs.CQConfig{Depth: 1})
	if err != nil {
		return refuse(request, err)
	}
	defer sends.Close()
	c.qp, err = s.pd.NewQP(uverbs.QPConfig{
		Port: request.Port, SendCQ: sends, RecvCQ: s.requests, SRQ: s.srq, Tag: tag,
		SendDepth: 1, MaxInline: headerSize, InitiatorDepth: 1,
	})
	if err != nil {
		return refuse(request, err)
	}
	defer c.qp.Close()
	defer c.drain()

	handshake, cancel := context.WithTimeout(ctx, s.timeout)
	defer cancel()
	conn, err := request.Accept(handshake, c.qp, nil)
	if err != nil {
		return cmp.Or(context.Cause(ctx), err) // A request can overtake the handshake's last message.
	}
	defer conn.Close()
	end(c.run(ctx, conn))
	return context.Cause(ctx)
}

func refuse(request *rdmacm.Request, reason error) error {
	return errors.Join(reason, request.Reject(fmt.Appendf(nil, "%.100s", reason)))
}

// drain gives back to the SRQ whatever receives the QP had taken from it.
func (c *session) drain() {
	ctx, cancel := context.WithTimeout(context.Background(), c.timeout)
	defer cancel()
	left, err := c.qp.Drain(ctx)
	for _, done := range left {
		if done.ID != 0 {
			err = errors.Join(err, c.post(done.ID))
		}
	}
	if err != nil {
		c.logf("drain %v: %v", c.qp, err)
	}
}

func (c *session) run(ctx context.Context, conn *rdmacm.Conn) (err error) {
	for err == nil {
		select {
		case request := <-c.inbox:
			err = c.answer(ctx, request)
		case <-time.After(c.timeout):
			err = c.probe(ctx)
		case <-conn.Done():
			err = conn.Err()
		case <-ctx.Done():
			err = ctx.Err()
		}
	}
	return err
}

// probe finds a client whose machine has vanished, which says nothing. The client's device
// acknowledges a write of no bytes, and its program never knows.
func (c *session) probe(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, c.timeout)
	defer cancel()
	return await(ctx, c.qp, c.qp.WriteInline(0, nil, work.Remote{}, 0))
}

func (c *session) answer(ctx context.Context, message []byte) error {
	ctx, cancel := context.WithTimeout(ctx, c.timeout)
	defer cancel()
	request, key, err := decode(message)
	if err != nil {
		return err
	}
	// A new request means that the client has finished reading the last value.
	c.store.release(c.held)
	c.held = nil

	reply := header{Code: codeNotFound}
	switch request.Code {
	case codeGet:
		if c.held = c.store.get(key); c.held != nil {
			reply = header{Code: codeOK, Length: uint32(c.held.length), Value: c.values.Remote(c.held.offset)}
		}
	case codePut:
		// The value goes into a slot that no key names yet, so nobody can get half of it.
		c.held = c.store.reserve(int(request.Length))
		if err := read(ctx, c.qp, c.values.Slice(c.held.offset, c.held.length), request.Value); err != nil {
			return err
		}
		reply.Code = codeFull
		if c.store.put(key, c.held) {
			reply.Code = codeOK
		}
	case codeDelete:
		if c.store.delete(key) {
			reply.Code = codeOK
		}
	default:
		return fmt.Errorf("%w: a request with code %d", errProtocol, request.Code)
	}
	return await(ctx, c.qp, c.qp.SendInline(0, encode(reply, ""), 0))
}
