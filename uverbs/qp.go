package uverbs

import (
	"cmp"
	"fmt"
	"math"
	"math/rand/v2"
	"net/netip"
	"sync"
	"sync/atomic"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/command"
	"github.com/goverbs/goverbs/internal/errs"
	"github.com/goverbs/goverbs/internal/ibtime"
	"github.com/goverbs/goverbs/internal/provider"
	"github.com/goverbs/goverbs/negotiation"
	"github.com/goverbs/goverbs/uverbs/work"
)

// QP is a queue pair.
type QP struct {
	// These never change.
	provider provider.QP
	// direct and directRecv are the provider again, or nil if it has no such methods.
	direct     provider.Direct
	directRecv provider.DirectRecv
	pd         *PD
	number     work.QPN
	tag        uint64
	ops        provider.OpSet
	datagram   bool
	rdma       provider.RDMALimits
	maxDest    work.QPN
	// badFlags holds the flags that no send may have.
	badFlags work.Flags
	// maxRun is the most unsignalled sends that may come in a row.
	maxRun int
	// granted is the config as created. Its Source, Port, PKeyIndex and QKey are out of date.
	granted            QPConfig
	sendFull, recvFull queueFullError

	// These change only with ctl, sendMu and recvMu all held, so any one is enough to read them.
	state            QPState
	noSends, noRecvs error
	depths           negotiation.Agreement
	maxLength        uint64
	rules            sendRules
	maxDirectRecv    uint32
	port, pkeyIndex  int
	qkey             work.QKey
	source           GID
	released         bool

	sendMu sync.Mutex
	posted uint64
	// unsignaled counts the sends since the last signalled one.
	unsignaled int
	route      route
	refs       []provider.Ref

	recvMu sync.Mutex

	// lastWQE is set once the device has said that it will take no more from the QP's SRQ.
	lastWQE atomic.Bool
	// discarding is set while the QP is flushed only for its SRQ's sake.
	discarding atomic.Bool
	// markers counts Drain's requests that have not yet been seen in a CQ.
	markers atomic.Int32

	// failedChanges counts those in changes that have failed, where the device tells. The send CQ's lock guards it.
	failedChanges int

	// changes is guarded by sendMu.
	changes []windowChange

	// These are guarded by ctl.
	psn PSN
	// rnrRetries is what Recover gives an SRD QP.
	rnrRetries int
	// local is the QP's endpoint, once its GID and MTU have been chosen. Until then it is zero.
	local Endpoint
	// sourceGuessed is set if that GID was chosen with no peer known. unroutedPeer is a peer that it then did not route to.
	sourceGuessed bool
	unroutedPeer  netip.Addr
	groups        map[netip.Addr]LID

	stop stopState

	obj object
}

// PSN is a packet sequence number, of 24 bits.
type PSN uint32

// max24 is the largest PSN or QP number.
const max24 = 1<<24 - 1

// NewQP creates a queue pair in the INIT state, where receives can be posted but no peer can reach it.
// Post receives first, then call Connect, or Activate for a UD or SRD QP. A CQ that was created with no
// Depth grows to fit the QP. If the device cannot resize it, the error is a [*LimitError].
func (pd *PD) NewQP(config QPConfig) (*QP, error) {
	if !pd.ok() {
		return nil, errNotCreated
	}
	config.RecvCQ = cmp.Or(config.RecvCQ, config.SendCQ)
	if config.SendCQ == nil {
		return nil, fail("create a QP in", pd, errs.Invalid("SendCQ is nil"))
	}
	parents := append(make([]*object, 0, 4), &pd.obj, &config.SendCQ.obj, &config.RecvCQ.obj)
	if config.SRQ != nil {
		parents = append(parents, &config.SRQ.obj)
	}
	qp := &QP{pd: pd, tag: config.Tag, granted: config, source: config.Source, psn: rand.N[PSN](max24 + 1), rnrRetries: ibtime.MaxRetries}
	if err := pd.obj.dev.create(&qp.obj, qp, kindQP, parents, qp.build); err != nil {
		return nil, fail("create a QP in", pd, err)
	}
	return qp, nil
}

func (qp *QP) build() error {
	d, c := qp.obj.dev, &qp.granted
	t, err := d.transport(c.Transport)
	if err != nil {
		return err
	}
	qp.ops, qp.datagram, qp.rdma, qp.maxDest = t.Ops, t.Datagram, t.RDMA, cmp.Or(t.MaxQPN, max24)
	if err := qp.checkConfig(); err != nil {
		return err
	}
	size, err := d.sizeQP(t.Type, c)
	if err != nil {
		return err
	}
	if err := qp.createInKernel(t.Type, size); err != nil {
		qp.unreserve()
		return err
	}
	if err := qp.adopt(size); err != nil {
		_ = qp.destroy(teardown{cause: ErrClosed, final: true})
		return err
	}
	return nil
}

func (qp *QP) createInKernel(qpType uint8, size abi.QPCap) (err error) {
	d, c := qp.obj.dev, &qp.granted
	if c.SRQ != nil {
		if err := c.SRQ.reserveFor(qp); err != nil {
			return err
		}
	}
	if err := qp.reserve(size); err != nil { // This comes first, since it may replace a CQ's provider.
		return err
	}
	spec := provider.QPSpec{PD: qp.pd.provider, SendCQ: c.SendCQ.provider, RecvCQ: c.RecvCQ.provider, Command: command.QPSpec{
		UserHandle: qp.obj.id, Type: qpType, Cap: size, PD: qp.pd.provider.Handle(), SendCQ: c.SendCQ.provider.Handle(), RecvCQ: c.RecvCQ.provider.Handle(),
	}}
	spec.Owner, spec.MakeSendRoom, spec.MakeRecvRoom = (*qpOwner)(qp), c.SendCQ.reserved.makeRoom, c.RecvCQ.reserved.makeRoom
	if c.SRQ != nil {
		spec.SRQ, spec.Command.SRQ = c.SRQ.provider, new(c.SRQ.provider.Handle())
	}
	if qp.provider, err = d.provider.NewQP(spec); err != nil {
		return d.explainCreate(err, qpType, size)
	}
	return nil
}

func (qp *QP) checkConfig() (err error) {
	c := &qp.granted
	if c.Port, err = qp.obj.dev.choosePort(c.Port, c.Source); err != nil {
		return err
	}
	switch {
	case c.InitiatorDepth > 0 && !qp.ops.Has(work.Read):
		return errs.Invalid("InitiatorDepth is %d, but %s has no reads or atomics on this device", c.InitiatorDepth, c.Transport)
	case c.InitiatorDepth < None || c.ResponderResources < None:
		return errs.Invalid("InitiatorDepth is %d and ResponderResources %d, and neither may be below None", c.InitiatorDepth, c.ResponderResources)
	case c.Source.Port == 0 && c.Source != GID{}:
		return errSourceHasNoPort
	}
	return c.MTU.check("MTU")
}

// adopt records what the provider granted, attaches the QP to its CQs, and moves it to INIT.
func (qp *QP) adopt(want abi.QPCap) error {
	c, got := &qp.granted, qp.provider.Cap()
	qp.number = work.QPN(qp.provider.Number())
	c.SendDepth, c.MaxSendSGE, c.MaxInline = count(got.MaxSendWR), count(got.MaxSendSGE), count(got.MaxInlineData)
	if c.SRQ == nil {
		c.RecvDepth, c.MaxRecvSGE = count(got.MaxRecvWR), count(got.MaxRecvSGE)
	}
	err := cmp.Or( // in case a driver clips instead of refusing
		bounded("SendDepth", count(want.MaxSendWR), c.SendDepth), bounded("RecvDepth", count(want.MaxRecvWR), c.RecvDepth),
		bounded("MaxSendSGE", count(want.MaxSendSGE), c.MaxSendSGE), bounded("MaxRecvSGE", count(want.MaxRecvSGE), c.MaxRecvSGE),
		bounded("MaxInline", count(want.MaxInlineData), c.MaxInline))
	if err != nil {
		return err
	}
	if err := qp.reserve(got); err != nil {
		return err
	}
	qp.initSends()
	qp.sendFull = queueFullError{"post a send on", qp, "SendDepth", c.SendDepth}
	qp.recvFull = queueFullError{"post a receive on", qp, "RecvDepth", c.RecvDepth}
	c.SendCQ.attach(qp)
	c.RecvCQ.attach(qp)
	if qp.datagram {
		qp.pd.mu.Lock()
		qp.pd.datagramQPs[qp] = struct{}{}
		qp.pd.mu.Unlock()
	}
	return qp.initialize(c.Port, c.PKeyIndex, c.QKey)
}

// initialize takes the QP from RESET to INIT.
func (qp *QP) initialize(port, pkeyIndex int, qkey work.QKey) error {
	return qp.modify(&QPAttr{State: StateInit, Port: port, PKeyIndex: pkeyIndex, QKey: qkey}, AttrState|initAttrs&qp.granted.Transport.attrs())
}

// Number returns the QP's number, by which peers address it.
func (qp *QP) Number() work.QPN { return orZero(qp).number }

// PD returns the QP's protection domain.
func (qp *QP) PD() *PD { return orZero(qp).pd }

// Config returns the QP's config with its defaults filled in, and with the sizes that were
// granted, which may be more than was asked for.
func (qp *QP) Config() QPConfig {
	qp = orZero(qp)
	qp.recvMu.Lock()
	defer qp.recvMu.Unlock()
	c := qp.granted
	c.Port, c.PKeyIndex, c.QKey, c.Source = qp.port, qp.pkeyIndex, qp.qkey, qp.source
	return c
}

// Negotiation returns this side's limits for the negotiation of read depths.
func (qp *QP) Negotiation() negotiation.Local {
	if !qp.ok() || !qp.ops.Has(work.Read) || qp.datagram {
		return negotiation.Local{}
	}
	attr := &qp.obj.dev.attr
	return negotiation.Local{
		InitiatorDepth: qp.granted.InitiatorDepth, ResponderResources: qp.granted.ResponderResources,
		DeviceInitiatorDepth: min(attr.MaxInitiatorDepth, math.MaxUint8), DeviceResponderResources: min(attr.MaxResponderResources, math.MaxUint8),
	}
}

// ReadDepths returns the depths in effect: how many reads and atomics the QP may have in flight,
// and how many it serves. Both are zero until it is connected.
func (qp *QP) ReadDepths() negotiation.Agreement {
	qp = orZero(qp)
	qp.recvMu.Lock()
	defer qp.recvMu.Unlock()
	return qp.depths
}

func (qp *QP) ok() bool { return qp != nil && qp.obj.dev != nil }

func (qp *QP) String() string { return fmt.Sprintf("QP %d", qp.Number()) }

// Close destroys the QP. Completions that it has produced stay in its CQs. Outstanding requests get no
// completion, so call Drain first if you need one for each. Once Close has returned nil, their buffers
// may be reused, though a send that was already transmitted may still arrive: see [work.Flushed].
//
// On an adapter, an SRQ receive that the QP had begun to fill completes as flushed. On Soft-RoCE, a QP
// with a pending bind of a type 2 window is first moved to the error state, and stays there even if
// Close gives [ErrInUse].
func (qp *QP) Close() error { return orZero(qp).obj.close() }

// control runs a control operation on a QP that may be nil or zero.
func (qp *QP) control(op string, f func() error) error { return orZero(qp).obj.control(op, f) }

// lockPosts excludes both kinds of post.
func (qp *QP) lockPosts() {
	qp.sendMu.Lock()
	qp.recvMu.Lock()
}

func (qp *QP) unlockPosts() {
	qp.recvMu.Unlock()
	qp.sendMu.Unlock()
}

func (qp *QP) destroy(end teardown) error {
	for gid, lid := range qp.groups {
		if err := qp.setMulticast(MulticastGroup{gid, lid}, false); end.survives(err) {
			return err
		}
	}
	if !end.final && qp.mayHoldSRQSlot() {
		qp.noteEnd(end.cause)
		qp.leaveSRQ()
		defer qp.discarding.Store(false)
	}
	qp.lockPosts()
	err := qp.provider.Destroy()
	if end.survives(err) {
		qp.unlockPosts()
		return qp.obj.dev.explainWindows(err, func(b *binding) bool { return b.qp == qp && b.Type == uint8(MWType2) })
	}
	qp.noSends, qp.noRecvs, qp.released = end.cause, end.cause, true
	qp.updateRules()
	qp.granted.SendCQ.detach(qp)
	qp.granted.RecvCQ.detach(qp)
	qp.noteEnd(end.cause)
	qp.pendingChanges()
	qp.abandonChanges()
	qp.provider.Release()
	qp.unlockPosts()
	qp.unreserve()
	if qp.datagram {
		qp.pd.mu.Lock()
		delete(qp.pd.datagramQPs, qp)
		qp.pd.mu.Unlock()
		_ = qp.pd.destroyClosedAHs() // One that fails is kept, and is reported by the next NewAH or by PD.Close.
	}
	return err
}
