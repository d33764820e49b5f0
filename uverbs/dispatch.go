package uverbs

import (
	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/provider"
	"github.com/goverbs/goverbs/internal/provider/efa"
	"github.com/goverbs/goverbs/internal/provider/mlx5"
	"github.com/goverbs/goverbs/internal/provider/rxe"
	"github.com/goverbs/goverbs/internal/provider/siw"
	"github.com/goverbs/goverbs/internal/sys"
	"github.com/goverbs/goverbs/uverbs/work"
)

// This is the only file that knows the providers. The data path reaches them by type switch,
// because a call through an interface would move the caller's requests to the heap.

var drivers = map[sys.DriverID]provider.Driver{
	abi.RDMA_DRIVER_EFA:  efa.Driver,
	abi.RDMA_DRIVER_MLX5: mlx5.Driver,
	abi.RDMA_DRIVER_RXE:  rxe.Driver,
	abi.RDMA_DRIVER_SIW:  siw.Driver,
}

// PostSend posts requests in order, with one doorbell for them all, and returns how many. If that
// is not all, the error says what stopped the next: ErrQueueFull, or a fault in the request. Those
// counted will complete even so. It does not allocate, but for scratch space the first time that a
// batch changes a window, or has more datagrams than 64 and than any before.
func (qp *QP) PostSend(requests []work.Send) (n int, err error) {
	if !qp.ok() {
		return 0, errNotCreated
	}
	qp.sendMu.Lock()
	var run int
	var ok bool
	// This repeats some of providerPostSend, which is too large to inline.
	if qp.datagram {
		if run, ok = qp.checkPlainDatagrams(requests); ok {
			if p, is := qp.provider.(*efa.QP); is {
				n, err = p.PostSend(requests, qp.refs)
			} else {
				n, err = providerPostSend(qp.provider, requests, qp.refs[:len(requests)])
			}
		}
	} else if run, ok = qp.checkPlain(requests); ok {
		if p, is := qp.provider.(*mlx5.QP); !is {
			n, err = providerPostSend(qp.provider, requests, nil)
		} else if len(requests) == 1 && p.PostLone(&requests[0]) {
			n = 1
		} else {
			n, err = p.PostSend(requests, nil)
		}
	}
	switch {
	case !ok:
		n, err = qp.postSend(requests)
	case n == len(requests) && err == nil:
		qp.posted, qp.unsignaled = qp.posted+uint64(n), run
	default:
		err = qp.finishSend(requests, n, err, nil)
	}
	qp.sendMu.Unlock()
	return n, err
}

func providerPostSend(qp provider.QP, requests []work.Send, refs []provider.Ref) (n int, err error) {
	switch qp := qp.(type) {
	case *mlx5.QP:
		return qp.PostSend(requests, refs)
	case *rxe.QP:
		return qp.PostSend(requests, refs)
	case *efa.QP:
		return qp.PostSend(requests, refs)
	case *siw.QP:
		return qp.PostSend(requests, refs)
	}
	return
}

// PostRecv posts receives in order, and returns how many. If that is not all, the error says what
// stopped the next: ErrQueueFull, or a fault in the request. It does not allocate, or enter the
// kernel, unless the QP has failed or, on EFA, for a PD's first request with no SGL.
func (qp *QP) PostRecv(requests []work.Recv) (n int, err error) {
	if !qp.ok() {
		return 0, errNotCreated
	}
	qp.recvMu.Lock()
	if qp.noRecvs != nil {
		return 0, qp.refuseRecvs()
	}
	// This repeats some of providerPostRecv, which is too large to inline and would add a tenth.
	if p, ok := qp.provider.(*mlx5.QP); ok {
		n = p.PostRecv(requests)
	} else if p, ok := qp.provider.(*rxe.QP); ok {
		n = p.PostRecv(requests)
	} else {
		n = providerPostRecv(qp.provider, requests)
	}
	if n < len(requests) {
		return n, qp.finishRecv(requests, n)
	}
	qp.recvMu.Unlock()
	return n, nil
}

func providerPostRecv(qp provider.QP, requests []work.Recv) (n int) {
	switch qp := qp.(type) {
	case *mlx5.QP:
		return qp.PostRecv(requests)
	case *rxe.QP:
		return qp.PostRecv(requests)
	case *efa.QP:
		return qp.PostRecv(requests)
	case *siw.QP:
		return qp.PostRecv(requests)
	}
	return
}

func providerPostSRQ(srq provider.SRQ, requests []work.Recv) (n int) {
	switch srq := srq.(type) {
	case *mlx5.SRQ:
		return srq.PostRecv(requests)
	case *rxe.SRQ:
		return srq.PostRecv(requests)
	case *siw.SRQ:
		return srq.PostRecv(requests)
	}
	return
}

func providerPoll(cq provider.CQ, dst []work.Completion) (n int, failed bool) {
	switch cq := cq.(type) {
	case *mlx5.CQ:
		return cq.Poll(dst)
	case *rxe.CQ:
		return cq.Poll(dst)
	case *efa.CQ:
		return cq.Poll(dst)
	case *siw.CQ:
		return cq.Poll(dst)
	}
	return
}
