package uverbs

import (
	"testing"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/provider"
	"github.com/goverbs/goverbs/internal/provider/efa"
	"github.com/goverbs/goverbs/internal/provider/mlx5"
	"github.com/goverbs/goverbs/internal/provider/rxe"
	"github.com/goverbs/goverbs/internal/provider/siw"
	"github.com/goverbs/goverbs/internal/sys"
	"github.com/goverbs/goverbs/uverbs/work"
)

// borrowed is everything that provider.Borrow hides from the compiler.
type borrowed struct {
	sends       []work.Send
	recvs       []work.Recv
	completions []work.Completion
	data        []byte
}

var never bool

// The compiler moves to the heap whatever a call might keep, even if the call is never made. Borrow
// is safe only while it finds that no provider does. The calls must be on the concrete types.
func TestNoProviderKeepsWhatItBorrows(t *testing.T) {
	covered := []sys.DriverID{abi.RDMA_DRIVER_EFA, abi.RDMA_DRIVER_MLX5, abi.RDMA_DRIVER_RXE, abi.RDMA_DRIVER_SIW}
	if len(covered) != len(drivers) {
		t.Fatalf("there are %d drivers, and this test calls %d", len(drivers), len(covered))
	}
	allocations := testing.AllocsPerRun(1, func() {
		b := borrowed{
			[]work.Send{{SGL: make([]work.SGE, 1), Inline: make([]byte, 1)}}, []work.Recv{{SGL: make([]work.SGE, 1)}},
			make([]work.Completion, 1), make([]byte, 1),
		}
		if !never {
			return
		}
		_, _ = (*efa.QP)(nil).PostSend(b.sends, nil)
		(*efa.QP)(nil).PostInline(0, 0, 0, b.data, work.Remote{}, provider.Extra{})
		(*efa.QP)(nil).PostRecv(b.recvs)
		(*efa.CQ)(nil).Poll(b.completions)

		_, _ = (*mlx5.QP)(nil).PostSend(b.sends, nil)
		(*mlx5.QP)(nil).PostInline(0, 0, 0, b.data, work.Remote{}, provider.Extra{})
		(*mlx5.QP)(nil).PostRecv(b.recvs)
		(*mlx5.SRQ)(nil).PostRecv(b.recvs)
		(*mlx5.CQ)(nil).Poll(b.completions)

		_, _ = (*rxe.QP)(nil).PostSend(b.sends, nil)
		(*rxe.QP)(nil).PostRecv(b.recvs)
		(*rxe.SRQ)(nil).PostRecv(b.recvs)
		(*rxe.CQ)(nil).Poll(b.completions)

		_, _ = (*siw.QP)(nil).PostSend(b.sends, nil)
		(*siw.QP)(nil).PostRecv(b.recvs)
		(*siw.SRQ)(nil).PostRecv(b.recvs)
		(*siw.CQ)(nil).Poll(b.completions)
	})
	if allocations != 0 {
		t.Errorf("%v of the slices escape; go build -gcflags=-m on the providers says where", allocations)
	}
}
