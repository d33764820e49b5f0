package rdmacm

import (
	"cmp"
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
// In Linux 6.1 and 6.12, siw_send_mpareqrep adds the two lengths in eight bits.
const iwarpPrivateData = ucma.MaxPrivateData - 4

var errPortTaken = errors.New("on iWARP the local port must be free for TCP too")

func (e *endpoint) connectIWARP(ctx context.Context, qp *uverbs.QP, p *Params, c RouteConfig) (*Conn, error) {
	offer := qp.Negotiation().Request().ForIWARP()
	wire, data := p.connParam(qp, offer), slices.Clone(p.PrivateData)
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
	established, agreed, err := handshakeIWARP(qp, offer, func() (*ucma.Event, error) {
		// The kernel chose the port without checking TCP's. A clash sends nothing, and leaves the QP untouched.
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
	wire, data := p.connParam(qp, answer), slices.Clone(p.PrivateData)
	established, agreed, err := handshakeIWARP(qp, answer, func() (*ucma.Event, error) {
		return e.establish(ctx, func(id *ucma.ID) error { return explainAbort(id.Accept(wire, data, true)) })
	})
	if err != nil {
		return nil, err
	}
	return newConn(e, qp, agreed, r.PrivateData, established), nil
}

// handshakeIWARP sets the QP's access flags for the offer, calls establish, and records the agreed depths in the QP.
func handshakeIWARP(qp *uverbs.QP, offer negotiation.Offer, establish func() (*ucma.Event, error),
) (established *ucma.Event, agreed negotiation.Agreement, err error) {
	allowed := access(qp, negotiation.Agreement{ResponderResources: offer.ResponderResources})
	if err := modify(qp, uverbs.QPAttr{Access: allowed}, uverbs.AttrAccess); err != nil {
		return nil, agreed, err
	}
	if established, err = establish(); err == nil {
		// The depths are read from the QP, because drivers differ in which side's depths the event has, if any.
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
		moveToError(qp)
	}
	return established, agreed, err
}

// establish sends a request or a reply, and waits for the outcome. During an iWARP handshake the kernel can
// neither abandon it nor destroy the ID (destroy_cm_id). So if the caller stops waiting, establish takes
// the ID from the endpoint, and closes it after the outcome.
func (e *endpoint) establish(ctx context.Context, send func(*ucma.ID) error) (*ucma.Event, error) {
	var (
		event ucma.Event
		err   error
	)
	id, sent, outcome, abandoned := e.id, make(chan struct{}), make(chan struct{}), make(chan struct{})
	go func() {
		err = send(id)
		close(sent)
		if err == nil {
			event, err = await(context.Background(), id, abi.RDMA_CM_EVENT_ESTABLISHED, 0)
		}
		select {
		case outcome <- struct{}{}:
		case <-abandoned:
			_ = id.Close() // There is nobody to tell.
		}
	}()
	select {
	case <-outcome:
		return &event, err
	case <-ctx.Done():
	case <-time.After(answerTimeout(ctx)):
	}
	close(abandoned)
	// The command names the QP by its number, which may be reused once the caller closes the QP. A command
	// that takes longer than this is waiting for TCP, and already holds a reference to the QP.
	select {
	case <-sent:
	case <-time.After(100 * time.Millisecond):
	}
	e.id = nil
	return nil, cmp.Or(ctx.Err(), errNoAnswer())
}
