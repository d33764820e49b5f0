//go:build linux

package fakedev

import (
	"slices"
	"syscall"

	"github.com/goverbs/goverbs/internal/abi"
)

// QP is a queue pair.
type QP struct {
	header
	Number     uint32
	UserHandle uint64
	// Type is one of abi's IB_UVERBS_QPT constants.
	Type           uint8
	PD             *PD
	SendCQ, RecvCQ *CQ
	SRQ            *SRQ
	Cap            abi.QPCap
	// Attr holds all that has been set since the last reset. An engine may set QPState to fail the QP.
	Attr abi.ModifyQP
	// Groups lists the multicast groups that it is in.
	Groups [][16]byte

	SendRing, RecvRing []byte
	// RecvStride is the size of a receive on mlx5, and of one piece of a receive on EFA.
	RecvStride int
	// Record is mlx5's doorbell record: the count of receives, then that of send blocks.
	Record []byte
	// Scatters means that mlx5 may put a message of up to MaxScattered bytes in its CQE.
	Scatters bool

	userIndex uint32
	uar       *uar
	// sendSub and recvSub are EFA's sub-queues of the two CQs.
	sendSub, recvSub int
	// The first of each pair is what the last doorbell announced, and the second what has been taken.
	sendsRung, sendsTaken uint16
	recvsRung, recvsTaken uint16
	// wasReset makes EFA's phase unknown: libefa keeps it over a reset, and no source says what the adapter does.
	wasReset bool
}

// Send is a request from a send queue.
type Send struct {
	// Counter is the queue's count of blocks where the request begins.
	Counter uint16
	// WQE is a copy of the request, in one piece even if it wraps round the ring.
	WQE []byte
	// Signaled reports whether it asks for a completion when it succeeds.
	Signaled bool
}

// Recv is a request from a receive queue.
type Recv struct {
	// Counter is the queue's count where the request begins, or in an SRQ its slot.
	Counter uint16
	// WQE is a copy of the request, up to and with whatever ends its list. An SRQ's link is left out.
	WQE []byte
	SGL []abi.SGE
}

// Arrival is what has used up a receive.
type Arrival uint8

// The kinds of arrival.
const (
	Message Arrival = iota
	MessageImm
	MessageInvalidate
	WriteImm
)

// Result is what a completion says. Each model takes the fields that it has room for.
type Result struct {
	// Status is the adapter's own code: mlx5's syndrome, or EFA's status. Zero is success.
	Status, VendorError uint8
	Length              uint32
	Timestamp           uint64

	// The rest is for receives.
	Arrival Arrival
	// Imm is the immediate data, the key revoked, or else on mlx5 the P_Key's index.
	Imm      uint32
	SourceQP uint32
	// SourceLID is on EFA the number of the AH that leads to the sender.
	SourceLID              uint16
	ServiceLevel, PathBits uint8
	GRH, Solicited         bool
	// Scattered is the message, if it goes in the CQE.
	Scattered []byte
}

// MaxScattered is the longest message that fits in a CQE of mlx5's.
const MaxScattered = 32

// NextSend takes the oldest request that a doorbell has announced.
func (qp *QP) NextSend() (Send, bool) { return qp.k.Model.nextSend(qp) }

// NextRecv takes the oldest receive of the QP, or of its SRQ.
func (qp *QP) NextRecv() (Recv, bool) { return qp.k.Model.nextRecv(qp) }

// CompleteSend writes a request's completion, and raises an event if the CQ is armed.
func (qp *QP) CompleteSend(s Send, r Result) { qp.k.Model.completeSend(qp, s, r) }

// CompleteRecv is CompleteSend for a receive.
func (qp *QP) CompleteRecv(recv Recv, r Result) { qp.k.Model.completeRecv(qp, recv, r) }

// Ring stands in for the doorbells of an unwatched kernel, by reading what they left behind.
func (qp *QP) Ring() {
	if qp.Record != nil {
		qp.sendsRung = uint16(loadBig(qp.Record[4:]))
		return
	}
	qp.sendsRung = le.Uint16(qp.areas[0].bytes[efaSendDoorbell(qp):])
	if qp.RecvRing != nil {
		qp.recvsRung = le.Uint16(qp.areas[2].bytes[efaRecvDoorbell(qp):])
	}
}

// rungSend records a doorbell that announces blocks up to this count.
func (qp *QP) rungSend(count uint16) {
	if state := qp.Attr.QPState; state < abi.IB_QPS_RTS {
		qp.k.fault("%s: a doorbell for sends in state %d", qp, state)
	}
	if waiting := int(count - qp.sendsTaken); count == qp.sendsRung || waiting*blockSize > len(qp.SendRing) {
		qp.k.fault("%s: a doorbell takes the count of sends from %d to %d, with %d taken", qp, qp.sendsRung, count, qp.sendsTaken)
		return
	}
	qp.sendsRung = count
	if qp.k.SendDoorbell != nil {
		qp.k.SendDoorbell(qp)
	}
}

// blockSize is the unit of both adapters' send rings.
const blockSize = 64

// unroll copies length bytes out of a ring, from the start of a slot.
func unroll(ring []byte, counter uint16, stride, length int) []byte {
	at := int(counter) * stride % len(ring)
	out := make([]byte, length)
	copy(out[copy(out, ring[at:]):], ring)
	return out
}

func (k *Kernel) createQP(c *command) (err error) {
	qp := &QP{
		UserHandle: c.value(abi.UVERBS_ATTR_CREATE_QP_USER_HANDLE), Type: uint8(c.value(abi.UVERBS_ATTR_CREATE_QP_TYPE)),
		Cap: decode[abi.QPCap](c.bytes(abi.UVERBS_ATTR_CREATE_QP_CAP)),
	}
	if qp.PD, err = named[*PD](k, c, abi.UVERBS_ATTR_CREATE_QP_PD_HANDLE); err != nil {
		return err
	}
	if qp.SendCQ, err = named[*CQ](k, c, abi.UVERBS_ATTR_CREATE_QP_SEND_CQ_HANDLE); err != nil {
		return err
	}
	if qp.RecvCQ, err = named[*CQ](k, c, abi.UVERBS_ATTR_CREATE_QP_RECV_CQ_HANDLE); err != nil {
		return err
	}
	qp.header = k.newHeader(kindQP, &qp.PD.header, &qp.SendCQ.header, &qp.RecvCQ.header)
	if c.has(abi.UVERBS_ATTR_CREATE_QP_SRQ_HANDLE) {
		if qp.SRQ, err = named[*SRQ](k, c, abi.UVERBS_ATTR_CREATE_QP_SRQ_HANDLE); err != nil {
			return err
		}
		qp.parents = append(qp.parents, &qp.SRQ.header)
	}
	if flags := c.value(attrQPFlags); flags != 0 {
		return refuse(syscall.EOPNOTSUPP, "the QP flags %#x are not modelled", flags)
	}
	if err := k.Model.createQP(k, c, qp); err != nil {
		return err
	}
	k.QPs[qp.Number] = qp
	c.args[abi.UVERBS_ATTR_CREATE_QP_HANDLE].wire.Data = uint64(k.add(qp))
	reply(c, abi.UVERBS_ATTR_CREATE_QP_RESP_CAP, qp.Cap)
	reply(c, abi.UVERBS_ATTR_CREATE_QP_RESP_QP_NUM, qp.Number)
	return nil
}

func (k *Kernel) modifyQP(c *command) error {
	cmd := request[abi.ModifyQP](c)
	qp, err := find[*QP](k, cmd.QPHandle)
	if err != nil {
		return err
	}
	from := qp.Attr.QPState
	if cmd.AttrMask&abi.IB_QP_STATE == 0 {
		cmd.QPState = from
	}
	if err := k.checkTransition(qp, &cmd); err != nil {
		return err
	}
	merge(&qp.Attr, &cmd)
	if cmd.QPState == abi.IB_QPS_RESET {
		qp.Attr, qp.sendsRung, qp.sendsTaken, qp.recvsRung, qp.recvsTaken = abi.ModifyQP{}, 0, 0, 0, 0
		qp.wasReset = true
	}
	if k.Modified != nil {
		k.Modified(qp, from)
	}
	if cmd.QPState == abi.IB_QPS_ERR && qp.SRQ != nil {
		k.Raise(abi.IB_EVENT_QP_LAST_WQE_REACHED, qp.UserHandle)
	}
	return nil
}

func (k *Kernel) queryQP(c *command) error {
	cmd := request[abi.QueryQP](c)
	qp, err := find[*QP](k, cmd.QPHandle)
	if err != nil {
		return err
	}
	a, size := &qp.Attr, &qp.Cap
	respond(c, abi.QueryQPResp{
		MaxSendWR: size.MaxSendWR, MaxRecvWR: size.MaxRecvWR, MaxSendSGE: size.MaxSendSGE, MaxRecvSGE: size.MaxRecvSGE, MaxInlineData: size.MaxInlineData,
		Dest: a.Dest, QKey: a.QKey, RQPSN: a.RQPSN, SQPSN: a.SQPSN, DestQPNum: a.DestQPNum, QPAccessFlags: a.QPAccessFlags,
		PKeyIndex: a.PKeyIndex, QPState: a.QPState, CurQPState: a.QPState, PathMTU: a.PathMTU, PortNum: a.PortNum,
		MaxRdAtomic: a.MaxRdAtomic, MaxDestRdAtomic: a.MaxDestRdAtomic,
		MinRNRTimer: a.MinRNRTimer, Timeout: a.Timeout, RetryCnt: a.RetryCnt, RNRRetry: a.RNRRetry,
	})
	return nil
}

func (k *Kernel) member(c *command) (*QP, [16]byte, error) {
	cmd := request[abi.AttachMcast](c)
	qp, err := find[*QP](k, cmd.QPHandle)
	switch {
	case err != nil:
	case qp.Record == nil:
		err = refuse(syscall.EOPNOTSUPP, "EFA has no multicast")
	case qp.Type != abi.IB_UVERBS_QPT_UD:
		err = refuse(syscall.EINVAL, "only a UD QP can be in a group")
	}
	return qp, cmd.GID, err
}

func (k *Kernel) attach(c *command) error {
	qp, gid, err := k.member(c)
	if err == nil && !slices.Contains(qp.Groups, gid) {
		qp.Groups = append(qp.Groups, gid)
		qp.users++
	}
	return err
}

func (k *Kernel) detach(c *command) error {
	qp, gid, err := k.member(c)
	if err != nil {
		return err
	}
	i := slices.Index(qp.Groups, gid)
	if i < 0 {
		return refuse(syscall.EINVAL, "%s is not in that group", qp)
	}
	qp.Groups = slices.Delete(qp.Groups, i, i+1)
	qp.users--
	return nil
}
