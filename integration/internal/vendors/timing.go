//go:build linux

package vendors

import (
	"cmp"
	"context"
	"math/rand/v2"
	"net/netip"
	"runtime"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/goverbs/goverbs/integration/internal/stats"
	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/testutil/fakedev"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

// Timing times both libraries on RC for mlx5, and on SRD for EFA. Each lap fills a queue with
// signalled requests, has the adapter complete them all, and polls. The adapter's work is not timed,
// and its pages are ordinary memory.
//
// On a shared virtual machine, both libraries take up to half as long again whenever the host runs
// something on the core's other hardware thread, for milliseconds or for seconds. So they take turns
// of a fraction of a millisecond on one CPU, and only the quickest quarter of the passes counts.
type Timing struct {
	Model   fakedev.Model
	Library Library
	// Layouts is how many copies of each side there are, each with its memory at other addresses.
	// Passes is how many turns each copy has at each row.
	Layouts, Passes int
	// SingleThreaded also times the C library with its locks off.
	SingleThreaded bool
}

// Result holds a row's nanoseconds in each layout.
type Result struct {
	Ours, C, SingleThreaded []float64
	// Call names the quicker of the C library's interfaces, whose times C holds.
	Call string
}

// A Row is one thing to time.
type Row struct {
	Name string
	load
	phase phase
}

// load is the work of a lap.
type load struct {
	op    op
	batch int
	// alternative picks a library's other interface: our calls for one request, or ibv_wr_* and ibv_start_poll.
	alternative bool
}

// op is as in peer/bench.c.
type op uint8

const (
	opSend op = iota
	opSendInline
	opWrite
	opRead
	opRecv
	opRecvScattered
)

// phase is a timed part of a lap.
type phase int

const (
	posting phase = iota
	polling
	pollingEmpty
	phases
)

// These are as in peer/bench.c.
const (
	lapDepth   = 256
	batchSize  = 16
	bufferSize = 64
	inlineSize = 32
	remoteAddr = 0x20000
	remoteKey  = 2
)

// Models are the adapters that the benchmark times.
var Models = []fakedev.Model{fakedev.MLX5{}, fakedev.EFA{Read: true, Write: true, Events: true}}

// Rows lists what can be timed on a model.
func Rows(model fakedev.Model) (rows []Row) {
	for o, name := range []string{"send", "inline send", "write", "read", "receive"} {
		call := "PostSend"
		if op(o) == opRecv {
			call = "PostRecv"
		}
		rows = append(rows,
			Row{"one " + name, load{op(o), 1, true}, posting},
			Row{call + ", one " + name, load{op(o), 1, false}, posting},
			Row{call + ", each of 16 " + name + "s", load{op(o), batchSize, false}, posting})
	}
	rows = append(rows,
		Row{"poll, each send", load{opSend, batchSize, false}, polling},
		Row{"poll, each receive", load{opRecv, batchSize, false}, polling},
		Row{"poll an empty CQ", load{opRecv, batchSize, false}, pollingEmpty})
	if model.Driver() == abi.RDMA_DRIVER_MLX5 {
		rows = append(rows, Row{"poll, each receive scattered to its CQE", load{opRecvScattered, batchSize, false}, polling})
	}
	for i := range rows {
		rows[i].Name = driverName(model) + ": " + rows[i].Name
	}
	return rows
}

func (t Timing) efa() bool { return t.Model.Driver() == abi.RDMA_DRIVER_EFA }

// A contender is one library in one layout. It returns the nanoseconds of each phase of each lap.
type contender func(l load, laps int) ([]uint64, error)

// turn returns the time of one request or call. Its first laps only warm the caches.
func (c contender) turn(l load, p phase) (float64, error) {
	const laps, warmLaps = 9, 2
	all, err := c(l, laps)
	var times []float64
	for at := warmLaps*phases + p; int(at) < len(all); at += phases {
		times = append(times, float64(all[at])/lapDepth)
	}
	if err != nil {
		return 0, err
	}
	return stats.Median(times), nil
}

// A pass holds the times of consecutive turns: ours, the C library's through each of its interfaces,
// and then those with its locks off.
type pass []float64

// Run returns a result for each row.
func (t Timing) Run(ctx context.Context, rows []Row) ([]Result, error) {
	unpin, err := pin()
	if err != nil {
		return nil, err
	}
	defer unpin()
	layouts := make([][]contender, t.Layouts)
	for i := range layouts {
		for side := range 2 + flag(t.SingleThreaded) {
			start := t.startOurs
			if side > 0 {
				start = func() (contender, func(), error) { return t.startC(ctx, side == 2) }
			}
			c, stop, err := start()
			if err != nil {
				return nil, err
			}
			defer stop()
			layouts[i] = append(layouts[i], c)
		}
	}
	passes := make([][]pass, len(rows)*t.Layouts)
	for range t.Passes {
		for i := range passes {
			p, err := t.takePass(layouts[i%t.Layouts], rows[i/t.Layouts])
			if err != nil {
				return nil, err
			}
			passes[i] = append(passes[i], p)
		}
	}
	results := make([]Result, len(rows))
	for i, r := range rows {
		results[i] = t.summarize(r, passes[i*t.Layouts:][:t.Layouts])
	}
	return results, nil
}

func (t Timing) takePass(sides []contender, r Row) (p pass, _ error) {
	loads := []load{r.load}
	for _, side := range sides {
		for _, l := range loads {
			nanos, err := side.turn(l, r.phase)
			if err != nil {
				return nil, err
			}
			p = append(p, nanos)
		}
		loads = t.cLoads(r)
	}
	return p, nil
}

// summarize takes a row's passes in each layout.
func (t Timing) summarize(r Row, layouts [][]pass) Result {
	total := func(p pass) (sum float64) {
		for _, nanos := range p {
			sum += nanos
		}
		return sum
	}
	turns := make([][]float64, len(layouts[0][0]))
	for _, passes := range layouts {
		slices.SortFunc(passes, func(a, b pass) int { return cmp.Compare(total(a), total(b)) })
		passes = passes[:(len(passes)+3)/4]
		for turn := range turns {
			sum := 0.0
			for _, p := range passes {
				sum += p[turn]
			}
			turns[turn] = append(turns[turn], sum/float64(len(passes)))
		}
	}
	quicker := func(a, b []float64) int { return cmp.Compare(stats.Median(a), stats.Median(b)) }
	loads := t.cLoads(r)
	locked, single := turns[1:][:len(loads)], turns[1+len(loads):]
	result := Result{Ours: turns[0], C: slices.MinFunc(locked, quicker)}
	result.Call = cCall(loads[slices.IndexFunc(locked, func(times []float64) bool { return quicker(times, result.C) == 0 })], r.phase)
	if t.SingleThreaded {
		result.SingleThreaded = slices.MinFunc(single, quicker)
	}
	return result
}

// cLoads returns the ways in which the C library can do a row's work.
func (t Timing) cLoads(r Row) []load {
	classic, extended := load{r.op, r.batch, false}, load{r.op, r.batch, true}
	switch {
	case r.phase == posting && r.op == opRecv:
		return []load{classic}
	case t.efa() && (r.op == opWrite || r.op == opRead):
		return []load{extended}
	}
	return []load{classic, extended}
}

func cCall(l load, p phase) string {
	switch {
	case p != posting:
		return [...]string{"ibv_poll_cq", "ibv_start_poll"}[flag(l.alternative)]
	case l.op == opRecv:
		return "ibv_post_recv"
	}
	return [...]string{"ibv_post_send", "ibv_wr_*"}[flag(l.alternative)]
}

// pin keeps this goroutine, and the processes that it starts, on one CPU.
func pin() (undo func(), err error) {
	var allowed, one unix.CPUSet
	if err := unix.SchedGetaffinity(0, &allowed); err != nil {
		return nil, err
	}
	for cpu := 0; one.Count() == 0; cpu++ {
		if allowed.IsSet(cpu) {
			one.Set(cpu)
		}
	}
	runtime.LockOSThread()
	if err := unix.SchedSetaffinity(0, &one); err != nil {
		runtime.UnlockOSThread()
		return nil, err
	}
	return func() {
		if unix.SchedSetaffinity(0, &allowed) == nil {
			runtime.UnlockOSThread()
		}
	}, nil
}

// pageOffset picks a place within a page.
func pageOffset() uint64 { return rand.Uint64N(4096) &^ 15 }

// prepare makes one CQ, one region, one AH and one QP that is ready to send.
func (t Timing) prepare(v verbs, k *fakedev.Kernel) (*fakedev.QP, error) {
	spec := qpSpec{transport: uverbs.RC, srq: noSRQ, ops: []work.Op{work.SendMessage, work.Read, work.Write}, size: abi.QPCap{
		MaxSendWR: lapDepth, MaxRecvWR: lapDepth, MaxSendSGE: 1, MaxRecvSGE: 1, MaxInlineData: inlineSize,
	}}
	address := uverbs.Address{Port: 1, LID: 1, GID: netip.MustParseAddr("fe80::2"), HopLimit: 1, Source: uverbs.GID{Port: 1}}
	rtr := uverbs.AttrState | uverbs.AttrAddress | uverbs.AttrPathMTU | uverbs.AttrDestQP | uverbs.AttrRecvPSN |
		uverbs.AttrResponderResources | uverbs.AttrMinRNRTimer
	rts := uverbs.AttrState | uverbs.AttrSendPSN | uverbs.AttrInitiatorDepth | uverbs.AttrACKTimeout | uverbs.AttrRetries | uverbs.AttrRNRRetries
	if efa, ok := t.Model.(fakedev.EFA); ok {
		spec.transport, rtr, rts = uverbs.SRD, uverbs.AttrState, uverbs.AttrState|uverbs.AttrSendPSN
		spec.ops = spec.ops[:2+flag(efa.Write)]
	}
	v.open()
	v.newCQ(uverbs.CQConfig{Depth: lapDepth}, false)
	v.register(regionSpec{length: lapDepth * bufferSize, access: uverbs.LocalWrite})
	v.newAH(address)
	if err := v.err(); err != nil {
		return nil, err
	}
	number, _ := v.newQP(spec)
	v.modify(0, uverbs.QPAttr{State: uverbs.StateRTR, Address: address, PathMTU: 1024}, rtr)
	v.modify(0, uverbs.QPAttr{State: uverbs.StateRTS, InitiatorDepth: 1}, rts)
	return k.QPs[uint32(number)], v.err()
}

// efaRequests returns the ring from which EFA learns each request's number.
func efaRequests(qp *fakedev.QP, o op) []byte {
	if o == opRecv {
		return qp.RecvRing
	}
	return qp.SendRing
}

func (t Timing) startC(ctx context.Context, singleThreaded bool) (_ contender, stop func(), err error) {
	l, v := t.Library, &libraryVerbs{mode: timed, heapOffset: pageOffset()}
	if singleThreaded && t.efa() {
		v.mode = timedInThreadDomain
	} else if singleThreaded {
		l.env = append(slices.Clip(l.env), "MLX5_SINGLE_THREADED=1")
	}
	if v.Process, err = l.Start(ctx, t.Model); err != nil {
		return nil, nil, err
	}
	qp, err := t.prepare(v, v.Kernel)
	if err != nil {
		v.Close()
		return nil, nil, err
	}
	cq, stackOffset := qp.SendCQ, pageOffset()
	return func(l load, laps int) ([]uint64, error) {
		ah, ring, requests := uint64(0), v.Address(cq.Ring), uint64(0)
		if t.efa() {
			ah, ring, requests = v.objects[anAH][0], uint64(v.Kernel.Offset(cq.Ring)), uint64(v.Kernel.Offset(efaRequests(qp, l.op)))
		}
		return v.call(requestBench, v.objects[aQP][0], v.objects[aCQ][0], ah, v.objects[aRegion][0],
			uint64(l.op), uint64(l.batch), flag(l.alternative), uint64(laps), stackOffset, uint64(cq.Entries), uint64(cq.EntrySize), ring, requests)
	}, v.Close, nil
}
