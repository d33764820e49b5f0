package netlinkls

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"time"

	"github.com/goverbs/goverbs/uverbs"
)

// ErrServerClosed is what [Server.Serve] returns after Close or Shutdown.
var ErrServerClosed = errors.New("netlinkls: server closed")

// A Server answers the kernel's requests. Its fields must not change once it
// serves, and it serves only once. Its methods may run concurrently.
//
// Every request gets one reply. It is a failure if the request is malformed or
// over 4,096 bytes, if there is no room for it, or if the resolver is nil, fails,
// panics, takes too long, or answers with something that the kernel could not use.
type Server struct {
	Paths PathResolver
	Addrs AddrResolver

	// MaxInFlight bounds the calls to the resolvers. A call that exceeds its
	// Timeout counts until it returns. The default is 64.
	MaxInFlight int
	// MaxWaiting bounds the requests that wait for their turn. The default is
	// 4096.
	MaxWaiting int
	// Timeout bounds a request's wait and its call together. Keep it below the
	// kernel's: see [SetKernelTimeout]. The default is one second.
	Timeout time.Duration
	// Logger gets each answer and each resolver's error at the debug level,
	// and failures of the server at higher levels. Nil discards them.
	Logger *slog.Logger

	mu      sync.Mutex
	closed  bool
	session *session
}

// ListenAndServe calls [Listen] and [Server.Serve].
func (s *Server) ListenAndServe() error {
	c, err := Listen()
	if err != nil {
		return err
	}
	return s.Serve(c)
}

// Serve answers requests until the server is closed or the socket fails. It
// closes c, and always returns an error.
func (s *Server) Serve(c *Conn) error {
	defer c.Close()
	session, err := s.start(c)
	if err != nil {
		return err
	}
	err = session.serve()
	s.mu.Lock()
	closed := s.closed
	s.mu.Unlock()
	session.stop()
	if closed {
		return ErrServerClosed
	}
	return fmt.Errorf("receive the kernel's path queries: %w", err)
}

func (s *Server) start(c *Conn) (*session, error) {
	if s == nil {
		return nil, fmt.Errorf("%w: the Server is nil", uverbs.ErrInvalid)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case !c.ok():
		return nil, fmt.Errorf("%w: the Conn is nil, or was not made by Listen", uverbs.ErrInvalid)
	case s.closed:
		return nil, ErrServerClosed
	case s.session != nil:
		return nil, errors.New("the server has already been started")
	case s.MaxInFlight < 0:
		return nil, fmt.Errorf("%w: Server.MaxInFlight is %d: want 0 or more", uverbs.ErrInvalid, s.MaxInFlight)
	case s.MaxWaiting < 0:
		return nil, fmt.Errorf("%w: Server.MaxWaiting is %d: want 0 or more", uverbs.ErrInvalid, s.MaxWaiting)
	case s.Timeout < 0:
		return nil, fmt.Errorf("%w: Server.Timeout is %v: want 0 or more", uverbs.ErrInvalid, s.Timeout)
	}
	ctx, cancel := context.WithCancelCause(context.Background())
	s.session = &session{
		socket:     c.socket,
		paths:      s.Paths,
		addrs:      s.Addrs,
		timeout:    cmp.Or(s.Timeout, time.Second),
		log:        cmp.Or(s.Logger, slog.New(slog.DiscardHandler)),
		slots:      make(chan struct{}, cmp.Or(s.MaxInFlight, 64)),
		maxWaiting: cmp.Or(s.MaxWaiting, 4096),
		ctx:        ctx,
		cancel:     cancel,
		lastWarn:   map[string]time.Time{},
	}
	return s.session, nil
}

// Close cancels the resolvers' contexts, fails every request under way, and
// closes the socket. It does not wait for the resolvers to return. It may be
// called twice, and by a resolver.
func (s *Server) Close() error {
	if session := s.markClosed(); session != nil {
		session.stop()
	}
	return nil
}

// Shutdown fails new requests, waits until those under way have their replies,
// and closes the server. If ctx ends first, it closes the server at once and
// returns the context's error.
func (s *Server) Shutdown(ctx context.Context) error {
	session := s.markClosed()
	if session == nil {
		return nil
	}
	defer session.stop()
	select {
	case <-session.drain():
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (s *Server) markClosed() *session {
	if s == nil {
		return nil
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.closed = true
	return s.session
}
