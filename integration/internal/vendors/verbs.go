//go:build linux

package vendors

import (
	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

// verbs is what both libraries are asked to do, in one PD. Objects of each kind are numbered from
// zero as they are made. A failure is kept for err, and makes later calls do nothing.
type verbs interface {
	open()
	register(regionSpec) (work.LKey, work.RKey)
	newWindow(uverbs.MWType)
	newAH(uverbs.Address)
	newCQ(config uverbs.CQConfig, events bool) (depth int)
	resizeCQ(cq, depth int) int
	newSRQ(uverbs.SRQConfig) uverbs.SRQConfig
	limitSRQ(srq, limit int)
	// newQP leaves the QP in INIT.
	newQP(qpSpec) (work.QPN, abi.QPCap)
	modify(qp int, attr uverbs.QPAttr, mask uverbs.QPAttrMask)
	postSend(qp int, sends []send) int
	postRecv(of kind, queue int, recvs []work.Recv) int
	poll(cq, room int) []work.Completion
	// arm is for a CQ that is empty, and either has never been armed or has had its event.
	arm(cq int, afterEvent bool)
	close(of kind, object int)
	err() error
}

// kind is a kind of object, as in peer/verbs.c.
type kind int

const (
	aRegion kind = iota
	aWindow
	anAH
	aCQ
	anSRQ
	aQP
	theDevice
)

type regionSpec struct {
	length int
	iova   uint64
	access uverbs.Access
	// fd is zero but for a dma-buf.
	fd, offset int
}

const noSRQ = -1

type qpSpec struct {
	transport           uverbs.Transport
	sendCQ, recvCQ, srq int
	size                abi.QPCap
	qkey                work.QKey
	// ops is what an SRD QP will do, which libefa must be told.
	ops []work.Op
}

func (s *qpSpec) datagram() bool { return s.transport == uverbs.UD || s.transport == uverbs.SRD }

// initial returns the change that takes a QP to INIT, as uverbs makes it.
func (s *qpSpec) initial() (uverbs.QPAttr, uverbs.QPAttrMask) {
	attr, mask := uverbs.QPAttr{State: uverbs.StateInit, Port: 1, QKey: s.qkey}, uverbs.AttrState|uverbs.AttrPort|uverbs.AttrPKeyIndex
	if s.datagram() {
		return attr, mask | uverbs.AttrQKey
	}
	return attr, mask | uverbs.AttrAccess
}

// send is a request whose handles are yet to be filled in.
type send struct {
	work.Send
	// ah is the number of a datagram's address handle.
	ah   int
	bind binding
}

// binding is a window's new place. With no length, it is unbound.
type binding struct {
	window, region int
	offset, length int
	access         uverbs.Access
	// libibverbs leaves a window's keys to its caller.
	currentKey, newKey work.RKey
}
