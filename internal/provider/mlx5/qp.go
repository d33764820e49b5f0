package mlx5

import (
	"errors"
	"sync"
	"sync/atomic"
	"syscall"
	"unsafe"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/command"
	"github.com/goverbs/goverbs/internal/provider"
	"github.com/goverbs/goverbs/internal/sys"
)

// eceVersion tells the firmware which version of enhanced connection establishment the QP may be
// asked about. It turns no option on.
const eceVersion = 1 << 28

// QP is a queue pair.
type QP struct {
	sq sendQueue
	_  [cacheLine]byte // Sends and receives may be posted from different processors.
	rq recvQueue
	_  [cacheLine]byte

	number         uint32
	sendCQ, recvCQ *CQ
	srq            *SRQ
	// port is where a datagram QP is, and otherwise zero.
	port atomic.Uint32
	// recvPD is the PD of its receives' keys, which is the SRQ's if it has one.
	recvPD sys.Handle

	command.QP
	uverbs provider.Owner
	owner  *device
	index  uint32
	memory queueMemory
	// isReset is set from a move to RESET until the QP leaves that state.
	isReset bool

	// mu guards the rest, and keeps a poll from failing the QP while it is modified or destroyed.
	mu sync.Mutex
	// connected is set from RTR until a reset or Destroy.
	connected bool
	relay     relay
}

// NewQP asks for scatter to CQE, as libmlx5 does. The kernel turns it on for receives on RC and UC.
// For reads and atomics it does so only if every send is signalled, which we never ask for.
func (d *device) NewQP(spec provider.QPSpec) (provider.QP, error) {
	shape, err := d.limits.shapeQP(spec.Command.Type, &spec.Command.Cap, spec.SRQ != nil)
	if err != nil {
		return nil, err
	}
	qp := &QP{owner: d, uverbs: spec.Owner, recvPD: spec.Command.PD, sendCQ: spec.SendCQ.(*CQ), recvCQ: spec.RecvCQ.(*CQ)}
	if qp.srq, _ = spec.SRQ.(*SRQ); qp.srq != nil {
		qp.recvPD = qp.srq.pd
	}
	if qp.memory, err = d.newQueueMemory(shape.recvBytes() + shape.sendBytes()); err != nil {
		return nil, err
	}
	qp.index = d.qps.reserve()
	ring, granted := qp.memory.ring.Bytes, &shape.granted
	qp.rq = recvQueue{
		ring: unsafe.Pointer(&ring[0]), record: qp.memory.record, shift: shape.recvShift,
		maxSGE: int(granted.MaxRecvSGE), ids: make([]uint64, granted.MaxRecvWR),
	}
	qp.sq = sendQueue{
		ring:   sendRing{unsafe.Pointer(&ring[shape.recvBytes()]), uint32(shape.sendBytes() - 1)},
		record: qp.memory.record, bell: d.doorbells.get(), datagram: spec.Command.Type == abi.IB_UVERBS_QPT_UD,
		depth: granted.MaxSendWR, wqeInfos: make([]wqeInfo, shape.blocks),
	}

	cmd := abi.Mlx5CreateQP{
		BufAddr: sys.Address(qp.memory.ring.Bytes), DBAddr: qp.memory.record.address(),
		SQWQECount: shape.blocks, RQWQECount: shape.granted.MaxRecvWR, RQWQEShift: shape.recvShift,
		Flags: abi.MLX5_QP_FLAG_UAR_PAGE_INDEX, UIdx: qp.index, BfregIndex: qp.sq.bell.uar,
	}
	if d.scatters && spec.Owner != nil { // A relay's QP has none.
		cmd.Flags |= abi.MLX5_QP_FLAG_SCATTER_CQE
	}
	if d.hasECE {
		cmd.ECEOptions = eceVersion
	}
	var resp abi.Mlx5CreateQPResp
	spec.Command.Cap.MaxInlineData = shape.granted.MaxInlineData
	if qp.QP, err = command.NewQP(d.Dev, spec.Command, command.Driver{In: abi.Bytes(&cmd), Out: abi.Bytes(&resp)}); err != nil {
		qp.Release()
		return nil, err
	}
	qp.number = qp.Number()
	qp.Granted, qp.sq.qpn = shape.granted, qp.number
	d.qps.set(qp.index, qp)
	return qp, nil
}

// Destroy destroys the kernel's QP.
func (qp *QP) Destroy() error {
	qp.mu.Lock()
	defer qp.mu.Unlock()
	err := qp.QP.Destroy()
	qp.connected = qp.connected && err != nil
	return err
}

// Release frees the QP's memory and its index. A completion that still names it will be skipped.
func (qp *QP) Release() {
	d := qp.owner
	d.qps.set(qp.index, nil)
	if qp.connected && qp.uverbs != nil {
		qp.uverbs.Sweep() // Destroy has failed, so a poll may have found a new completion, and be reading the ring.
	}
	qp.relay.close()
	d.doorbells.put(qp.sq.bell)
	d.freeQueueMemory(&qp.memory)
}

// Modify changes the QP's attributes.
//
// A reset takes two steps. The adapter may complete requests until the kernel has reset it, and
// the caller polls those afterwards, so what is known of them is kept until the next Modify. No
// request can be posted before that.
func (qp *QP) Modify(cmd abi.ModifyQP) error {
	qp.mu.Lock()
	defer qp.mu.Unlock()
	if qp.isReset {
		qp.sq.forget()
		qp.rq.forget()
		qp.sq.head = 0
		clear(qp.sq.wqeInfos)
	}
	err := qp.QP.Modify(cmd)
	// mlx5_ib_modify_qp judges by the state that it last saw, and learns of SQE only from a query.
	if errors.Is(err, syscall.EINVAL) && cmd.AttrMask&abi.IB_QP_STATE != 0 && cmd.QPState == abi.IB_QPS_RTS {
		if resp, _ := qp.Query(abi.IB_QP_STATE); resp.QPState == abi.IB_QPS_SQE {
			err = qp.QP.Modify(cmd)
		}
	}
	if err != nil {
		return err
	}
	if cmd.AttrMask&abi.IB_QP_PORT != 0 && qp.sq.datagram {
		qp.port.Store(uint32(cmd.PortNum))
	}
	if cmd.AttrMask&abi.IB_QP_PKEY_INDEX != 0 {
		qp.relay.pkeyIndex = cmd.PKeyIndex
	}
	if cmd.AttrMask&abi.IB_QP_AV != 0 {
		qp.relay.close()
		qp.relay.path, qp.relay.failed, qp.connected = cmd.Dest, false, true
	}
	if cmd.AttrMask&abi.IB_QP_STATE != 0 {
		if qp.isReset = cmd.QPState == abi.IB_QPS_RESET; qp.isReset {
			*qp.memory.record, qp.connected = record{}, false
		}
	}
	return nil
}

// PendingSends counts the sends after the last whose completion has been polled.
func (qp *QP) PendingSends() int { return qp.pending(&qp.sq.progress) }

// SendCounts implements provider.Unguarded.
func (qp *QP) SendCounts() (posted, done uint32) {
	return qp.sq.posted.load(), qp.sq.done.load()
}

// PendingRecvs counts the receives whose completions have not been polled.
func (qp *QP) PendingRecvs() int { return qp.pending(&qp.rq.progress) }

func (qp *QP) pending(p *progress) int {
	if qp.isReset {
		return 0
	}
	return int(p.posted.load() - p.done.load())
}

// progress counts a queue's requests. Posts advance posted, and polls advance done.
type progress struct{ posted, done counter }

func (p *progress) forget() {
	p.posted.publish(0)
	p.done.publish(0)
}
