package rdmacm

import (
	"context"
	"errors"
	"slices"
	"syscall"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/ucma"
	"github.com/goverbs/goverbs/mad/cm"
	"github.com/goverbs/goverbs/negotiation"
	"github.com/goverbs/goverbs/uverbs"
)

// On iWARP the driver carries out the handshake, and itself moves the QP to RTS.

func (e *endpoint) connectIWARP(ctx context.Context, qp *uverbs.QP, p *Params) (*Conn, error) {
	offer := qp.Negotiation().Request().ForIWARP()
	established, agreed, err := e.shakeIWARP(ctx, qp, offer, negotiation.Confirm, func() error {
		return e.requestIWARP(ctx, p.wire(qp, offer), slices.Clone(p.PrivateData))
	})
	if err != nil {
		return nil, err
	}
	return newConn(e, qp, agreed, established.PrivateData, established), nil
}

// requestIWARP sends the request. Soft-iWARP stays in the kernel until TCP has connected, so if
// ctx ends first the ID is left to be closed after that.
func (e *endpoint) requestIWARP(ctx context.Context, wire abi.UCMConnParam, data []byte) error {
	id, sent := e.id, make(chan error, 1)
	go func() { sent <- id.Connect(wire, data, true) }()
	select {
	case err := <-sent:
		if errors.Is(err, syscall.ECONNREFUSED) {
			return &RejectError{Reason: cm.ReasonInvalidServiceID}
		}
		return err
	case <-ctx.Done():
		e.id = nil
		go func() { _ = id.Close() }()
		return ctx.Err()
	}
}

func (e *endpoint) acceptIWARP(ctx context.Context, qp *uverbs.QP, p *Params, r *Request) (*Conn, error) {
	answer, _ := qp.Negotiation().Reply(r.depths)
	answer = answer.ForIWARP()
	settle := func(sent, received negotiation.Offer) (negotiation.Agreement, error) {
		return negotiation.Exchange(sent, received), nil
	}
	established, agreed, err := e.shakeIWARP(ctx, qp, answer, settle, func() error {
		return withdrawn(e.id.Accept(p.wire(qp, answer), p.PrivateData))
	})
	if err != nil {
		return nil, err
	}
	return newConn(e, qp, agreed, r.PrivateData, established), nil
}

// shakeIWARP opens the QP to what the offer allows, sends that, and records the outcome in the QP.
func (e *endpoint) shakeIWARP(ctx context.Context, qp *uverbs.QP, offer negotiation.Offer,
	settle func(sent, received negotiation.Offer) (negotiation.Agreement, error), send func() error,
) (established *ucma.Event, agreed negotiation.Agreement, err error) {
	attr := uverbs.QPAttr{State: uverbs.StateRTR, Access: access(qp, negotiation.Agreement{Serve: offer.ResponderResources})}
	if err := modify(qp, attr, uverbs.AttrState|uverbs.AttrAccess); err != nil {
		return nil, agreed, err
	}
	if err = send(); err == nil {
		established, err = await(ctx, e.id, abi.RDMA_CM_EVENT_ESTABLISHED)
	}
	if err == nil {
		agreed, err = settle(offer, negotiation.ReversedEvent{
			InitiatorDepth: negotiation.Depth(established.InitiatorDepth), ResponderResources: negotiation.Depth(established.ResponderResources),
		}.Offer())
	}
	if err == nil {
		attr = uverbs.QPAttr{
			State: uverbs.StateRTS, Access: access(qp, agreed),
			InitiatorDepth: int(agreed.MaxRdAtomic()), ResponderResources: int(agreed.MaxDestRdAtomic()),
		}
		err = modify(qp, attr, uverbs.AttrState|uverbs.AttrAccess|uverbs.AttrInitiatorDepth|uverbs.AttrResponderResources)
	}
	if err != nil {
		halt(qp)
	}
	return established, agreed, err
}
