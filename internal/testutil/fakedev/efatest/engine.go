//go:build linux

package efatest

import (
	"encoding/binary"
	"net/netip"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/testutil/fakedev"
)

// outcome is the adapter's code for how a request ended.
type outcome uint8

const (
	done           outcome = 0
	badOperation   outcome = 3
	badAH          outcome = 4
	badLocalKey    outcome = 5
	badLength      outcome = 6
	badRemoteKey   outcome = 7
	badDestination outcome = 9
	notReady       outcome = 10
	receiveShort   outcome = 11
	badResponse    outcome = 12
	unknownPeer    outcome = 14
	unreachable    outcome = 15
)

const (
	opSend  = 0
	opRead  = 1
	opWrite = 2

	grhSize = 40
	noAH    = 0xffff
	forever = 7 // RNR retries
)

var (
	le     = binary.LittleEndian
	ownGID = netip.MustParseAddr("fe80::ef:a").As16()
)

// request is a WQE, and the QP that it was posted on.
type request struct {
	endpoint
	fakedev.Send
}

func (r request) op() uint8      { return r.WQE[2] & 0xf }
func (r request) hasImm() bool   { return r.WQE[2]&0x10 != 0 }
func (r request) inline() bool   { return r.WQE[2]&0x20 != 0 }
func (r request) dest() uint32   { return uint32(le.Uint16(r.WQE[4:])) }
func (r request) count() int     { return int(le.Uint16(r.WQE[6:])) }
func (r request) imm() uint32    { return le.Uint32(r.WQE[8:]) }
func (r request) ah() uint32     { return uint32(le.Uint16(r.WQE[12:])) }
func (r request) qkey() uint32   { return le.Uint32(r.WQE[16:]) }
func (r request) reliable() bool { return r.qp.Type != abi.IB_UVERBS_QPT_UD }

// buffers returns n of the WQE's two descriptors, from the first.
func (r request) buffers(first, n int) (sgl []abi.SGE) {
	for i := first; i < first+n; i++ {
		b := r.WQE[32+16*i:]
		sgl = append(sgl, abi.SGE{Length: le.Uint32(b), LKey: le.Uint32(b[4:]), Addr: le.Uint64(b[8:])})
	}
	return sgl
}

// attempt reports whether it has finished with a request.
func (a *Adapter) attempt(r request) bool {
	if a.find(r.qp.Number).qp != r.qp { // It has been destroyed.
		return true
	}
	result := a.execute(r)
	switch {
	case !r.reliable() && result > badLength: // UD hears nothing from its peer.
		result = done
	case result == notReady && (r.qp.Attr.RNRRetry == forever || !a.model.Read): // The first model has no such setting.
		return false
	}
	r.qp.CompleteSend(r.Send, fakedev.Result{Status: uint8(result)})
	return true
}

func (a *Adapter) execute(r request) outcome {
	ah, peer := r.kernel.AHs[r.ah()], a.find(r.dest())
	local, result := a.localMemory(r)
	switch {
	case result != done:
		return result
	case ah == nil:
		return badAH
	case ah.Attr.GRH.DGID != ownGID:
		return unreachable
	case peer.qp == nil || peer.qp.Type != r.qp.Type || peer.qp.Attr.QKey != r.qkey() ||
		peer.qp.Attr.QPState < abi.IB_QPS_RTR || peer.qp.Attr.QPState == abi.IB_QPS_ERR:
		return badDestination
	case r.op() == opSend:
		return deliver(r, peer, local)
	}
	return access(r, peer, local)
}

// localMemory checks a WQE's form, and returns the memory that it names here.
func (a *Adapter) localMemory(r request) ([][]byte, outcome) {
	const header, whole = 0x80, 0x1c
	switch op := r.op(); {
	case r.WQE[2]&0xc0 != header || r.WQE[3]&^1 != whole:
		return nil, badOperation
	case op == opSend && r.inline() && r.count() <= 32:
		return [][]byte{r.WQE[32:][:r.count()]}, done
	case r.inline():
		return nil, badOperation
	case op == opSend && r.count() <= 2:
		return r.memory(r.buffers(0, r.count()), 0)
	case !r.reliable() || r.count() > 1:
		return nil, badOperation
	case op == opRead && a.model.Read && !r.hasImm():
		return r.memory(r.buffers(1, r.count()), abi.IB_UVERBS_ACCESS_LOCAL_WRITE)
	case op == opWrite && a.model.Write:
		return r.memory(r.buffers(1, r.count()), 0)
	}
	return nil, badOperation
}

// memory returns what a list names, if the QP may reach it in this way. An empty piece needs no key.
func (e endpoint) memory(sgl []abi.SGE, access uint32) (pieces [][]byte, result outcome) {
	for _, sge := range sgl {
		if sge.Length == 0 {
			continue
		}
		region := e.kernel.Regions[sge.LKey]
		if region == nil || region.PD != e.qp.PD || region.Access&access != access || region.Slice(sge.Addr, sge.Length) == nil {
			return nil, badLocalKey
		}
		pieces = append(pieces, region.Slice(sge.Addr, sge.Length))
	}
	return pieces, done
}

// senderAH returns the number of the handle by which an endpoint knows this adapter.
func (e endpoint) senderAH() uint16 {
	number := uint16(noAH)
	for _, ah := range e.kernel.AHs {
		if ah.Attr.GRH.DGID == ownGID {
			number = min(number, uint16(ah.Number))
		}
	}
	return number
}

func (r request) arrival(peer endpoint, kind fakedev.Arrival, length int) fakedev.Result {
	return fakedev.Result{Arrival: kind, Length: uint32(length), Imm: r.imm(), SourceQP: r.qp.Number, SourceLID: peer.senderAH()}
}

func deliver(r request, peer endpoint, message [][]byte) outcome {
	recv, ok := peer.qp.NextRecv()
	if !ok {
		return notReady
	}
	skip, kind := 0, fakedev.Message
	if !r.reliable() {
		skip = grhSize
	}
	if r.hasImm() {
		kind = fakedev.MessageImm
	}
	arrival, result := r.arrival(peer, kind, skip+size(message)), done
	switch room, fault := peer.memory(recv.SGL, abi.IB_UVERBS_ACCESS_LOCAL_WRITE); {
	case fault != done:
		arrival.Status, result = uint8(fault), badResponse
	case size(room) < int(arrival.Length):
		arrival.Status, result = uint8(badLength), receiveShort
	default:
		transfer(room, skip, message)
	}
	peer.qp.CompleteRecv(recv, arrival)
	return result
}

// access carries out a read or a write.
func access(r request, peer endpoint, local [][]byte) outcome {
	needs := uint32(abi.IB_UVERBS_ACCESS_REMOTE_WRITE)
	if r.op() == opRead {
		needs = abi.IB_UVERBS_ACCESS_REMOTE_READ
	}
	switch remote, fault := peer.memory(r.buffers(0, 1), needs); {
	case peer.senderAH() == noAH:
		return unknownPeer
	case fault != done:
		return badRemoteKey
	case size(remote) != size(local):
		return badLength
	case r.op() == opRead:
		transfer(local, 0, remote)
	case !r.hasImm():
		transfer(remote, 0, local)
	default:
		recv, ok := peer.qp.NextRecv()
		if !ok {
			return notReady
		}
		transfer(remote, 0, local)
		peer.qp.CompleteRecv(recv, r.arrival(peer, fakedev.WriteImm, size(local)))
	}
	return done
}

func size(pieces [][]byte) (total int) {
	for _, piece := range pieces {
		total += len(piece)
	}
	return total
}

// transfer copies one list into another, from an offset. Like a device, it is hidden from the race
// detector, which cannot see the order that a completion gives.
//
//go:norace
func transfer(to [][]byte, at int, from [][]byte) {
	for _, piece := range from {
		for _, b := range piece {
			for at >= len(to[0]) {
				at, to = at-len(to[0]), to[1:]
			}
			to[0][at] = b
			at++
		}
	}
}
