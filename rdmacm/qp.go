package rdmacm

import (
	"cmp"
	"net/netip"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/errs"
	"github.com/goverbs/goverbs/internal/ibtime"
	"github.com/goverbs/goverbs/mad"
	"github.com/goverbs/goverbs/negotiation"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

// The connection manager never modifies a user's QP. It only says which attributes each transition needs.

func modify(qp *uverbs.QP, attr uverbs.QPAttr, mask uverbs.QPAttrMask) error {
	return kernel.Do(func() error { return qp.Modify(attr, mask) })
}

// moveToError flushes a QP's requests, and cuts it off from its peer.
func moveToError(qp *uverbs.QP) {
	// This fails only if the QP is closed, reset or on a dead device, and so has stopped already.
	_ = modify(qp, uverbs.QPAttr{State: uverbs.StateError}, uverbs.AttrState)
}

// checkHandshake finds what would fail later, before anything is sent to the peer.
func (e *endpoint) checkHandshake(m message, qp *uverbs.QP, p *Params) error {
	if err := cmp.Or(e.checkQP(qp), p.check(), e.checkData(m, p.PrivateData)); err != nil {
		return err
	}
	if m == reply && !e.iwarp {
		return nil // The move to RTR comes before the reply, and fails from any state but INIT.
	}
	return checkState(qp)
}

func checkState(qp *uverbs.QP) error {
	return kernel.Do(func() error {
		attr, err := qp.Query()
		if err != nil || attr.State == uverbs.StateInit {
			return err
		}
		advice := map[uverbs.QPState]string{uverbs.StateError: "; call Recover, or make a new QP"}[attr.State]
		return errs.Explain(uverbs.ErrState, "%s is in %s, and can be connected only from INIT%s", qp, attr.State, advice)
	})
}

func access(qp *uverbs.QP, agreed negotiation.Agreement) uverbs.Access {
	a, device := uverbs.Access(agreed.Access()), qp.PD().Device()
	if device.Attr().Atomicity == uverbs.AtomicNone {
		a &^= uverbs.RemoteAtomic
	}
	if agreed.ResponderResources > 0 && device.Supports(uverbs.RC, work.Flush) {
		a |= uverbs.RemoteFlush
	}
	if agreed.ResponderResources > 0 && device.Supports(uverbs.RC, work.FlushPersistent) {
		a |= uverbs.RemoteFlushPersistent
	}
	return a
}

// moveToRTS takes a QP from INIT to RTS, on InfiniBand or RoCE. It replaces some of the kernel's attributes:
// the read depths and access flags, which are the peer's, unchecked, and the RNR timer, which is the longest.
func (e *endpoint) moveToRTS(qp *uverbs.QP, agreed negotiation.Agreement, p *Params) error {
	rtr, err := e.id.QPAttr(abi.IB_QPS_RTR)
	if err != nil {
		return explainAbort(err)
	}
	rts, err := e.id.QPAttr(abi.IB_QPS_RTS)
	if err != nil {
		return explainAbort(err)
	}
	attr := uverbs.QPAttr{
		State: uverbs.StateRTR, Access: access(qp, agreed), PKeyIndex: e.link.PKeyIndex,
		Address: addressOf(&rtr.AHAttr), PathMTU: mad.MTUCode(rtr.PathMTU).Bytes(),
		DestQP: work.QPN(rtr.DestQPNum), RecvPSN: psnOf(rtr.RQPSN), SendPSN: psnOf(rts.SQPSN),
		InitiatorDepth: int(agreed.MaxRdAtomic()), ResponderResources: int(agreed.MaxDestRdAtomic()),
		MinRNRTimer: cmp.Or(p.MinRNRTimer, ibtime.DefaultRNR), ACKTimeout: ibtime.ACK(rts.Timeout),
		Retries: min(int(rts.RetryCnt), ibtime.DefaultRetries), RNRRetries: int(rts.RNRRetry),
		AltAddress: addressOf(&rtr.AltAHAttr), AltPKeyIndex: int(rtr.AltPKeyIndex), AltACKTimeout: ibtime.ACK(rtr.AltTimeout),
		MigrationState: uverbs.MigrationState(rts.PathMigState),
	}
	if p.Retries != 0 {
		attr.Retries = int(retries(p.Retries))
	}
	if err := modify(qp, attr, uverbs.QPAttrMask(rtr.QPAttrMask)|uverbs.AttrAccess|uverbs.AttrPKeyIndex); err != nil {
		return cmp.Or(checkState(qp), err)
	}
	attr.State = uverbs.StateRTS
	if err = modify(qp, attr, uverbs.QPAttrMask(rts.QPAttrMask)); err != nil {
		moveToError(qp)
	}
	return err
}

// psnOf keeps the bits that go on the wire.
func psnOf(n uint32) uverbs.PSN { return uverbs.PSN(n & (1<<24 - 1)) }

func addressOf(ah *abi.AHAttr) uverbs.Address {
	a := uverbs.Address{LID: uverbs.LID(ah.DLID), Port: int(ah.PortNum), ServiceLevel: ah.SL, PathBits: ah.SrcPathBits, StaticRate: ah.StaticRate}
	if ah.IsGlobal != 0 {
		a.GID, a.Source = netip.AddrFrom16(ah.GRH.DGID).Unmap(), uverbs.GID{Port: a.Port, Index: int(ah.GRH.SGIDIndex)}
		a.FlowLabel, a.HopLimit, a.TrafficClass = ah.GRH.FlowLabel, ah.GRH.HopLimit, ah.GRH.TrafficClass
	}
	return a
}
