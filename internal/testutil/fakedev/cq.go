//go:build linux

package fakedev

import (
	"io"
	"sync/atomic"
	"syscall"
	"unsafe"

	"github.com/goverbs/goverbs/internal/abi"
)

// CQ is a completion queue.
type CQ struct {
	header
	Number     uint32
	UserHandle uint64
	// Ring holds each sub-queue in turn. mlx5 has one.
	Ring               []byte
	Entries, EntrySize int
	// Record is mlx5's doorbell record: the consumer's index, then the arming word.
	Record []byte
	// Written, if set, is told of each entry that the adapter writes.
	Written func(entry []byte)

	// produced counts the entries of each sub-queue, and total those of all.
	produced []uint32
	total    uint32
	// lastSolicited is what total became with the newest solicited entry.
	lastSolicited uint32

	uar                  *uar
	channel              io.Writer
	armed, solicitedOnly bool
	events               uint32
}

func (k *Kernel) createCQ(c *command) error {
	cq := &CQ{header: k.newHeader(kindCQ), UserHandle: c.value(abi.UVERBS_ATTR_CREATE_CQ_USER_HANDLE)}
	if c.has(abi.UVERBS_ATTR_CREATE_CQ_COMP_CHANNEL) {
		channel := k.channels[uint32(c.value(abi.UVERBS_ATTR_CREATE_CQ_COMP_CHANNEL))]
		if channel == nil {
			return refuse(syscall.EBADF, "the CQ's channel is not one")
		}
		cq.channel = channel
	}
	if vector := c.value(abi.UVERBS_ATTR_CREATE_CQ_COMP_VECTOR); vector >= vectors {
		return refuse(syscall.EINVAL, "there is no vector %d", vector)
	}
	granted, err := k.Model.createCQ(k, c, cq, uint32(c.value(abi.UVERBS_ATTR_CREATE_CQ_CQE)))
	if err != nil {
		return err
	}
	k.CQs[cq.Number] = cq
	c.args[abi.UVERBS_ATTR_CREATE_CQ_HANDLE].wire.Data = uint64(k.add(cq))
	reply(c, abi.UVERBS_ATTR_CREATE_CQ_RESP_CQE, granted)
	return nil
}

func (k *Kernel) resizeCQ(c *command) error {
	cmd := request[abi.ResizeCQ](c)
	cq, err := find[*CQ](k, cmd.CQHandle)
	if err != nil {
		return err
	}
	granted, err := k.Model.resizeCQ(k, c, cq, cmd.CQE)
	respond(c, abi.ResizeCQResp{CQE: granted})
	return err
}

// Produced counts the entries that the adapter has written.
func (cq *CQ) Produced() uint32 { return cq.total }

// Armed reports whether the program is waiting for an event.
func (cq *CQ) Armed() bool { return cq.armed }

// write adds an entry to a sub-queue. The word at last, which gives it away, is stored after the rest.
func (cq *CQ) write(sub int, entry []byte, last int, solicited bool) {
	index := sub*cq.Entries + int(cq.produced[sub])&(cq.Entries-1)
	slot := cq.Ring[index*cq.EntrySize:][:cq.EntrySize]
	at := 0
	if cq.Record != nil { // mlx5 uses the second half of a wide entry.
		at = cq.EntrySize - len(entry)
	}
	slot = slot[at:][:min(len(entry), len(slot))]
	copy(slot[:last], entry)
	copy(slot[last+4:], entry[last+4:])
	atomic.StoreUint32((*uint32)(unsafe.Pointer(&slot[last])), le.Uint32(entry[last:]))
	cq.produced[sub]++
	if cq.total++; solicited {
		cq.lastSolicited = cq.total
	}
	if cq.Written != nil {
		cq.Written(slot)
	}
	if cq.armed && (solicited || !cq.solicitedOnly) {
		cq.fire()
	}
}

func (cq *CQ) overrun() {
	cq.k.fault("%s has overrun", cq)
	cq.k.Raise(abi.IB_EVENT_CQ_ERR, cq.UserHandle)
}

// arm takes a request for an event from a program that has yet to see the newest unseen entries.
func (cq *CQ) arm(sequence, unseen uint32, solicitedOnly bool) {
	switch {
	case sequence != cq.events&3:
		cq.k.fault("%s is armed with sequence number %d after %d events, so the adapter would ignore it", cq, sequence, cq.events)
	case int(unseen) > cq.Entries*len(cq.produced):
		cq.k.fault("%s is armed at an index %d entries behind the adapter's", cq, unseen)
	case unseen > 0 && (!solicitedOnly || cq.total-cq.lastSolicited < unseen):
		cq.fire()
	default:
		cq.armed, cq.solicitedOnly = true, solicitedOnly
	}
}

func (cq *CQ) fire() {
	cq.armed = false
	if cq.channel != nil {
		cq.events++
		_, _ = cq.channel.Write(abi.Bytes(&abi.CompEventDesc{CQHandle: cq.UserHandle})) // Its reader may have gone.
	}
}

// loadBig reads a big-endian word that the program may be writing.
func loadBig(b []byte) uint32 {
	word := atomic.LoadUint32((*uint32)(unsafe.Pointer(&b[:4][0])))
	return be.Uint32(abi.Bytes(&word))
}
