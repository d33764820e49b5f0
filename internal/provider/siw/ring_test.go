package siw

import (
	"bytes"
	"errors"
	"slices"
	"sync/atomic"
	"syscall"
	"testing"
	"unsafe"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/provider"
	"github.com/goverbs/goverbs/internal/sys"
	"github.com/goverbs/goverbs/uverbs/work"
)

// These tests play the kernel's part in the rings, to reach orders of events that a real one
// seldom shows. Package uverbs tests the provider on the real one.

// counter is a kernel that only counts its commands.
type counter struct {
	calls int
	err   error
	// spared is how many calls succeed before err applies.
	spared int
}

func (k *counter) Ioctl([]byte) error {
	if k.calls++; k.calls <= k.spared {
		return nil
	}
	return k.err
}

func (*counter) Mmap(uint64, int, sys.Protection) ([]byte, error) { return nil, errors.ErrUnsupported }
func (*counter) Close() error                                     { return nil }

const depth = 4

// newRing starts where the index is about to wrap.
func newRing[T any](entries *[depth]T) ring {
	return ring{base: unsafe.Pointer(entries), stride: unsafe.Sizeof(entries[0]), size: depth, next: 1<<32 - depth}
}

type rig struct {
	*QP
	kernel  counter
	flushed func(id uint64, send bool)
	provider.Owner
	sends [depth]abi.SIWSendWQE
	recvs [depth]abi.SIWRecvWQE
}

func (r *rig) Flushed(id uint64, send bool) { r.flushed(id, send) }

func newRig() *rig {
	r := new(rig)
	r.QP = &QP{sq: newRing(&r.sends), rq: recvQueue{newRing(&r.recvs), 2}, senders: new(senders), owner: r}
	r.sq.spare, r.rq.spare = spareEntries, spareEntries
	r.aliases.ids = make([]atomic.Uint64, aliasLaps*depth)
	r.senders.add(&r.aliases)
	r.Device = sys.NewDevice(&r.kernel, abi.RDMA_DRIVER_SIW)
	return r
}

func TestSendEntries(t *testing.T) {
	r, inline := newRig(), bytes.Repeat([]byte{0xa5}, abi.SIW_MAX_INLINE)
	remote := work.Remote{Addr: 0x1122334455, Key: 0x6677}
	if n, err := r.PostSend([]work.Send{
		{ID: 1, Flags: work.Solicited | work.Fence, SGL: []work.SGE{{Addr: 1, Length: 2, Key: 3}, {Addr: 9}, {Addr: 4, Length: 5, Key: 6}}},
		{ID: 2, Op: work.Read, Flags: work.Fence | work.Unsignaled, SGL: []work.SGE{{Addr: 9}}, Remote: remote},
		{ID: 3, Op: work.Write, Inline: inline, Remote: remote},
	}, nil); n != 3 || err != nil {
		t.Fatal(n, err)
	}
	const signalled = abi.SIW_WQE_VALID | abi.SIW_WQE_SIGNALLED
	want := [depth]abi.SIWSendWQE{
		{ID: 1, Flags: signalled | abi.SIW_WQE_SOLICITED | abi.SIW_WQE_READ_FENCE, NumSGE: 2, Opcode: abi.SIW_OP_SEND},
		{ID: 2, Flags: abi.SIW_WQE_VALID, NumSGE: 1, Opcode: abi.SIW_OP_READ, RKey: 0x6677, RAddr: remote.Addr},
		{ID: 3, Flags: signalled | abi.SIW_WQE_INLINE, NumSGE: 1, Opcode: abi.SIW_OP_WRITE, RKey: 0x6677, RAddr: remote.Addr},
	}
	want[0].SGE[0], want[0].SGE[1] = abi.SGE{Addr: 1, Length: 2, LKey: 3}, abi.SGE{Addr: 4, Length: 5, LKey: 6}
	want[2].SGE[0].Length = abi.SIW_MAX_INLINE
	copy(abi.Bytes(&want[2].SGE)[unsafe.Sizeof(abi.SGE{}):], inline)
	if r.sends != want {
		t.Errorf("the ring holds\n%+v, want\n%+v", r.sends, want)
	}
}

func TestDoorbellIsRungUnlessTheKernelIsBehind(t *testing.T) {
	r, taken := newRig(), 0
	for i, step := range []struct{ take, offer, posted, doorbells int }{
		{0, 1, 1, 1}, {0, 2, 2, 0}, {2, 1, 1, 0}, {0, 9, 1, 0}, {0, 1, 0, 0}, {3, 9, 3, 1}, {3, 1, 1, 1},
	} {
		for range step.take {
			r.sends[taken%depth].Flags = 0
			taken++
		}
		r.kernel.calls = 0
		if n, err := r.PostSend(make([]work.Send, step.offer), nil); n != step.posted || err != nil || r.kernel.calls != step.doorbells {
			t.Fatalf("step %d posted %d with %d doorbells and error %v, want %+v", i, n, r.kernel.calls, err, step)
		}
	}
	for errno, want := range map[syscall.Errno]error{syscall.ENOTCONN: nil, syscall.EIO: syscall.EIO} {
		r := newRig()
		r.kernel.err = errno
		if _, err := r.PostSend([]work.Send{{}}, nil); !errors.Is(err, want) {
			t.Errorf("a doorbell that gave %v was reported as %v", errno, err)
		}
	}
}

func TestWhatTheKernelLeftIsFlushedOnceAndInOrder(t *testing.T) {
	r, flushed := newRig(), map[bool][]uint64{}
	r.flushed = func(id uint64, send bool) { flushed[send] = append(flushed[send], id) }
	post := func(id uint64) {
		sent, err := r.PostSend([]work.Send{{ID: id, Flags: work.Unsignaled, SGL: []work.SGE{{Length: uint32(id % 2 * pageSize)}}}}, nil)
		if received := r.PostRecv([]work.Recv{{ID: 100 + id}}); sent != 1 || received != 1 || err != nil {
			t.Fatal(id, sent, received, err)
		}
	}
	for id := range uint64(6) {
		if post(id); id < 3 {
			r.sends[id].Flags, r.recvs[id].Flags = 0, 0
		}
	}
	for id := uint64(6); id < 8; id++ {
		if err := r.Modify(abi.ModifyQP{AttrMask: abi.IB_QP_STATE, QPState: abi.IB_QPS_ERR}); err != nil {
			t.Fatal(err)
		}
		post(id)
	}
	if !slices.Equal(flushed[true], []uint64{3, 4, 5, 6, 7}) || !slices.Equal(flushed[false], []uint64{103, 104, 105, 106, 107}) ||
		r.PendingSends()+r.PendingRecvs() != 0 {
		t.Errorf("flushed %v, and left %d and %d", flushed, r.PendingSends(), r.PendingRecvs())
	}
}

// The kernel clears each entry that it flushes twice, and a program may post in between.
func TestNothingPostedDuringAFlushIsLost(t *testing.T) {
	for _, send := range []bool{true, false} {
		r := newRig()
		var posted, completed []uint64
		r.flushed = func(id uint64, _ bool) { completed = append(completed, id) }
		queue, post := &r.rq.ring, func(id uint64) int { return r.PostRecv([]work.Recv{{ID: id}}) }
		if send {
			queue, post = &r.sq, func(id uint64) int { n, _ := r.PostSend([]work.Send{{ID: id}}, nil); return n }
		}
		fill := func() {
			for id := uint64(len(posted)); id < 3*depth && post(id) == 1; id++ {
				posted = append(posted, id)
			}
		}
		fill()
		for i := uint32(0); queue.at(i).posted(); i++ {
			h := queue.at(i)
			completed, h.word = append(completed, h.id), 0
			fill()
			h.word = 0
		}
		if err := r.Modify(abi.ModifyQP{AttrMask: abi.IB_QP_STATE, QPState: abi.IB_QPS_ERR}); err != nil || len(posted) <= depth || !slices.Equal(completed, posted) {
			t.Errorf("send %v: posted %v, but completed %v, with error %v", send, posted, completed, err)
		}
	}
}

func TestAStateThatTheKernelLeavesOutIsInferred(t *testing.T) {
	for _, c := range []struct {
		doorbell error
		failed   bool
		want     uint8
	}{{syscall.ENOTCONN, false, abi.IB_QPS_INIT}, {nil, false, abi.IB_QPS_RTS}, {nil, true, abi.IB_QPS_ERR}} {
		r := newRig()
		r.kernel, r.failed = counter{err: c.doorbell, spared: 1}, c.failed
		if resp, err := r.Query(abi.IB_QP_STATE); resp.QPState != c.want || err != nil {
			t.Errorf("%+v: got state %d and error %v", c, resp.QPState, err)
		}
	}
}

func newCQ(entries *[depth]abi.SIWCQE) *CQ {
	r := &cqRing{ring: newRing(entries)}
	for i := range uint32(depth) {
		r.at(i).word = r.vacant(r.next)
	}
	r.peek.Watch(&r.at(0).word, r.vacant(r.next))
	return &CQ{ring: r}
}

// A copy of the Peek stands for a reader that has loaded its fields, but not yet the entry's word.
func TestAPeekThatIsOvertakenStillSeesTheCompletion(t *testing.T) {
	var entries [depth]abi.SIWCQE
	cq := newCQ(&entries)
	for i := range 3 * depth {
		entries[i%depth] = abi.SIWCQE{Flags: abi.SIW_WQE_VALID}
		overtaken := *cq.Peek()
		if n, _ := cq.Poll(make([]work.Completion, 1)); n != 1 || overtaken.Empty() || !cq.Peek().Empty() {
			t.Fatalf("entry %d: polled %d; empty before %v, and after %v", i, n, overtaken.Empty(), cq.Peek().Empty())
		}
	}
}

func TestPostingAndPollingAllocateNothing(t *testing.T) {
	var entries [depth]abi.SIWCQE
	r, cq, i := newRig(), newCQ(&entries), 0
	allocations := testing.AllocsPerRun(10*depth, func() {
		sgl := []work.SGE{{Length: uint32(pageSize)}}
		sent, err := r.PostSend([]work.Send{{Flags: work.Unsignaled, SGL: sgl}, {Inline: []byte{1}}}, nil)
		received := r.PostRecv([]work.Recv{{SGL: sgl}})
		// The first send's completion is under an alias, and is dropped.
		for range sent {
			entries[i%depth] = abi.SIWCQE{ID: r.sends[i%depth].ID, Flags: abi.SIW_WQE_VALID}
			i++
		}
		r.sends, r.recvs = [depth]abi.SIWSendWQE{}, [depth]abi.SIWRecvWQE{}
		var got [depth]work.Completion
		if polled, _ := cq.Poll(got[:]); sent != 2 || err != nil || received != 1 || polled != 1 {
			t.Fatal(sent, err, received, polled)
		}
	})
	if allocations != 0 || r.kernel.calls != i/2 {
		t.Errorf("%v allocations a round, and %d doorbells in %d rounds", allocations, r.kernel.calls, i/2)
	}
}

func TestPoll(t *testing.T) {
	var entries [depth]abi.SIWCQE
	cq := newCQ(&entries)
	for i := range uint64(3 * depth) {
		status, want := uint16(abi.SIW_WC_SUCCESS), work.Completion{ID: i, Kind: work.KindRecv, Length: 7, QP: 5}
		if i%2 == 1 {
			status, want.Status = 999, work.General
		}
		var got [2]work.Completion
		entries[i%depth] = abi.SIWCQE{ID: i, Opcode: abi.SIW_OP_RECEIVE, Status: status, Bytes: 7, QPID: 5}
		if n, _ := cq.Poll(got[:]); n != 0 || !cq.Empty() {
			t.Fatalf("entry %d was polled before it was valid", i)
		}
		entries[i%depth].Flags = abi.SIW_WQE_VALID
		if cq.Peek().Empty() {
			t.Fatalf("the peek misses entry %d", i)
		}
		if n, failed := cq.Poll(got[:]); n != 1 || got[0] != want || failed != (i%2 == 1) || !cq.Peek().Empty() || entries[i%depth].Flags != 0 {
			t.Fatalf("entry %d was polled as %+v, failed %v", i, got[:n], failed)
		}
	}
}
