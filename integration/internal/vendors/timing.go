//go:build linux

package vendors

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/testutil/fakedev"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

// Work is what a timing posts, as in peer/bench.c.
type Work uint8

// The kinds of work. Sends are signalled, on RC for mlx5 and SRD for EFA.
const (
	Send Work = iota
	SendInline
	Recv
)

// Timing says what to time. Each lap fills a queue, has the adapter complete it all, and polls. The
// adapter's turn is not timed, and no store is traced: its pages are ordinary memory.
type Timing struct {
	Model fakedev.Model
	Work  Work
	// Batch is how many requests each call posts, up to 16.
	Batch int
	Laps  int
}

// Times holds the median lap's nanoseconds for each request, each completion, and each empty poll.
type Times struct{ Post, Poll, PollEmpty float64 }

// These are as in peer/bench.c.
const (
	lapDepth   = 256
	pollBatch  = 16
	phases     = 3
	pieceSize  = 64
	inlineSize = 32
)

func (t Timing) efa() bool { return t.Model.Driver() == abi.RDMA_DRIVER_EFA }

// prepare makes one CQ, one AH and one QP that is ready to send.
func (t Timing) prepare(v verbs, k *fakedev.Kernel) (*fakedev.QP, error) {
	if t.Batch < 1 || pollBatch%t.Batch != 0 || t.Laps < 1 || t.Laps*phases > mailboxSize/8 {
		return nil, fmt.Errorf("cannot time %d laps in batches of %d", t.Laps, t.Batch)
	}
	spec := qpSpec{transport: uverbs.RC, srq: noSRQ, size: abi.QPCap{
		MaxSendWR: lapDepth, MaxRecvWR: lapDepth, MaxSendSGE: 1, MaxRecvSGE: 1, MaxInlineData: inlineSize,
	}}
	address := uverbs.Address{Port: 1, LID: 1, GID: netip.MustParseAddr("fe80::2"), HopLimit: 1, Source: uverbs.GID{Port: 1}}
	rtr := uverbs.AttrState | uverbs.AttrAddress | uverbs.AttrPathMTU | uverbs.AttrDestQP | uverbs.AttrRecvPSN |
		uverbs.AttrResponderResources | uverbs.AttrMinRNRTimer
	rts := uverbs.AttrState | uverbs.AttrSendPSN | uverbs.AttrInitiatorDepth | uverbs.AttrACKTimeout | uverbs.AttrRetries | uverbs.AttrRNRRetries
	if t.efa() {
		spec.transport, rtr, rts = uverbs.SRD, uverbs.AttrState, uverbs.AttrState|uverbs.AttrSendPSN
	}
	v.open()
	v.newCQ(uverbs.CQConfig{Depth: lapDepth}, false)
	v.newAH(address)
	if err := v.err(); err != nil {
		return nil, err
	}
	number, _ := v.newQP(spec)
	v.modify(0, uverbs.QPAttr{State: uverbs.StateRTR, Address: address, PathMTU: 1024}, rtr)
	v.modify(0, uverbs.QPAttr{State: uverbs.StateRTS}, rts)
	return k.QPs[uint32(number)], v.err()
}

// requests returns the ring from which EFA learns each request's number.
func (t Timing) requests(qp *fakedev.QP) (ring []byte, stride int) {
	if t.Work == Recv {
		return qp.RecvRing[8:], 16
	}
	return qp.SendRing, 64
}

// medians takes the nanoseconds of each phase of each lap.
func medians(laps []uint64) Times {
	var each [phases]float64
	for phase := range each {
		var all []uint64
		for i := phase; i < len(laps); i += phases {
			all = append(all, laps[i])
		}
		slices.Sort(all)
		each[phase] = float64(all[len(all)/2]) / lapDepth
	}
	return Times{each[0], each[1], each[2]}
}

// Theirs times the C library, with its locks on.
func (t Timing) Theirs(ctx context.Context, l Library) (Times, error) {
	p, err := l.Start(ctx, t.Model)
	if err != nil {
		return Times{}, err
	}
	defer p.Close()
	v := &libraryVerbs{Process: p}
	qp, err := t.prepare(v, p.Kernel)
	if err != nil {
		return Times{}, err
	}
	cq := qp.SendCQ
	rings := []uint64{p.Address(cq.Ring)}
	if t.efa() {
		ring, _ := t.requests(qp)
		rings = []uint64{uint64(p.Kernel.Offset(cq.Ring)), uint64(p.Kernel.Offset(ring))}
	}
	laps, err := p.call(append([]uint64{
		requestBench, v.objects[aQP][0], v.objects[aCQ][0], v.objects[anAH][0],
		uint64(t.Work), uint64(t.Batch), uint64(t.Laps), flag(t.efa()), uint64(cq.Entries), uint64(cq.EntrySize),
	}, rings...)...)
	if err != nil {
		return Times{}, err
	}
	return medians(laps), nil
}

// Ours times package uverbs.
func (t Timing) Ours() (Times, error) {
	v := &ourVerbs{kernel: fakedev.New(t.Model), unwatched: true}
	defer func() { _ = v.dev.Close() }()
	adapter, err := t.prepare(v, v.kernel)
	if err != nil {
		return Times{}, err
	}
	qp, cq := v.qps[0], v.cqs[0]
	request := work.Send{SGL: []work.SGE{{Addr: 0x10000, Length: pieceSize, Key: 1}}}
	if t.Work == SendInline {
		request = work.Send{Inline: make([]byte, inlineSize)}
	}
	if t.efa() {
		request.To = v.ahs[0].Dest(1, 1)
	}
	sends := slices.Repeat([]work.Send{request}, t.Batch)
	laps, origin := make([]uint64, 0, t.Laps*phases), time.Now()
	for lap := range t.Laps {
		start := time.Since(origin)
		if t.Work == Recv {
			err = postRecvs(qp, t.Batch)
		} else {
			err = postSends(qp, sends)
		}
		posted := time.Since(origin)
		t.completeLap(adapter, lap)
		completed := time.Since(origin)
		fullErr := pollLap(cq, lapDepth/pollBatch, pollBatch)
		polled := time.Since(origin)
		emptyErr := pollLap(cq, lapDepth, 0)
		end := time.Since(origin)
		if err := errors.Join(err, fullErr, emptyErr); err != nil {
			return Times{}, err
		}
		laps = append(laps, uint64(posted-start), uint64(polled-completed), uint64(end-polled))
	}
	return medians(laps), nil
}

func postRecvs(qp *uverbs.QP, batch int) error {
	var sges [pollBatch]work.SGE
	var recvs [pollBatch]work.Recv
	for done := 0; done < lapDepth; done += batch {
		for i := range batch {
			sges[i] = work.SGE{Addr: 0x10000, Length: pieceSize, Key: 1}
			recvs[i] = work.Recv{ID: uint64(i), SGL: sges[i : i+1]}
		}
		if _, err := qp.PostRecv(recvs[:batch]); err != nil {
			return err
		}
	}
	return nil
}

func postSends(qp *uverbs.QP, sends []work.Send) error {
	for done := 0; done < lapDepth; done += len(sends) {
		for i := range sends {
			sends[i].ID = uint64(done + i)
		}
		if _, err := qp.PostSend(sends); err != nil {
			return err
		}
	}
	return nil
}

func pollLap(cq *uverbs.CQ, calls, want int) error {
	var completions [pollBatch]work.Completion
	for range calls {
		if n, err := cq.Poll(completions[:]); n != want || err != nil {
			return errors.Join(fmt.Errorf("a poll gave %d completions, not %d", n, want), err)
		}
	}
	return nil
}

// completeLap writes the least that makes a completion, to leave the caches as the C program's adapter does.
func (t Timing) completeLap(qp *fakedev.QP, lap int) {
	const mlx5Send, mlx5Received, efaSent, efaReceived = 0x0a, 0x20, 2, 4
	cq, efa := qp.SendCQ, t.efa()
	requests, stride := t.requests(qp)
	mlx5Kind, efaKind := uint32(0), byte(efaSent)
	if t.Work == Recv {
		mlx5Kind, efaKind = mlx5Received, efaReceived
	}
	for i := range lapDepth {
		n := lap*lapDepth + i
		e, odd := cq.Ring[n%cq.Entries*cq.EntrySize:], byte(flag(n&cq.Entries != 0))
		if efa {
			copy(e[:2], requests[i*stride:])
			e[3] = efaKind | odd ^ 1
			le.PutUint16(e[4:], uint16(qp.Number))
		} else {
			binary.BigEndian.PutUint32(e[56:], mlx5Send<<24|qp.Number)
			binary.BigEndian.PutUint32(e[60:], uint32(n)<<16|mlx5Kind|uint32(odd))
		}
	}
}
