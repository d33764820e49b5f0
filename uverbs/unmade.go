package uverbs

import "github.com/goverbs/goverbs/internal/provider"

// A nil or zero object is replaced, by its made method, with one that is dead from the start and
// so refuses every call. The data path tests only for nil, and finds a zero object once it has failed.

var errUnmade = explain(ErrInvalid, "it is nil, or was not made by Open or by a method of a Device or a PD")

var (
	unmadeDevice = &Device{ended: errUnmade, caps: new(provider.Capabilities), done: make(chan struct{})}
	unmadePD     = new(PD)
	unmadeCQ     = &CQ{attention: true, broken: errUnmade}
	unmadeQP     = &QP{noSends: errUnmade, noRecvs: errUnmade}
	unmadeSRQ    = &SRQ{closed: errUnmade, full: fail("post a receive on", name("an SRQ"), errUnmade)}
	unmadeMR     = new(MR)
	unmadeMW     = new(MW)
	unmadeAH     = new(AH)
)

func init() {
	unmadeDevice.name = "no device"
	close(unmadeDevice.done)
	unmadeCQ.peek.Store(neverEmpty)
	unmadeMR.region.Store(&region{size: -1})
	for o, self := range map[*object]resource{
		&unmadePD.obj: unmadePD, &unmadeCQ.obj: unmadeCQ, &unmadeQP.obj: unmadeQP, &unmadeSRQ.obj: unmadeSRQ,
		&unmadeMR.obj: unmadeMR, &unmadeMW.obj: unmadeMW, &unmadeAH.obj: unmadeAH,
	} {
		o.dev, o.self = unmadeDevice, self
	}
}

func (d *Device) made() *Device {
	if d == nil || d.node == nil {
		return unmadeDevice
	}
	return d
}

func (pd *PD) made() *PD {
	if pd == nil || pd.obj.dev == nil {
		return unmadePD
	}
	return pd
}

func (cq *CQ) made() *CQ {
	if cq == nil || cq.obj.dev == nil {
		return unmadeCQ
	}
	return cq
}

func (qp *QP) made() *QP {
	if qp == nil || qp.obj.dev == nil {
		return unmadeQP
	}
	return qp
}

func (srq *SRQ) made() *SRQ {
	if srq == nil || srq.obj.dev == nil {
		return unmadeSRQ
	}
	return srq
}

func (mr *MR) made() *MR {
	if mr == nil || mr.obj.dev == nil {
		return unmadeMR
	}
	return mr
}

func (mw *MW) made() *MW {
	if mw == nil || mw.obj.dev == nil {
		return unmadeMW
	}
	return mw
}

func (ah *AH) made() *AH {
	if ah == nil || ah.obj.dev == nil {
		return unmadeAH
	}
	return ah
}
