package rdmacm

import (
	"cmp"
	"context"
	"errors"
	"net/netip"
	"sync"
	"syscall"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/errs"
	"github.com/goverbs/goverbs/internal/ucma"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

// DatagramQKey is the QKey with which a UD QP must be created to answer lookups or join groups.
const DatagramQKey work.QKey = abi.RDMA_UDP_QKEY

// Service is where to send datagrams: make an AH of Address, and give QP and QKey to its Dest.
type Service struct {
	Address uverbs.Address
	QP      work.QPN
	QKey    work.QKey
	// PrivateData is what came with the answer to a lookup, padded with zeros.
	PrivateData []byte
}

func serviceOf(e *ucma.Event) Service {
	return Service{Address: addressOf(&e.Address), QP: work.QPN(e.QP), QKey: work.QKey(e.QKey), PrivateData: e.PrivateData}
}

// Lookup asks the UD listener at the end of the route which QP serves its port. The request
// carries data: up to 180 bytes, or 216 to a native address, in which case the first must be zero. If
// the peer refuses, the error is a [*RejectError].
func (r *Route) Lookup(ctx context.Context, data []byte) (*Service, error) {
	if !r.ok() {
		return nil, errNoEndpoint
	}
	e := r.e
	service, err := use(ctx, e, uverbs.UD, func() (*Service, error) {
		if e.link.Remote.host().IsMulticast() {
			return nil, errs.Invalid("a multicast group has no listener to ask; use Join")
		}
		if err := e.checkData(request, data); err != nil {
			return nil, err
		}
		if err := e.id.Connect(abi.UCMConnParam{}, data, false); err != nil {
			return nil, err
		}
		answer, err := awaitPeer(ctx, e.id, abi.RDMA_CM_EVENT_ESTABLISHED)
		if err != nil {
			return nil, err
		}
		return new(serviceOf(&answer)), e.id.Close()
	})
	return service, fail("look up", r.Remote, err)
}

// Answer replies to a UD listener's request with the QP that serves it, and up to 136 bytes of data.
// The QP is not changed, and can serve any number of peers; activate it and post receives first.
func (r *Request) Answer(qp *uverbs.QP, data []byte) error {
	if !r.ok() {
		return errNoEndpoint
	}
	e := r.e
	_, err := use(context.Background(), e, uverbs.UD, func() (*struct{}, error) {
		if err := cmp.Or(e.checkQP(qp), e.checkData(reply, data)); err != nil {
			return nil, err
		}
		if err := e.id.Accept(abi.UCMConnParam{QPNum: uint32(qp.Number())}, data, false); err != nil {
			return nil, err
		}
		return nil, e.id.Close()
	})
	return fail("answer", r.Remote, err)
}

// JoinConfig describes a membership of a multicast group.
type JoinConfig struct {
	// SendOnly joins without receiving.
	SendOnly bool
}

// Membership is a QP's membership of a multicast group. Its Service addresses the whole group.
type Membership struct {
	Service

	id     *ucma.ID
	group  netip.Addr
	detach func()
	ended  latch
}

var errNoMembership = errs.Invalid("rdmacm: the Membership is nil, or was not made by Join")

func (m *Membership) ok() bool { return m != nil && m.id != nil }

// errNotSupported is the kernel's ENOTSUPP, which was never meant to reach user space.
const errNotSupported = syscall.Errno(524)

// Join joins the multicast group that the route was resolved to, and attaches a UD QP to it. The QP stays
// attached until its last membership of that group ends. A nil config means the defaults.
func (r *Route) Join(ctx context.Context, qp *uverbs.QP, config *JoinConfig) (*Membership, error) {
	if !r.ok() {
		return nil, errNoEndpoint
	}
	m, err := use(ctx, r.e, uverbs.UD, func() (*Membership, error) { return r.e.join(ctx, qp, cmp.Or(config, &JoinConfig{})) })
	return m, fail("join", r.Remote.host(), err)
}

func (e *endpoint) join(ctx context.Context, qp *uverbs.QP, c *JoinConfig) (*Membership, error) {
	if !e.link.Remote.host().IsMulticast() {
		return nil, errs.Invalid("it is not a multicast address")
	}
	sockaddr, err := e.link.Remote.sockaddr()
	if err = cmp.Or(err, e.checkQP(qp)); err != nil {
		return nil, err
	}
	e.id.WatchDevice(qp.PD().Device())
	switch err := e.id.Join(sockaddr, c.SendOnly); {
	case errors.Is(err, errNotSupported):
		return nil, errs.Unsupported("on RoCE v2 the kernel joins only IPv4 groups (%w)", err)
	case err != nil:
		return nil, err
	}
	joined, err := awaitPeer(ctx, e.id, abi.RDMA_CM_EVENT_MULTICAST_JOIN)
	if err != nil {
		return nil, err
	}
	m := &Membership{Service: serviceOf(&joined), id: e.id, group: e.link.Remote.host()}
	if !c.SendOnly {
		a := attachment{qp, uverbs.MulticastGroup{GID: m.Address.GID, LID: m.Address.LID}}
		if err := a.hold(); err != nil {
			return nil, err
		}
		m.detach = a.release
	}
	go m.watch()
	return m, nil
}

// An attachment is shared by a QP's memberships of one group, since one Detach undoes every Attach.
type attachment struct {
	qp    *uverbs.QP
	group uverbs.MulticastGroup
}

var (
	holdersMu sync.Mutex
	holders   = map[attachment]int{}
)

func (a attachment) hold() error {
	holdersMu.Lock()
	defer holdersMu.Unlock()
	err := a.qp.Attach(a.group)
	if err == nil {
		holders[a]++
	}
	return err
}

func (a attachment) release() {
	holdersMu.Lock()
	defer holdersMu.Unlock()
	if holders[a]--; holders[a] == 0 {
		delete(holders, a)
		_ = a.qp.Detach(a.group) // A QP that has been closed is detached already.
	}
}

func (m *Membership) watch() {
	var err error
	for err == nil {
		_, err = await(context.Background(), m.id, abi.RDMA_CM_EVENT_MULTICAST_JOIN, 0)
	}
	m.end(diagnose(m.id, err))
}

func (m *Membership) end(cause error) { m.ended.set(fail("membership of", m.group, cause), m.detach) }

// Done returns a channel that is closed once the membership has been closed or lost. InfiniBand
// loses memberships when the subnet manager changes; close this one and join again.
func (m *Membership) Done() <-chan struct{} {
	if !m.ok() {
		return doneForNil()
	}
	return m.ended.done()
}

// Err returns nil until Done is closed, and then why.
func (m *Membership) Err() error {
	if !m.ok() {
		return errNoMembership
	}
	return m.ended.err()
}

// Close detaches the QP and leaves the group.
func (m *Membership) Close() error {
	if !m.ok() {
		return nil
	}
	m.end(uverbs.ErrClosed)
	return fail("leave", m.group, m.id.Close())
}
