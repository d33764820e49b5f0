package rdmacm

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"syscall"
	"time"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/mad/cm"
	"github.com/goverbs/goverbs/negotiation"
	"github.com/goverbs/goverbs/uverbs"
)

// Connect connects an RC QP, which must be in INIT on the route's device and port, and should have
// its receives posted. A nil params means the defaults.
//
// If the peer refuses, the error is a [*RejectError]. If the peer's reply asks for a greater read depth
// than this side offered, Connect rejects the reply and returns a [*negotiation.ReplyError]. If the peer
// never answers and ctx has no deadline, the error matches syscall.ETIMEDOUT within two minutes. After any
// of these the QP is still in INIT, except on iWARP. After a later failure it is in the error state.
//
// On iWARP this side must send first. The kernel cannot abandon an iWARP handshake, so if ctx ends
// during one, closing the QP may wait for the peer's answer or for the driver's time limit.
func (r *Route) Connect(ctx context.Context, qp *uverbs.QP, params *Params) (*Conn, error) {
	if !r.ok() {
		return nil, errNoEndpoint
	}
	e, p := r.e, cmp.Or(params, &Params{})
	conn, err := use(ctx, e, uverbs.RC, func() (*Conn, error) {
		if err := e.checkHandshake(request, qp, p); err != nil {
			return nil, err
		}
		if e.iwarp {
			return e.connectIWARP(ctx, qp, p, r.config)
		}
		return e.connectRetryingStale(ctx, qp, p, r.config)
	})
	return conn, fail("connect to", r.Remote, err)
}

// connectRetryingStale tries again if the peer still has a connection to a QP of this number, as when a
// disconnect request was lost or this side's device was reset. The peer drops the stale connection when it
// rejects the new one, or when it next repeats its own disconnect request.
func (e *endpoint) connectRetryingStale(ctx context.Context, qp *uverbs.QP, p *Params, c RouteConfig) (*Conn, error) {
	const firstPause, lastPause = 10 * time.Millisecond, 6 * time.Second
	for pause := firstPause; ; pause *= 2 {
		if err := e.setACKTimeout(ctx, c, p); err != nil {
			return nil, err
		}
		conn, err := e.connect(ctx, qp, p)
		if refusal, ok := errors.AsType[*RejectError](err); !ok || refusal.Reason != cm.ReasonStaleConnection || pause > lastPause {
			return conn, err
		}
		select {
		case <-time.After(pause):
		case <-ctx.Done():
			return nil, fmt.Errorf("%w; %w", ctx.Err(), err)
		}
		if err := e.resolveAgain(ctx, c, nil); err != nil {
			return nil, err
		}
	}
}

// setACKTimeout gives the active side's timeout to the kernel. A RoCE peer learns it from the
// path, which the kernel builds only once, so the route is made again. The neighbour is known by now.
func (e *endpoint) setACKTimeout(ctx context.Context, c RouteConfig, p *Params) error {
	switch {
	case p.ACKTimeout == 0:
		return nil
	case !e.roce || c.Path != nil || p.ACKTimeout == uverbs.None:
		return e.id.SetACKTimeout(p.ackCode())
	}
	return e.resolveAgain(ctx, c, new(p.ackCode()))
}

func (e *endpoint) connect(ctx context.Context, qp *uverbs.QP, p *Params) (*Conn, error) {
	e.id.WatchDevice(qp.PD().Device())
	offer := qp.Negotiation().Request()
	if err := e.id.Connect(p.connParam(qp, offer), p.PrivateData, false); err != nil {
		return nil, advise(err, syscall.EINVAL, "the kernel cannot use the path; check its GIDs, LIDs and P_Key")
	}
	response, err := awaitPeer(ctx, e.id, abi.RDMA_CM_EVENT_CONNECT_RESPONSE)
	if err != nil {
		return nil, err
	}
	answer := depthsOf(&response)
	agreed, err := negotiation.Confirm(offer, answer)
	if err != nil {
		// ucma_reject has no reason code for this, so the explanation goes in the private data.
		// If this fails, closing the ID rejects without it.
		_ = e.id.Reject(fmt.Appendf(nil, "the reply's initiator depth, %d, exceeds the request's responder resources, %d",
			answer.InitiatorDepth, offer.ResponderResources))
		return nil, err
	}
	if err := e.moveToRTS(qp, agreed, p); err != nil {
		return nil, err
	}
	if err := e.id.Confirm(); err != nil {
		moveToError(qp)
		return nil, explainAbort(err)
	}
	return newConn(e, qp, agreed, response.PrivateData, &response), nil
}

// Accept connects an RC QP, which must be in INIT on the request's device and port, and should
// have its receives posted. A nil params means the defaults.
//
// Accept waits for the peer to confirm, so a server calls it in the connection's own goroutine. If it
// fails, the request has been rejected, and the QP is either untouched or in the error state. If
// the peer had given up already, the error matches syscall.ECONNABORTED. If ctx has no deadline, it
// waits for two minutes at most.
func (r *Request) Accept(ctx context.Context, qp *uverbs.QP, params *Params) (*Conn, error) {
	if !r.ok() {
		return nil, errNoEndpoint
	}
	e, p := r.e, cmp.Or(params, &Params{})
	conn, err := use(ctx, e, uverbs.RC, func() (*Conn, error) {
		if err := e.checkHandshake(reply, qp, p); err != nil {
			return nil, err
		}
		if e.iwarp {
			return e.acceptIWARP(ctx, qp, p, r)
		}
		return e.accept(ctx, qp, p, r)
	})
	return conn, fail("accept", r.Remote, err)
}

func (e *endpoint) accept(ctx context.Context, qp *uverbs.QP, p *Params, r *Request) (*Conn, error) {
	e.id.WatchDevice(qp.PD().Device())
	if p.ACKTimeout != 0 {
		if err := e.id.SetACKTimeout(p.ackCode()); err != nil {
			return nil, err
		}
	}
	answer, agreed := qp.Negotiation().Reply(r.depths)
	// The QP is in RTS before the reply leaves, so it can take data that overtakes the peer's confirmation.
	if err := e.moveToRTS(qp, agreed, p); err != nil {
		return nil, err
	}
	if err := e.id.Accept(p.connParam(qp, answer), p.PrivateData, false); err != nil {
		moveToError(qp)
		return nil, explainAbort(err)
	}
	// A disconnect request can overtake the confirmation too. Then the peer did connect, and may have sent data.
	last, err := awaitPeer(ctx, e.id, abi.RDMA_CM_EVENT_ESTABLISHED)
	if err != nil && !errors.Is(err, ErrDisconnected) {
		moveToError(qp)
		return nil, err
	}
	return newConn(e, qp, agreed, r.PrivateData, &last), nil
}
