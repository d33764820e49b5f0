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
// If the peer refuses, the error is a [*RejectError]. If its reply would issue more reads than it
// was offered, the reply is rejected and the error is a [*negotiation.ReplyError]. A peer that
// never answers gives syscall.ETIMEDOUT, within two minutes if ctx has no deadline. After any of these
// the QP is still in INIT, except on iWARP; after a later failure it is in the error state.
//
// On iWARP this side must send first. The kernel cannot abandon a handshake there, so after ctx has
// ended one, closing the QP may wait for the peer's answer or for the driver's time limit.
func (r *Route) Connect(ctx context.Context, qp *uverbs.QP, params *Params) (*Conn, error) {
	r = r.made()
	p := cmp.Or(params, &Params{})
	conn, err := use(ctx, r.once, uverbs.RC, func(ctx context.Context, e *endpoint) (*Conn, error) {
		if err := e.checkHandshake(request, qp, p); err != nil {
			return nil, err
		}
		if e.iwarp {
			return e.connectIWARP(ctx, qp, p, r.config)
		}
		return e.connectPastStale(ctx, qp, p, r.config)
	})
	if err != nil {
		return nil, fail("connect to", r.Remote.String(), err)
	}
	return conn, nil
}

// connectPastStale tries again if the peer still has a connection to a QP of this number, as when a
// disconnection was lost or this side's device was reset. Its refusal ends that one, or its own
// disconnection does when it is next repeated.
func (e *endpoint) connectPastStale(ctx context.Context, qp *uverbs.QP, p *Params, c RouteConfig) (*Conn, error) {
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
	e.id.Follow(qp.PD().Device())
	offer := qp.Negotiation().Request()
	if err := e.id.Connect(p.wire(qp, offer), p.PrivateData, false); err != nil {
		return nil, advise(err, syscall.EINVAL, "the kernel cannot use the path; check its GIDs, LIDs and P_Key")
	}
	response, err := awaitPeer(ctx, e.id, abi.RDMA_CM_EVENT_CONNECT_RESPONSE)
	if err != nil {
		return nil, unanswered(err)
	}
	answer := depthsOf(response)
	agreed, err := negotiation.Confirm(offer, answer)
	if err != nil {
		// The kernel allows no apter reason than the consumer's, so the words go in the data.
		// If this fails, closing the ID rejects without them.
		_ = e.id.Reject(fmt.Appendf(nil, "the reply's initiator depth, %d, exceeds the request's responder resources, %d",
			answer.InitiatorDepth, offer.ResponderResources))
		return nil, err
	}
	if err := e.ready(qp, agreed, p); err != nil {
		return nil, err
	}
	if err := e.id.Confirm(); err != nil {
		halt(qp)
		return nil, withdrawn(err)
	}
	return newConn(e, qp, agreed, response.PrivateData, response), nil
}

// Accept connects an RC QP, which must be in INIT on the request's device and port, and should
// have its receives posted. A nil params means the defaults.
//
// It waits for the peer to confirm, so a server calls it in the connection's own goroutine. If it
// fails, the request has been rejected, and the QP is either untouched or in the error state. If
// the peer had given up already, the error matches syscall.ECONNABORTED. If ctx has no deadline, it
// waits for two minutes at most.
func (r *Request) Accept(ctx context.Context, qp *uverbs.QP, params *Params) (*Conn, error) {
	r = r.made()
	p := cmp.Or(params, &Params{})
	conn, err := use(ctx, r.once, uverbs.RC, func(ctx context.Context, e *endpoint) (*Conn, error) {
		if err := e.checkHandshake(reply, qp, p); err != nil {
			return nil, err
		}
		if e.iwarp {
			return e.acceptIWARP(ctx, qp, p, r)
		}
		return e.accept(ctx, qp, p, r)
	})
	if err != nil {
		return nil, fail("accept", r.Remote.String(), err)
	}
	return conn, nil
}

func (e *endpoint) accept(ctx context.Context, qp *uverbs.QP, p *Params, r *Request) (*Conn, error) {
	e.id.Follow(qp.PD().Device())
	if p.ACKTimeout != 0 {
		if err := e.id.SetACKTimeout(p.ackCode()); err != nil {
			return nil, err
		}
	}
	answer, agreed := qp.Negotiation().Reply(r.depths)
	// The QP is in RTS before the reply leaves, so data that overtakes the confirmation needs no care.
	if err := e.ready(qp, agreed, p); err != nil {
		return nil, err
	}
	if err := e.id.Accept(p.wire(qp, answer), p.PrivateData); err != nil {
		halt(qp)
		return nil, withdrawn(err)
	}
	// A disconnection can overtake it too. The peer was connected then, and may have sent data.
	last, err := awaitPeer(ctx, e.id, abi.RDMA_CM_EVENT_ESTABLISHED)
	if err != nil && !errors.Is(err, ErrDisconnected) {
		halt(qp)
		return nil, unanswered(err)
	}
	return newConn(e, qp, agreed, r.PrivateData, last), nil
}

// unanswered says what was being waited for when a deadline passed.
func unanswered(err error) error {
	return advise(err, context.DeadlineExceeded, "the peer has not answered")
}

// answerLimit is longer than all the kernel's repeats of a message. The kernel's own limit is not
// enough: it forgets a message that was flushed or could not be sent, and waits a quarter of an hour
// for a peer that has a request but does not answer it. Tests replace it.
var answerLimit = 2 * time.Minute

// bounded gives a wait for the peer a time limit, if its context has none.
func bounded[T any](ctx context.Context, wait func(context.Context) (*T, error)) (*T, error) {
	if _, ok := ctx.Deadline(); ok {
		return wait(ctx)
	}
	ctx, cancel := context.WithTimeout(ctx, answerLimit)
	defer cancel()
	result, err := wait(ctx)
	if errors.Is(err, context.DeadlineExceeded) {
		err = fmt.Errorf("%w: the peer did not answer within %v", syscall.ETIMEDOUT, answerLimit)
	}
	return result, err
}
