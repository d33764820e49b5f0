//go:build linux

package vendors

import (
	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/ibtime"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

// The requests, as in peer/verbs.c.
const (
	requestOpen = iota
	requestRegister
	requestNewWindow
	requestNewAH
	requestNewCQ
	requestResizeCQ
	requestNewSRQ
	requestLimitSRQ
	requestNewQP
	requestModify
	requestPostSend
	requestPostRecv
	requestPoll
	requestArm
	requestClose
	requestBench
)

// The peer's modes, as in peer/verbs.c.
const (
	compared = iota
	timed
	timedInThreadDomain
)

// libraryVerbs is the verbs of libibverbs.
type libraryVerbs struct {
	*Process
	// heapOffset is how many bytes the peer allocates before it opens the device.
	mode, heapOffset uint64

	failure error
	// objects holds the addresses of each kind.
	objects   [theDevice + 1][]uint64
	iovas     []uint64
	solicited []bool
	datagram  []bool
}

func (v *libraryVerbs) err() error { return v.failure }

// do returns at least this many results, which are zeros after a failure.
func (v *libraryVerbs) do(least int, request ...uint64) (results []uint64) {
	if v.failure == nil {
		results, v.failure = v.call(request...)
	}
	if v.failure != nil {
		return make([]uint64, least)
	}
	return results
}

// create keeps the first result as a new object, and returns the others.
func (v *libraryVerbs) create(of kind, others int, request ...uint64) []uint64 {
	results := v.do(1+others, request...)
	v.objects[of] = append(v.objects[of], results[0])
	return results[1:]
}

func (v *libraryVerbs) open() {
	v.objects[theDevice] = []uint64{0}
	v.do(0, requestOpen, v.mode, v.heapOffset)
}

func (v *libraryVerbs) register(s regionSpec) (work.LKey, work.RKey) {
	v.iovas = append(v.iovas, s.iova)
	keys := v.create(aRegion, 2, requestRegister, uint64(s.length), s.iova, uint64(s.access), uint64(s.fd), uint64(s.offset))
	return work.LKey(keys[0]), work.RKey(keys[1])
}

func (v *libraryVerbs) newWindow(t uverbs.MWType) { v.create(aWindow, 0, requestNewWindow, uint64(t)) }

func appendAddress(words []uint64, a uverbs.Address) []uint64 {
	var gid [16]byte
	if a.GID.IsValid() {
		gid = a.GID.As16()
	}
	return append(words, uint64(a.Port), uint64(a.LID), uint64(a.ServiceLevel), uint64(a.PathBits), uint64(a.StaticRate), flag(a.GID.IsValid()),
		uint64(a.Source.Index), uint64(a.FlowLabel), uint64(a.HopLimit), uint64(a.TrafficClass), le.Uint64(gid[:]), le.Uint64(gid[8:]))
}

func (v *libraryVerbs) newAH(a uverbs.Address) {
	v.create(anAH, 0, appendAddress([]uint64{requestNewAH}, a)...)
}

func (v *libraryVerbs) newCQ(c uverbs.CQConfig, events bool) int {
	v.solicited = append(v.solicited, c.SolicitedOnly)
	return int(v.create(aCQ, 1, requestNewCQ, uint64(c.Depth), uint64(c.Vector), flag(events), flag(c.Timestamps))[0])
}

func (v *libraryVerbs) resizeCQ(cq, depth int) int {
	return int(v.do(1, requestResizeCQ, v.objects[aCQ][cq], uint64(depth))[0])
}

func (v *libraryVerbs) newSRQ(c uverbs.SRQConfig) uverbs.SRQConfig {
	granted := v.create(anSRQ, 2, requestNewSRQ, uint64(c.Depth), uint64(c.MaxSGE))
	return uverbs.SRQConfig{Depth: int(granted[0]), MaxSGE: int(granted[1])}
}

func (v *libraryVerbs) limitSRQ(srq, limit int) {
	v.do(0, requestLimitSRQ, v.objects[anSRQ][srq], uint64(limit))
}

var qpTypes = map[uverbs.Transport]uint64{
	uverbs.RC: abi.IB_UVERBS_QPT_RC, uverbs.UC: abi.IB_UVERBS_QPT_UC, uverbs.UD: abi.IB_UVERBS_QPT_UD, uverbs.SRD: abi.IB_UVERBS_QPT_DRIVER,
}

var opcodes = map[work.Op]uint64{
	work.SendMessage: abi.IB_UVERBS_WR_SEND, work.SendImm: abi.IB_UVERBS_WR_SEND_WITH_IMM, work.SendInvalidate: abi.IB_UVERBS_WR_SEND_WITH_INV,
	work.Write: abi.IB_UVERBS_WR_RDMA_WRITE, work.WriteImm: abi.IB_UVERBS_WR_RDMA_WRITE_WITH_IMM, work.Read: abi.IB_UVERBS_WR_RDMA_READ,
	work.CompareSwap: abi.IB_UVERBS_WR_ATOMIC_CMP_AND_SWP, work.FetchAdd: abi.IB_UVERBS_WR_ATOMIC_FETCH_AND_ADD,
	work.Bind: abi.IB_UVERBS_WR_BIND_MW, work.LocalInvalidate: abi.IB_UVERBS_WR_LOCAL_INV,
}

func (v *libraryVerbs) newQP(s qpSpec) (work.QPN, abi.QPCap) {
	var srq, ops uint64
	if s.srq != noSRQ {
		srq = v.objects[anSRQ][s.srq]
	}
	if s.transport == uverbs.SRD || v.mode != compared {
		for _, op := range s.ops {
			ops |= 1 << opcodes[op]
		}
	}
	v.datagram = append(v.datagram, s.datagram())
	r := v.create(aQP, 6, requestNewQP, qpTypes[s.transport], v.objects[aCQ][s.sendCQ], v.objects[aCQ][s.recvCQ], srq,
		uint64(s.size.MaxSendWR), uint64(s.size.MaxRecvWR), uint64(s.size.MaxSendSGE), uint64(s.size.MaxRecvSGE), uint64(s.size.MaxInlineData), ops)
	attr, mask := s.initial()
	v.modify(len(v.datagram)-1, attr, mask)
	return work.QPN(r[0]), abi.QPCap{
		MaxSendWR: uint32(r[1]), MaxRecvWR: uint32(r[2]), MaxSendSGE: uint32(r[3]), MaxRecvSGE: uint32(r[4]), MaxInlineData: uint32(r[5]),
	}
}

var mtuCodes = map[uverbs.MTU]uint64{256: 1, 512: 2, 1024: 3, 2048: 4, 4096: 5}

func (v *libraryVerbs) modify(qp int, a uverbs.QPAttr, mask uverbs.QPAttrMask) {
	v.do(0, appendAddress([]uint64{
		requestModify, v.objects[aQP][qp], uint64(mask), uint64(a.State), uint64(a.Port), uint64(a.PKeyIndex), uint64(a.QKey), uint64(a.Access),
		mtuCodes[a.PathMTU], uint64(a.DestQP), uint64(a.RecvPSN), uint64(a.SendPSN), uint64(a.InitiatorDepth), uint64(a.ResponderResources),
		uint64(ibtime.RNRCode(a.MinRNRTimer)), uint64(ibtime.ACKCode(a.ACKTimeout)), uint64(a.Retries), uint64(a.RNRRetries),
	}, a.Address)...)
}

func appendSGL(words []uint64, sgl []work.SGE) []uint64 {
	words = append(words, uint64(len(sgl)))
	for _, s := range sgl {
		words = append(words, s.Addr, uint64(s.Length), uint64(s.Key))
	}
	return words
}

func (v *libraryVerbs) postSend(qp int, sends []send) int {
	words := []uint64{requestPostSend, v.objects[aQP][qp], uint64(len(sends))}
	for i := range sends {
		s := &sends[i]
		flags := flag(s.Flags&work.Unsignaled == 0)*abi.IB_SEND_SIGNALED | flag(s.Flags&work.Fence != 0)*abi.IB_SEND_FENCE |
			flag(s.Flags&work.Solicited != 0)*abi.IB_SEND_SOLICITED
		var ah uint64
		if v.datagram[qp] {
			ah = v.objects[anAH][s.ah]
		}
		words = append(words, s.ID, opcodes[s.Op], flags, uint64(s.Imm), uint64(s.Invalidate), s.Remote.Addr, uint64(s.Remote.Key), s.Compare, s.Value,
			ah, uint64(s.To.QP), uint64(s.To.QKey))
		words = append(appendSGL(words, s.SGL), uint64(len(s.Inline)))
		for at := 0; at < len(s.Inline); at += 8 {
			var word uint64
			copy(abi.Bytes(&word), s.Inline[at:])
			words = append(words, word)
		}
		if b := &s.bind; s.Op == work.Bind {
			words = append(words, v.objects[aWindow][b.window], uint64(b.currentKey), uint64(b.newKey),
				v.objects[aRegion][b.region], v.iovas[b.region]+uint64(b.offset), uint64(b.length), uint64(b.access))
		}
	}
	return int(v.do(1, words...)[0])
}

func (v *libraryVerbs) postRecv(of kind, queue int, recvs []work.Recv) int {
	words := []uint64{requestPostRecv, uint64(of), v.objects[of][queue], uint64(len(recvs))}
	for _, r := range recvs {
		words = appendSGL(append(words, r.ID), r.SGL)
	}
	return int(v.do(1, words...)[0])
}

func (v *libraryVerbs) poll(cq, room int) (completions []work.Completion) {
	const words = 14
	for w := v.do(0, requestPoll, v.objects[aCQ][cq], uint64(room)); len(w) > 0; w = w[words:] {
		completions = append(completions, work.Completion{
			ID: w[0], Status: work.Status(w[1]), VendorError: uint32(w[2]), QP: work.QPN(w[3]), Kind: work.Kind(w[4]), Length: uint32(w[5]),
			Flags: work.CompletionFlags(w[6]), Imm: uint32(w[7]), SourceQP: work.QPN(w[8]), PKeyIndex: uint16(w[9]), SourceLID: uint16(w[10]),
			ServiceLevel: uint8(w[11]), PathBits: uint8(w[12]), Timestamp: w[13],
		})
	}
	return completions
}

func (v *libraryVerbs) arm(cq int, afterEvent bool) {
	v.do(0, requestArm, v.objects[aCQ][cq], flag(v.solicited[cq]), flag(afterEvent))
}

func (v *libraryVerbs) close(of kind, object int) {
	v.do(0, requestClose, uint64(of), v.objects[of][object])
}
