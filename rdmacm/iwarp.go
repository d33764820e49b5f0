package rdmacm

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"syscall"
	"time"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/ucma"
	"github.com/goverbs/goverbs/mad/cm"
	"github.com/goverbs/goverbs/negotiation"
	"github.com/goverbs/goverbs/uverbs"
)

// On iWARP the driver carries out the handshake, and itself moves the QP to RTS.

// iwarpPrivateData leaves room for the four bytes of read depths that go before the data.
// Soft-iWARP adds the two lengths in eight bits.
const iwarpPrivateData = ucma.MaxPrivateData - 4

var errPortTaken = errors.New("on iWARP the local port must be free for TCP too")

func (e *endpoint) connectIWARP(ctx context.Context, qp *uverbs.QP, p *Params, c RouteConfig) (*Conn, error) {
	offer := qp.Negotiation().Request().ForIWARP()
	wire, data := p.wire(qp, offer), slices.Clone(p.PrivateData)
	send := func(id *ucma.ID) error {
		switch err := id.Connect(wire, data, true); {
		case errors.Is(err, syscall.ECONNREFUSED):
			return &RejectError{Reason: cm.ReasonInvalidServiceID}
		case errors.Is(err, syscall.EADDRINUSE), errors.Is(err, syscall.EADDRNOTAVAIL):
			return fmt.Errorf("%w; %w", err, errPortTaken)
		default:
			return err
		}
	}
	established, agreed, err := shakeIWARP(qp, offer, func() (*ucma.Event, error) {
		// The kernel chose the port with no regard to TCP. A clash sends nothing, and leaves the QP untouched.
		for try := 1; ; try++ {
			event, err := e.establish(ctx, send)
			if !errors.Is(err, errPortTaken) || c.Source.Port != 0 || try == portTries || localLoss(e.id) != nil {
				return event, err
			}
			if err := e.resolveAgain(ctx, c, nil); err != nil {
				return nil, err
			}
		}
	})
	if err != nil {
		return nil, advise(err, syscall.EINVAL, "the peer does not speak iWARP, or it sent before this side had, which iWARP forbids")
	}
	return newConn(e, qp, agreed, established.PrivateData, established), nil
}

func (e *endpoint) acceptIWARP(ctx context.Context, qp *uverbs.QP, p *Params, r *Request) (*Conn, error) {
	answer, _ := qp.Negotiation().Reply(r.depths)
	answer = answer.ForIWARP()
	wire, data := p.wire(qp, answer), slices.Clone(p.PrivateData)
	established, agreed, err := shakeIWARP(qp, answer, func() (*ucma.Event, error) {
		return e.establish(ctx, func(id *ucma.ID) error { return withdrawn(id.Accept(wire, data)) })
	})
	if err != nil {
		return nil, err
	}
	return newConn(e, qp, agreed, r.PrivateData, established), nil
}

// shakeIWARP opens the QP to what the offer allows, sends that, and tells the QP the outcome.
func shakeIWARP(qp *uverbs.QP, offer negotiation.Offer, establish func() (*ucma.Event, error),
) (established *ucma.Event, agreed negotiation.Agreement, err error) {
	allowed := access(qp, negotiation.Agreement{ResponderResources: offer.ResponderResources})
	if err := modify(qp, uverbs.QPAttr{Access: allowed}, uverbs.AttrAccess); err != nil {
		return nil, agreed, err
	}
	if established, err = establish(); err == nil {
		// The depths are read from the QP, because drivers differ in whose the event gives, if any.
		err = kernel.Do(func() error {
			attr, err := qp.Query()
			if err != nil {
				return err
			}
			agreed = offer.SettleIWARP(negotiation.Agreement{InitiatorDepth: negotiation.Depth(attr.InitiatorDepth), ResponderResources: negotiation.Depth(attr.ResponderResources)})
			return qp.Modify(uverbs.QPAttr{State: uverbs.StateRTS, InitiatorDepth: int(agreed.InitiatorDepth), ResponderResources: int(agreed.ResponderResources)},
				uverbs.AttrState|uverbs.AttrInitiatorDepth|uverbs.AttrResponderResources)
		})
	}
	if err != nil {
		halt(qp)
	}
	return established, agreed, err
}

// establish sends a request or a reply, and waits for the outcome. The kernel can neither abandon
// a handshake nor close its ID, so if ctx ends first the ID is taken, and closed after the outcome.
func (e *endpoint) establish(ctx context.Context, send func(*ucma.ID) error) (*ucma.Event, error) {
	var (
		event *ucma.Event
		err   error
	)
	id, sent, outcome := e.id, make(chan struct{}), make(chan struct{})
	go func() {
		err = send(id)
		close(sent)
		if err == nil {
			event, err = await(context.WithoutCancel(ctx), id, abi.RDMA_CM_EVENT_ESTABLISHED)
		}
		select {
		case outcome <- struct{}{}:
		case <-ctx.Done():
			_ = id.Close() // Nobody is left to tell.
		}
	}()
	select {
	case <-outcome:
		return event, err
	case <-ctx.Done():
	}
	// The command names the QP by a number, which the caller may soon free for another's use.
	// One that takes longer than this is waiting for TCP, and holds the QP.
	select {
	case <-sent:
	case <-time.After(100 * time.Millisecond):
	}
	e.id = nil
	return nil, ctx.Err()
}
