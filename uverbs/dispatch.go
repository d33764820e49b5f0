package uverbs

import (
	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/provider"
	"github.com/goverbs/goverbs/internal/provider/rxe"
	"github.com/goverbs/goverbs/internal/sys"
	"github.com/goverbs/goverbs/uverbs/work"
)

// This is the only file that knows the providers. The data path reaches them by type switch,
// because a call through an interface would move the caller's requests to the heap.
// The bare returns keep these functions small enough to be inlined.

var drivers = map[sys.DriverID]provider.Driver{
	abi.RDMA_DRIVER_RXE: rxe.Driver,
}

func providerPostSend(qp provider.QP, requests []work.Send, refs []provider.Ref) (n int, err error) {
	switch qp := qp.(type) {
	case *rxe.QP:
		return qp.PostSend(requests, refs)
	}
	return
}

func providerPostRecv(qp provider.QP, requests []work.Recv) (n int, wasEmpty bool) {
	switch qp := qp.(type) {
	case *rxe.QP:
		return qp.PostRecv(requests)
	}
	return
}

func providerPostSRQ(srq provider.SRQ, requests []work.Recv) (n int, wasEmpty bool) {
	switch srq := srq.(type) {
	case *rxe.SRQ:
		return srq.PostRecv(requests)
	}
	return
}

func providerPoll(cq provider.CQ, dst []work.Completion) (n int, failed bool) {
	switch cq := cq.(type) {
	case *rxe.CQ:
		return cq.Poll(dst)
	}
	return
}
