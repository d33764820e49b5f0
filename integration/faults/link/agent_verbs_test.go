package link

import (
	"bytes"
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/goverbs/goverbs/rdmacm"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

// A verbsJob connects an RC QP. Both sides then post requests at once, and
// check every byte, the order, and that each atomic took effect exactly once.
type verbsJob struct {
	// Managed connects and disconnects through rdmacm.
	Managed bool
	// Ops is repeated over and over.
	Ops ops
	// Requests is how many each side posts, of up to Size bytes.
	Requests, Size int
	ACKTimeout     time.Duration
	Retries        int
	// Hurry names a step whose context ends after shortWait. The others have no deadline.
	Hurry string
	// Polite disconnects even after the traffic has failed. A Curt client only closes.
	Polite, Curt bool
}

type ops []work.Op

// Where packets are sent again or out of order, Soft-RoCE cannot be trusted with a mixture. Its
// completer (rxe_comp.c) takes the acknowledgement of a repeated send or write for the answer to a
// later atomic, and in 6.12 lets a late one cut a read short. Both then complete with success.
var (
	pushes  = ops{work.SendMessage, work.WriteImm}
	fetches = ops{work.Read, work.FetchAdd, work.Read, work.CompareSwap}
	mixture = slices.Concat(pushes, fetches)
)

func (o ops) at(i int) work.Op { return o[i%len(o)] }

// before counts the requests of two kinds among the first n.
func (o ops) before(n int, a, b work.Op) (count int) {
	for i, op := range o {
		if op == a || op == b {
			count += (n + len(o) - 1 - i) / len(o)
		}
	}
	return count
}

func (o ops) receivesBefore(n int) int   { return o.before(n, work.SendMessage, work.WriteImm) }
func (o ops) atomicsBefore(n int) uint64 { return uint64(o.before(n, work.FetchAdd, work.CompareSwap)) }

// ofReceive returns the request that uses the nth receive. Any pushes come first among the ops.
func (o ops) ofReceive(n int) int { return n/len(pushes)*len(o) + n%len(pushes) }

const (
	window   = 8
	receives = 16
	// slots is so many that the receives run out before a request could overwrite an unchecked one.
	slots = 96
)

// A traffic is one side's QP and memory.
type traffic struct {
	*task
	ops ops
	cq  *uverbs.CQ
	qp  *uverbs.QP
	// The peer reads from source, sends and writes to inbox, and counts in counter.
	source, inbox, counter *uverbs.MR
	// results takes this side's reads and atomics.
	results *uverbs.MR
	peer    targets
}

type targets struct{ Source, Inbox, Counter work.Remote }

func (t *task) runVerbs(ctx context.Context) {
	pd, err := t.agent.dev.NewPD()
	if t.failed("build", err) {
		return
	}
	defer func() { t.failed("close", pd.Close()) }()
	x := &traffic{task: t, ops: t.Verbs.Ops}
	for mr, size := range map[**uverbs.MR]int{&x.source: 2 * period, &x.inbox: slots * t.Verbs.Size, &x.counter: 8, &x.results: window * t.Verbs.Size} {
		*mr, err = pd.Alloc(size, uverbs.MRConfig{Access: uverbs.LocalWrite | uverbs.RemoteRead | uverbs.RemoteWrite | uverbs.RemoteAtomic})
		if t.failed("build", err) {
			return
		}
		defer func() { t.failed("close", (*mr).Close()) }()
	}
	copy(x.source.Bytes(), pattern())
	if x.cq, err = t.agent.dev.NewCQ(uverbs.CQConfig{}); t.failed("build", err) {
		return
	}
	defer func() { t.failed("close", x.cq.Close()) }()
	config := uverbs.QPConfig{SendCQ: x.cq, InitiatorDepth: 4}
	if !t.Verbs.Managed {
		if config.Source, err = t.agent.dev.SelectGID(uverbs.GIDQuery{Peer: t.Peer}); t.failed("build", err) {
			return
		}
	}
	if x.qp, err = pd.NewQP(config); t.failed("build", err) {
		return
	}
	defer func() { t.failed("close", x.qp.Close()) }()
	for n := range receives {
		if t.failed("build", x.postReceive(n)) {
			return
		}
	}
	if t.Verbs.Managed {
		x.runManaged(ctx)
	} else if !t.failed("connect", x.connect(ctx)) {
		t.failed("traffic", x.exchange(ctx))
	}
}

func (x *traffic) targets() targets {
	return targets{x.source.Remote(0), x.inbox.Remote(0), x.counter.Remote(0)}
}

func (x *traffic) connect(ctx context.Context) error {
	x.report(report{Ready: true})
	ours, err := x.qp.Endpoint()
	if err != nil {
		return err
	}
	theirs, err := swap(ctx, x.task, ours)
	if err != nil {
		return err
	}
	if err := x.qp.Connect(theirs, &uverbs.ConnectConfig{ACKTimeout: x.Verbs.ACKTimeout, Retries: x.Verbs.Retries}); err != nil {
		return err
	}
	x.peer, err = swap(ctx, x.task, x.targets())
	return err
}

// step runs f, and reports whether it succeeded.
func (x *traffic) step(ctx context.Context, name string, f func(context.Context) error) bool {
	if name == x.Verbs.Hurry {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, shortWait)
		defer cancel()
	}
	return !x.failed(name, f(ctx))
}

func (x *traffic) runManaged(ctx context.Context) {
	data, err := binary.Append(nil, binary.BigEndian, x.targets())
	if x.failed("build", err) {
		return
	}
	params := &rdmacm.Params{PrivateData: data, ACKTimeout: x.Verbs.ACKTimeout, Retries: x.Verbs.Retries}
	var conn *rdmacm.Conn
	if x.Server {
		listener, err := rdmacm.Listen(x.serverAddress().String(), nil)
		if x.failed("listen", err) {
			return
		}
		defer listener.Close()
		x.report(report{Ready: true})
		request, err := listener.Next(ctx)
		if x.failed("next", err) || !x.step(ctx, "accept", func(ctx context.Context) (err error) {
			conn, err = request.Accept(ctx, x.qp, params)
			return err
		}) {
			return
		}
	} else {
		route, err := rdmacm.Resolve(ctx, x.serverAddress().String(), &rdmacm.RouteConfig{Timeout: shortWait})
		if x.failed("resolve", err) || !x.step(ctx, "connect", func(ctx context.Context) (err error) {
			conn, err = route.Connect(ctx, x.qp, params)
			return err
		}) {
			return
		}
	}
	defer func() { x.failed("close", conn.Close()) }()
	if _, err := binary.Decode(conn.PrivateData, binary.BigEndian, &x.peer); x.failed("connect", err) {
		return
	}
	moved := x.step(ctx, "traffic", x.exchange)
	if !moved && !x.Verbs.Polite || x.Verbs.Curt && !x.Server {
		return
	}
	if !moved || !x.Server {
		x.step(ctx, "disconnect", conn.Disconnect)
		return
	}
	select {
	case <-conn.Done():
		if err := conn.Err(); !errors.Is(err, rdmacm.ErrDisconnected) {
			x.failed("done", fmt.Errorf("the connection ended with %w", err))
		}
	case <-ctx.Done():
		x.failed("done", ctx.Err())
	}
}

// piece says which bytes of the pattern a side's ith request moves.
func (x *traffic) piece(server bool, i int) (offset, size int) {
	stream := 2 * uint64(i)
	if server {
		stream++
	}
	rng := rand.New(rand.NewPCG(x.Seed, stream))
	return rng.IntN(period), 1 + rng.IntN(x.Verbs.Size)
}

// check compares what the ith request of a side delivered, and wipes it.
func (x *traffic) check(server bool, i int, got []byte) error {
	defer clear(got)
	if offset, size := x.piece(server, i); !bytes.Equal(got, pattern()[offset:][:size]) {
		return fmt.Errorf("WRONG DATA: request %d, %s, gave %d bytes that are not the %d sent", i, x.ops.at(i), len(got), size)
	}
	return nil
}

func (x *traffic) postReceive(n int) error {
	slot := x.inbox.Slice(x.ops.ofReceive(n)%slots*x.Verbs.Size, x.Verbs.Size)
	_, err := x.qp.PostRecv([]work.Recv{{ID: uint64(n), SGL: []work.SGE{slot}}})
	return err
}

func (x *traffic) post(i int) error {
	offset, size := x.piece(x.Server, i)
	r, sge := work.Send{ID: uint64(i), Op: x.ops.at(i)}, x.source.Slice(offset, size)
	switch result := i % window * x.Verbs.Size; r.Op {
	case work.WriteImm:
		r.Remote, r.Imm = x.peer.Inbox.Add(i%slots*x.Verbs.Size), uint32(i)
	case work.Read:
		r.Remote, sge = x.peer.Source.Add(offset), x.results.Slice(result, size)
	case work.FetchAdd:
		r.Remote, sge, r.Value = x.peer.Counter, x.results.Slice(result, 8), 1
	case work.CompareSwap:
		r.Remote, sge, r.Compare, r.Value = x.peer.Counter, x.results.Slice(result, 8), x.ops.atomicsBefore(i), x.ops.atomicsBefore(i)+1
	}
	r.SGL = []work.SGE{sge}
	_, err := x.qp.PostSend([]work.Send{r})
	return err
}

func (x *traffic) completed(i int, c *work.Completion) error {
	result := x.results.Bytes()[i%window*x.Verbs.Size:]
	switch op := x.ops.at(i); {
	case c.ID != uint64(i):
		return fmt.Errorf("WRONG ORDER: request %d completed in place of %d", c.ID, i)
	case op == work.Read:
		return x.check(x.Server, i, result[:c.Length])
	case op == work.FetchAdd, op == work.CompareSwap:
		if got := binary.NativeEndian.Uint64(result); got != x.ops.atomicsBefore(i) {
			return fmt.Errorf("WRONG DATA: request %d, %s, found %d, not %d", i, op, got, x.ops.atomicsBefore(i))
		}
	}
	return nil
}

func (x *traffic) received(n int, c *work.Completion) error {
	i := x.ops.ofReceive(n)
	if write := x.ops.at(i) == work.WriteImm; c.ID != uint64(n) || write != (c.Kind == work.KindRecvWrite) || write && c.Imm != uint32(i) {
		return fmt.Errorf("WRONG ORDER: %+v came in place of request %d", *c, i)
	}
	return cmp.Or(x.check(!x.Server, i, x.inbox.Bytes()[i%slots*x.Verbs.Size:][:c.Length]), x.postReceive(n+receives))
}

func (x *traffic) exchange(ctx context.Context) error {
	total := x.Verbs.Requests
	var batch [window + receives]work.Completion
	for posted, completed, received := 0, 0, 0; completed < total || received < x.ops.receivesBefore(total); {
		for ; posted < min(total, completed+window); posted++ {
			if err := x.post(posted); err != nil {
				return x.firstFailure(err)
			}
		}
		n, err := x.cq.Wait(ctx, batch[:])
		for i := 0; i < n && err == nil; i++ {
			switch c := &batch[i]; {
			case c.Status != work.Success:
				err = c.Err()
			case c.Kind == work.KindRecv, c.Kind == work.KindRecvWrite:
				err = x.received(received, c)
				received++
			default:
				err = x.completed(completed, c)
				completed++
			}
		}
		if err != nil {
			return x.firstFailure(fmt.Errorf("after %d requests and %d receives: %w", completed, received, err))
		}
	}
	if _, err := swap(ctx, x.task, "finished"); err != nil {
		return err
	}
	if got := binary.NativeEndian.Uint64(x.counter.Bytes()); got != x.ops.atomicsBefore(total) {
		return fmt.Errorf("WRONG DATA: %d atomics took effect, not %d", got, x.ops.atomicsBefore(total))
	}
	return nil
}

// firstFailure adds the completion that says why, if a post met the error state before that was polled.
func (x *traffic) firstFailure(err error) error {
	var batch [window + receives]work.Completion
	n, _ := x.cq.Poll(batch[:])
	for i := range n {
		if batch[i].Status != work.Success && errors.Is(err, uverbs.ErrState) {
			return errors.Join(err, batch[i].Err())
		}
	}
	return err
}
