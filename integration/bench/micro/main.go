// Micro takes one of the benchmark's measures through goverbs' public API, and prints the figure.
// peers/micro.c does the same work with rdma-core. Both expect the test guest.
package main

import (
	"context"
	"fmt"
	"log"
	"os"
	"time"

	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

const (
	depth      = 1024
	batch      = 16
	smallSize  = 64
	inlineSize = 32 // the most that EFA takes
	largeSize  = 64 << 10
)

var measures = map[string]func(*rig) float64{
	"poll-empty": pollEmpty, "poll": poll,
	"post-recv": timeRecvs(fillSingly), "post-recv-batch": timeRecvs(fillInBatches), "recv-one": timeRecvs(recvOne),
	"post-send": timeSends(fillSingly, postSends), "send-one": timeSends(fillSingly, sendOne), "send-inline": timeSends(fillSingly, sendInline),
	"write-one": timeSends(nil, writeOne), "read-one": timeSends(nil, readOne),
	"write":    func(r *rig) float64 { return bandwidth(r, work.Write) },
	"read":     func(r *rig) float64 { return bandwidth(r, work.Read) },
	"rate":     messageRate,
	"qp":       qpCycle,
	"register": register, "connections": connections,
	"qp-time-1000":    func(r *rig) float64 { t, _ := scale(r, 1000); return t },
	"qp-time-10000":   func(r *rig) float64 { t, _ := scale(r, 10000); return t },
	"qp-memory-1000":  func(r *rig) float64 { _, m := scale(r, 1000); return m },
	"qp-memory-10000": func(r *rig) float64 { _, m := scale(r, 10000); return m },
}

func main() {
	if len(os.Args) < 2 || len(os.Args) > 3 || measures[os.Args[1]] == nil {
		log.Fatal("usage: micro MEASURE [COUNT|ADDRESS]")
	}
	maxInline := 0
	if os.Args[1] == "send-inline" {
		maxInline = inlineSize
	}
	r := newRig(maxInline)
	r.operand = os.Args[len(os.Args)-1]
	fmt.Printf("figure %f\n", measures[os.Args[1]](r))
	check(r.dev.Close())
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func must[T any](v T, err error) T {
	check(err)
	return v
}

// rig is a sender connected to a receiver, each with its own CQ. On EFA they use UD.
type rig struct {
	ctx              context.Context
	dev              *uverbs.Device
	pd               *uverbs.PD
	mr               *uverbs.MR
	sendCQ, recvCQ   *uverbs.CQ
	sender, receiver *uverbs.QP
	to               work.Dest
	// operand is the count or the address that some measures take.
	operand string
}

func newRig(maxInline int) *rig {
	r := &rig{ctx: context.Background(), dev: must(uverbs.Open(""))}
	r.pd = must(r.dev.NewPD())
	r.mr = must(r.pd.Alloc(2*largeSize, uverbs.MRConfig{Access: uverbs.RemoteWrite | uverbs.RemoteRead}))
	r.sendCQ, r.recvCQ = must(r.dev.NewCQ(uverbs.CQConfig{Depth: depth})), must(r.dev.NewCQ(uverbs.CQConfig{Depth: depth}))
	if !r.dev.Supports(uverbs.RC, work.SendMessage) {
		r.sender = must(r.pd.NewQP(uverbs.QPConfig{Transport: uverbs.UD, SendCQ: r.sendCQ, SendDepth: 4 * batch, MaxInline: maxInline}))
		r.receiver = must(r.pd.NewQP(uverbs.QPConfig{Transport: uverbs.UD, SendCQ: r.recvCQ, RecvDepth: depth}))
		check(r.sender.Activate())
		check(r.receiver.Activate())
		peer := must(r.receiver.Endpoint())
		r.to = must(r.pd.NewAH(peer.Address())).Dest(peer.QP, peer.QKey)
		return r
	}
	r.sender = must(r.pd.NewQP(uverbs.QPConfig{SendCQ: r.sendCQ, SendDepth: depth, InitiatorDepth: batch, MaxInline: maxInline}))
	r.receiver = must(r.pd.NewQP(uverbs.QPConfig{SendCQ: r.recvCQ, RecvDepth: depth, InitiatorDepth: batch}))
	check(r.sender.Connect(must(r.receiver.Endpoint()), nil))
	check(r.receiver.Connect(must(r.sender.Endpoint()), nil))
	return r
}

// await takes count successful completions.
func (r *rig) await(cq *uverbs.CQ, count int) {
	var completions [batch]work.Completion
	for count > 0 {
		n := must(cq.Wait(r.ctx, completions[:min(count, batch)]))
		for i := range n {
			check(completions[i].Err())
		}
		count -= n
	}
}

func nanosEach(elapsed time.Duration, count int) float64 { return float64(elapsed) / float64(count) }
