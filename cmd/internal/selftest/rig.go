package selftest

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net/netip"
	"sync/atomic"
	"time"

	"github.com/goverbs/goverbs/cmd/internal/peer"
	"github.com/goverbs/goverbs/rdmacm"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

const queueDepth = 16

// A rig is one check's device and objects.
type rig struct {
	target
	transport uverbs.Transport
	ctx       context.Context
	timeout   time.Duration
	tamper    func(*rig, *work.Send)

	watchdog *time.Timer
	current  atomic.Pointer[string]
	// note says what a check that passes has covered.
	note string

	dev *uverbs.Device
	pd  *uverbs.PD
	// Of the ends, a makes the requests and b serves them.
	ends    []*endpoint
	a, b    *endpoint
	closers []io.Closer
	random  rand.PCG
	lastID  uint64
}

// An endpoint is a QP with a CQ and memory of its own.
type endpoint struct {
	memory
	name string
	rig  *rig
	qp   *uverbs.QP
	cq   *uverbs.CQ
	// to is the peer, on a datagram transport.
	to work.Dest
}

// startStep names the step that a failure will be reported under, and tells the supervisor of progress.
func (r *rig) startStep(format string, args ...any) {
	step := fmt.Sprintf(format, args...)
	r.current.Store(&step)
	r.progress()
}

func (r *rig) progress() { r.watchdog.Reset(r.hangTimeout()) }

func (r *rig) step() string {
	if step := r.current.Load(); step != nil {
		return *step
	}
	return "starting"
}

func (r *rig) notef(format string, args ...any) { r.note = fmt.Sprintf(format, args...) }

// withTimeout bounds one wait.
func (r *rig) withTimeout() (context.Context, context.CancelFunc) {
	r.progress()
	return context.WithTimeout(r.ctx, r.timeout)
}

func (r *rig) id() uint64 {
	r.lastID++
	return r.lastID
}

func datagram(t uverbs.Transport) bool { return t == uverbs.UD || t == uverbs.SRD }

func (r *rig) supports(op work.Op) bool { return r.claims[claim{r.transport, op}] }

// A plan is how a check's two endpoints differ from the usual.
type plan struct {
	qp     uverbs.QPConfig
	cq     uverbs.CQConfig
	region uverbs.MRConfig
	// srq gives b its receives.
	srq *uverbs.SRQ
	// byGID adds a routing header where a LID would do, and byCM connects through rdma_cm.
	byGID, byCM bool
}

func (r *rig) domain() *uverbs.PD {
	if r.pd == nil {
		r.pd = must(r.dev.NewPD())
	}
	return r.pd
}

// pair makes a and b, ready for traffic.
func (r *rig) pair(p plan) {
	r.startStep("creating QPs")
	r.a, r.b = r.newEndpoint("requester", p, nil), r.newEndpoint("responder", p, p.srq)
	r.startStep("connecting")
	if p.byCM || r.iWARP() {
		r.connectByCM()
		return
	}
	for _, ends := range [][2]*endpoint{{r.a, r.b}, {r.b, r.a}} {
		e, remote := ends[0], must(ends[1].qp.Endpoint())
		if p.byGID {
			remote.GRHOptional = false
		}
		e.to = must(peer.Connect(e.qp, remote, uverbs.ConnectConfig{ACKTimeout: r.ackTimeout()}))
	}
}

// ackTimeout lets the retries run out, which gives a better error, before the check times out.
func (r *rig) ackTimeout() time.Duration { return min(r.timeout/16, time.Minute) }

// access returns what the transport's operations need, since a device may refuse any more.
func (r *rig) access() uverbs.Access {
	all := uverbs.LocalWrite
	for op, access := range map[work.Op]uverbs.Access{
		work.Write: uverbs.RemoteWrite, work.Read: uverbs.RemoteRead, work.FetchAdd: uverbs.RemoteAtomic, work.CompareSwap: uverbs.RemoteAtomic,
	} {
		if r.supports(op) {
			all |= access
		}
	}
	return all
}

func (r *rig) newEndpoint(name string, p plan, srq *uverbs.SRQ) *endpoint {
	e := &endpoint{name: name, rig: r}
	p.region.Access |= r.access()
	e.memory = r.newMemory(p.region)
	var err error
	if e.cq, err = r.dev.NewCQ(p.cq); p.cq.SolicitedOnly {
		offered(err)
	}
	ok(err)

	c := p.qp
	c.Transport, c.SendCQ, c.SRQ, c.Source, c.SendDepth = r.transport, e.cq, srq, r.gid, queueDepth
	if srq == nil {
		c.RecvDepth = queueDepth
	}
	if datagram(r.transport) {
		c.QKey = peer.QKey
	} else if r.supports(work.Read) {
		c.InitiatorDepth = min(4, r.attr.MaxInitiatorDepth)
	}
	e.qp = must(r.pd.NewQP(c))
	r.ends = append(r.ends, e)
	r.progress()
	return e
}

func (r *rig) connectByCM() {
	// Other than on iWARP, a machine need not be set up for the connection manager.
	lacking := notTested
	if r.iWARP() {
		lacking = failed
	}
	ip, err := peer.LocalIP(r.dev, r.gid, netip.Addr{})
	if err != nil {
		end(lacking, "%v", err)
	}
	local := rdmacm.Addr{IP: ip}
	listener, err := rdmacm.ListenAddr(local, nil)
	if err != nil {
		end(lacking, "%v", err)
	}
	r.closers = append(r.closers, listener)
	ctx, cancel := r.withTimeout()
	defer cancel()
	route := must(rdmacm.ResolveAddr(ctx, listener.Addr(), &rdmacm.RouteConfig{Source: local}))
	defer route.Close()
	if route.Device != r.info.Name || route.Port != r.gid.Port {
		end(lacking, "the connection manager reaches %s through %s port %d", local.IP, route.Device, route.Port)
	}

	params := &rdmacm.Params{ACKTimeout: r.ackTimeout()}
	var served *rdmacm.Conn
	accepted := make(chan error, 1)
	go func() {
		request, err := listener.Next(ctx)
		if err == nil {
			served, err = request.Accept(ctx, r.b.qp, params)
		}
		accepted <- err
	}()
	dialled, err := route.Connect(ctx, r.a.qp, params)
	if err != nil {
		cancel()
	}
	if acceptErr := <-accepted; !errors.Is(acceptErr, context.Canceled) {
		err = errors.Join(err, acceptErr)
	}
	r.closers = append(r.closers, dialled, served) // Closing a nil Conn does nothing.
	if errors.Is(err, context.DeadlineExceeded) {
		stallf("no connection in %v", r.timeout)
	}
	ok(err)
}
