package mad

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"runtime/debug"
	"sync"

	"github.com/goverbs/goverbs/uverbs"
)

// A Server answers requests. To receive any on a [Port], call [Port.Listen].
// It may serve several transports at once, and its fields must not change while
// it does.
type Server struct {
	// Handler answers a request, usually with req.Reply. If its error wraps a
	// [Status], the response carries that status. If it returns nil, or any
	// other error, or panics, nothing is sent. Handlers run concurrently, and
	// each owns its req.
	Handler func(ctx context.Context, from Addr, req *Message) (*Message, error)
	// MaxInFlight bounds the running handlers of each Serve. Beyond it, requests
	// are answered with [StatusBusy]. Zero means 64.
	MaxInFlight int
	// Logger gets a warning for each request that fails without ending Serve.
	// Nil discards them.
	Logger *slog.Logger
}

// Serve answers requests from t until ctx is done or t fails or is closed, and
// returns that error. It first cancels the running handlers and waits for
// them. It does not close t.
func (s *Server) Serve(ctx context.Context, t Transport) error {
	switch {
	case t == nil:
		return errNoTransport
	case s == nil || s.Handler == nil:
		return fmt.Errorf("%w: Server.Handler is nil", uverbs.ErrInvalid)
	case s.MaxInFlight < 0:
		return fmt.Errorf("%w: Server.MaxInFlight is %d: want 0 or more", uverbs.ErrInvalid, s.MaxInFlight)
	}
	slots := make(chan struct{}, cmp.Or(s.MaxInFlight, 64))
	var handlers sync.WaitGroup
	defer handlers.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()

	for {
		p, err := t.Receive(ctx)
		if err != nil {
			return err
		}
		req, err := parse(p.Data)
		if err := cmp.Or(p.Err, err); err != nil {
			s.report(p.Addr, err)
			continue
		}
		if req.isResponse() {
			continue
		}
		select {
		case slots <- struct{}{}:
			handlers.Go(func() {
				defer func() { <-slots }()
				s.report(p.Addr, s.handle(ctx, t, p.Addr, req))
			})
		default:
			s.report(p.Addr, refuse(t, p.Addr, req, StatusBusy))
		}
	}
}

func (s *Server) handle(ctx context.Context, t Transport, from Addr, req *Message) (err error) {
	defer func() {
		if r := recover(); r != nil {
			err = fmt.Errorf("handler panicked: %v\n%s", r, debug.Stack())
		}
	}()
	resp, err := s.Handler(ctx, from, req)
	if status, ok := errors.AsType[Status](err); ok {
		return refuse(t, from, req, status)
	}
	if err != nil || resp == nil {
		return err
	}
	return send(t, from, resp, 0)
}

// refuse answers with a status and as much of the request as fits in a
// datagram. A Send or a Trap has no response, so it is dropped.
func refuse(t Transport, from Addr, req *Message, status Status) error {
	if req.Method == MethodSend || req.Method == MethodTrap {
		return fmt.Errorf("dropped %s: %w", req.op(), status)
	}
	data := req.Data
	if req.Class.hasRMPP() {
		data = data[:min(len(data), Size-headerSize-rmppHeaderSize)]
	}
	resp := req.Reply(data)
	resp.Status, resp.RMPP.Active = status, false
	return send(t, from, resp, 0)
}

func (s *Server) report(peer Addr, err error) {
	if err != nil && s.Logger != nil {
		s.Logger.Warn("failed a request", "peer", peer.String(), "error", err)
	}
}
