package mad

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"sync"
	"time"

	"github.com/goverbs/goverbs/uverbs"
)

// ClientConfig tunes a [Client]. Nil and zero mean the defaults.
type ClientConfig struct {
	// Timeout is how long each attempt waits, at most an hour. The default is
	// one second.
	Timeout time.Duration
	// Retries is how often a request is sent again, from 1 to 99. It is 2 if
	// zero, and uverbs.None means never.
	Retries int
	// MaxInFlight bounds the requests under way; others wait their turn. The
	// default is 32.
	MaxInFlight int
}

// A Client sends requests and matches their responses. It is safe for
// concurrent use.
type Client struct {
	transport Transport
	timeout   time.Duration
	attempts  int
	slots     chan struct{}

	close func() error
	// life ends when the client is closed or its transport fails. Its cause says which.
	life context.Context

	mu      sync.Mutex
	lastTID uint32
	calls   map[uint32]*call
}

// A call is a request under way. Each attempt has its own TID, because the
// kernel refuses one that it is still waiting on.
type call struct {
	class   Class
	results chan result // has room for one result for each attempt
}

type result struct {
	tid uint32
	msg *Message
	err error
}

// NewClient returns a client that owns t: nothing else may receive from it, and
// Close closes it. If the config is invalid, NewClient closes t itself.
func NewClient(t Transport, config *ClientConfig) (*Client, error) {
	if t == nil {
		return nil, errNoTransport
	}
	cfg := *cmp.Or(config, &ClientConfig{})
	var err error
	switch {
	case cfg.Timeout < 0 || cfg.Timeout > time.Hour:
		err = fmt.Errorf("ClientConfig.Timeout is %v: want 0 to 1h", cfg.Timeout)
	case cfg.Retries < uverbs.None || cfg.Retries > 99:
		err = fmt.Errorf("ClientConfig.Retries is %d: want 0 to 99, or uverbs.None", cfg.Retries)
	case cfg.MaxInFlight < 0:
		err = fmt.Errorf("ClientConfig.MaxInFlight is %d: want 0 or more", cfg.MaxInFlight)
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("%w: %w", uverbs.ErrInvalid, err), t.Close())
	}
	c := &Client{
		transport: t,
		timeout:   cmp.Or(cfg.Timeout, time.Second),
		attempts:  1 + max(cmp.Or(cfg.Retries, 2), 0),
		slots:     make(chan struct{}, cmp.Or(cfg.MaxInFlight, 32)),
		lastTID:   rand.Uint32(),
		calls:     make(map[uint32]*call),
	}
	var stop context.CancelCauseFunc
	var receiver sync.WaitGroup
	c.life, stop = context.WithCancelCause(context.Background())
	c.close = sync.OnceValue(func() error {
		stop(uverbs.ErrClosed)
		defer receiver.Wait()
		return t.Close()
	})
	receiver.Go(func() { stop(c.receive()) })
	return c, nil
}

var (
	errNoClient    = fmt.Errorf("%w: the Client is nil, or was not made by NewClient", uverbs.ErrInvalid)
	errNoTransport = fmt.Errorf("%w: the Transport is nil", uverbs.ErrInvalid)
)

func (c *Client) ok() bool { return c != nil && c.transport != nil }

func (c *Client) checkCall(m *Message) error {
	switch {
	case !c.ok():
		return errNoClient
	case m == nil:
		return fmt.Errorf("%w: the Message is nil", uverbs.ErrInvalid)
	}
	return nil
}

// Close closes the transport. Requests under way, and later ones, fail with an
// error matching uverbs.ErrClosed. It may be called twice.
func (c *Client) Close() error {
	if !c.ok() {
		return nil
	}
	return c.close()
}

// Local describes the client's port as it is now.
func (c *Client) Local() (Local, error) {
	if !c.ok() {
		return Local{}, errNoClient
	}
	return c.transport.Local()
}

// Send sends a message that has no response, with the TID that it holds. It
// neither changes nor keeps m.
func (c *Client) Send(to Addr, m *Message) error {
	if err := c.checkCall(m); err != nil {
		return err
	}
	if err := send(c.transport, to, m, 0); err != nil {
		return fmt.Errorf("%s to %v: %w", m.op(), to, err)
	}
	return nil
}

func send(t Transport, to Addr, m *Message, timeout time.Duration) error {
	b, err := m.MarshalBinary()
	if err != nil {
		return err
	}
	return t.Send(Packet{Addr: to, Data: b, Timeout: timeout})
}

// Do sends a request and waits for its response, which belongs to the caller.
// It neither changes nor keeps req, so concurrent calls may share one.
//
// It tries again, with a new TID, after a timeout and after a busy response, so
// a request should be safe to repeat. A late response to an earlier attempt
// still counts. If none comes, the error matches [ErrTimeout]. If the response
// has a [Status], that is the error, and the response is returned too.
func (c *Client) Do(ctx context.Context, to Addr, req *Message) (*Message, error) {
	if err := c.checkCall(req); err != nil {
		return nil, err
	}
	resp, err := c.do(ctx, to, *req)
	if err != nil {
		err = fmt.Errorf("%s to %v: %w", req.op(), to, err)
	}
	return resp, err
}

func (c *Client) do(ctx context.Context, to Addr, req Message) (*Message, error) {
	if req.isResponse() {
		return nil, fmt.Errorf("%w: the method is a response's, not a request's", uverbs.ErrInvalid)
	}
	select {
	case c.slots <- struct{}{}:
		defer func() { <-c.slots }()
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	call := &call{class: req.Class, results: make(chan result, c.attempts)}

	var busy *Message
	for left := c.attempts; left > 0; left-- {
		if err := cmp.Or(ctx.Err(), context.Cause(c.life)); err != nil {
			return nil, err
		}
		tid := c.assignTID(call)
		defer c.forget(call, tid) // Until then, a late response still counts.
		req.TID = uint64(tid)
		if err := send(c.transport, to, &req, time.Duration(left)*c.timeout); err != nil {
			return nil, err
		}
		resp, err := c.await(ctx, call, tid, left == 1)
		switch {
		case err != nil:
			return nil, err
		case resp == nil:
		case resp.Status&StatusBusy != 0:
			busy = resp
		case resp.Status != 0:
			return resp, resp.Status
		case resp.Attr != req.Attr:
			return nil, fmt.Errorf("the response is for attribute %#04x", uint16(resp.Attr))
		default:
			return resp, nil
		}
	}
	if busy != nil {
		return busy, busy.Status
	}
	return nil, fmt.Errorf("%w (attempts: %d, each of up to %v)", ErrTimeout, c.attempts, c.timeout)
}

// await waits for a response to the attempt tid, and returns nil if none comes.
// After a busy response it backs off for a random part of the timeout, so that
// an agent's clients do not all retry together.
func (c *Client) await(ctx context.Context, call *call, tid uint32, last bool) (*Message, error) {
	timer := time.NewTimer(c.timeout)
	defer timer.Stop()
	var busy *Message
	for {
		select {
		case r := <-call.results:
			switch {
			case errors.Is(r.err, ErrTimeout):
				if r.tid == tid {
					return busy, nil
				}
			case r.err != nil || r.msg.Status&StatusBusy == 0:
				return r.msg, r.err
			case r.tid != tid:
				busy = r.msg
			case last:
				return r.msg, nil
			default:
				busy = r.msg
				timer.Reset(c.timeout/4 + rand.N(c.timeout/4+1))
			}
		case <-timer.C:
			return busy, nil
		case <-ctx.Done():
			return nil, ctx.Err()
		case <-c.life.Done():
			return nil, context.Cause(c.life)
		}
	}
}

func (c *Client) assignTID(call *call) uint32 {
	c.mu.Lock()
	defer c.mu.Unlock()
	for c.lastTID++; c.calls[c.lastTID] != nil; {
		c.lastTID++
	}
	c.calls[c.lastTID] = call
	return c.lastTID
}

func (c *Client) forget(call *call, tid uint32) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.calls[tid] == call {
		delete(c.calls, tid)
	}
}

func (c *Client) receive() error {
	for c.life.Err() == nil {
		p, err := c.transport.Receive(c.life)
		if err != nil {
			return err
		}
		c.deliver(p)
	}
	return nil
}

// deliver hands a packet to the call that it belongs to, if there is one.
func (c *Client) deliver(p Packet) {
	h, err := headerLayout.Prefix(p.Data)
	if err != nil || !h.isResponse() && !errors.Is(p.Err, ErrTimeout) {
		return
	}
	r := result{tid: uint32(h.TID), err: p.Err}
	if r.err == nil {
		if r.msg, err = parse(p.Data); err != nil {
			r.err = fmt.Errorf("bad response: %w", err)
		}
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if call := c.calls[r.tid]; call != nil && call.class == h.Class {
		delete(c.calls, r.tid)
		call.results <- r
	}
}
