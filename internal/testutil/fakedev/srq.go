//go:build linux

package fakedev

import (
	"syscall"

	"github.com/goverbs/goverbs/internal/abi"
)

// SRQ is one of mlx5's shared receive queues: slots that are linked in the order of their use.
type SRQ struct {
	header
	Number     uint32
	UserHandle uint64
	Ring       []byte
	Stride     int
	// Record is the doorbell record, which counts the receives.
	Record []byte

	maxSGE, limit uint32
	// next is the slot that the adapter takes next.
	next, taken uint16
}

func (srq *SRQ) depth() uint32 { return uint32(len(srq.Ring)/srq.Stride - 1) }

func (k *Kernel) createSRQ(c *command) error {
	pd, err := named[*PD](k, c, abi.UVERBS_ATTR_CREATE_SRQ_PD_HANDLE)
	if err != nil {
		return err
	}
	if c.value(abi.UVERBS_ATTR_CREATE_SRQ_TYPE) != abi.IB_UVERBS_SRQT_BASIC {
		return refuse(syscall.EOPNOTSUPP, "only basic SRQs are modelled")
	}
	srq := &SRQ{
		header: k.newHeader(kindSRQ, &pd.header), UserHandle: c.value(abi.UVERBS_ATTR_CREATE_SRQ_USER_HANDLE),
		maxSGE: uint32(c.value(abi.UVERBS_ATTR_CREATE_SRQ_MAX_SGE)),
	}
	if err := k.Model.createSRQ(k, c, srq, uint32(c.value(abi.UVERBS_ATTR_CREATE_SRQ_MAX_WR))); err != nil {
		return err
	}
	k.SRQs[srq.Number] = srq
	c.args[abi.UVERBS_ATTR_CREATE_SRQ_HANDLE].wire.Data = uint64(k.add(srq))
	reply(c, abi.UVERBS_ATTR_CREATE_SRQ_RESP_MAX_WR, srq.depth())
	reply(c, abi.UVERBS_ATTR_CREATE_SRQ_RESP_MAX_SGE, srq.maxSGE)
	return nil
}

func (k *Kernel) modifySRQ(c *command) error {
	cmd := request[abi.ModifySRQ](c)
	srq, err := find[*SRQ](k, cmd.SRQHandle)
	switch {
	case err != nil:
		return err
	case cmd.AttrMask != abi.IB_SRQ_LIMIT || cmd.SRQLimit > srq.depth():
		return refuse(syscall.EINVAL, "only an SRQ's limit can change, and only within its depth")
	}
	srq.limit = cmd.SRQLimit
	return nil
}

func (k *Kernel) querySRQ(c *command) error {
	srq, err := find[*SRQ](k, request[abi.QuerySRQ](c).SRQHandle)
	if err == nil {
		respond(c, abi.QuerySRQResp{MaxWR: srq.depth(), MaxSGE: srq.maxSGE, SRQLimit: srq.limit})
	}
	return err
}

// srqLinkSize is the size of the segment that leads each slot.
const srqLinkSize = 16

// NextRecv takes the oldest receive, and raises the limit event if that is due.
func (srq *SRQ) NextRecv() (Recv, bool) {
	waiting := uint16(loadBig(srq.Record)) - srq.taken
	switch {
	case waiting == 0:
		return Recv{}, false
	case uint32(srq.next) > srq.depth() || uint32(waiting) > srq.depth():
		srq.k.fault("%s has %d receives waiting, the first in slot %d", srq, waiting, srq.next)
		return Recv{}, false
	}
	slot := srq.Ring[int(srq.next)*srq.Stride:][:srq.Stride]
	recv := mlx5Recv(srq.next, slot[srqLinkSize:])
	srq.next = be.Uint16(slot[2:])
	srq.taken++
	if uint32(waiting-1) < srq.limit {
		srq.limit = 0
		srq.k.Raise(abi.IB_EVENT_SRQ_LIMIT_REACHED, srq.UserHandle)
	}
	return recv, true
}
