package main

import (
	"log"
	"time"

	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

// laps is how often a queue is filled. The first lap, which touches the ring's pages, is not timed.
const laps = 2

func pollEmpty(r *rig) float64 {
	const count = 200000
	start := time.Now()
	pollOften(r.recvCQ, count)
	return nanosEach(time.Since(start), count)
}

// pollOften is apart from its caller, or the compiler would reload the start time on every turn.
//
//go:noinline
func pollOften(cq *uverbs.CQ, count int) {
	var completions [batch]work.Completion
	for ; count > 0; count-- {
		if n, err := cq.Poll(completions[:]); n != 0 || err != nil {
			log.Fatal("the CQ is not empty")
		}
	}
}

// lap is the time spent in each step of filling the receive queue, sending a message for each
// receive, and taking the completions.
type lap struct{ recv, send, poll time.Duration }

// runLaps takes a nil fill for requests that use no receives.
func runLaps(r *rig, fill, send func(*rig)) (total lap) {
	var completions [batch]work.Completion
	for i := range laps + 1 {
		if i == 1 {
			total = lap{}
		}
		start := time.Now()
		if fill != nil {
			fill(r)
		}
		total.recv += time.Since(start)
		for range depth / batch {
			start = time.Now()
			send(r)
			total.send += time.Since(start)
			r.await(r.sendCQ, batch)
		}
		if fill == nil {
			continue
		}
		start = time.Now()
		for range depth / batch {
			if n, err := r.recvCQ.Poll(completions[:]); n != batch || err != nil {
				log.Fatal("a receive is missing")
			}
		}
		total.poll += time.Since(start)
	}
	return total
}

func postSends(r *rig) {
	if r.to != (work.Dest{}) {
		postDatagrams(r)
		return
	}
	for range batch {
		if _, err := r.sender.PostSend([]work.Send{{ID: 1, SGL: []work.SGE{r.mr.Slice(0, smallSize)}}}); err != nil {
			log.Fatal(err)
		}
	}
}

func postDatagrams(r *rig) {
	for range batch {
		if _, err := r.sender.PostSend([]work.Send{{ID: 1, SGL: []work.SGE{r.mr.Slice(0, smallSize)}, To: r.to}}); err != nil {
			log.Fatal(err)
		}
	}
}

func sendOne(r *rig) {
	for range batch {
		if err := r.sender.To(r.to).SendOne(1, r.mr.Slice(0, smallSize), 0); err != nil {
			log.Fatal(err)
		}
	}
}

func sendInline(r *rig) {
	for range batch {
		if err := r.sender.To(r.to).SendInline(1, r.mr.Bytes()[:inlineSize], 0); err != nil {
			log.Fatal(err)
		}
	}
}

func writeOne(r *rig) {
	for range batch {
		if err := r.sender.WriteOne(1, r.mr.Slice(0, smallSize), r.mr.Remote(largeSize), 0); err != nil {
			log.Fatal(err)
		}
	}
}

func readOne(r *rig) {
	for range batch {
		if err := r.sender.ReadOne(1, r.mr.Slice(0, smallSize), r.mr.Remote(largeSize), 0); err != nil {
			log.Fatal(err)
		}
	}
}

func recvOne(r *rig) {
	qp, mr := r.receiver, r.mr
	for i := range uint64(depth) {
		if err := qp.RecvOne(i, mr.Slice(largeSize, work.GRHSize+smallSize)); err != nil {
			log.Fatal(err)
		}
	}
}

func fillSingly(r *rig) {
	qp, mr := r.receiver, r.mr
	for i := range uint64(depth) {
		if _, err := qp.PostRecv([]work.Recv{{ID: i, SGL: []work.SGE{mr.Slice(largeSize, work.GRHSize+smallSize)}}}); err != nil {
			log.Fatal(err)
		}
	}
}

func fillInBatches(r *rig) {
	qp, mr := r.receiver, r.mr
	var sges [batch]work.SGE
	var recvs [batch]work.Recv
	for range depth / batch {
		for i := range recvs {
			sges[i] = mr.Slice(largeSize, work.GRHSize+smallSize)
			recvs[i] = work.Recv{ID: uint64(i), SGL: sges[i : i+1]}
		}
		if _, err := qp.PostRecv(recvs[:]); err != nil {
			log.Fatal(err)
		}
	}
}

func poll(r *rig) float64 { return nanosEach(runLaps(r, fillSingly, postSends).poll, laps*depth) }

func timeRecvs(fill func(*rig)) func(*rig) float64 {
	return func(r *rig) float64 { return nanosEach(runLaps(r, fill, postSends).recv, laps*depth) }
}

func timeSends(fill, send func(*rig)) func(*rig) float64 {
	return func(r *rig) float64 { return nanosEach(runLaps(r, fill, send).send, laps*depth) }
}

// stream posts requests count times, with at most window of those posts outstanding.
func stream(r *rig, requests []work.Send, count, window int) time.Duration {
	start := time.Now()
	for i := range count {
		if i >= window {
			r.await(r.sendCQ, 1)
		}
		must(r.sender.PostSend(requests))
	}
	r.await(r.sendCQ, window)
	return time.Since(start)
}

// bandwidth returns megabytes a second.
func bandwidth(r *rig, op work.Op) float64 {
	const count = 400
	request := []work.Send{{Op: op, SGL: []work.SGE{r.mr.Slice(0, largeSize)}, Remote: r.mr.Remote(largeSize)}}
	return count * largeSize / 1e6 / stream(r, request, count, 4).Seconds()
}

// messageRate returns thousands of small writes a second, posted in batches of which the last is signalled.
func messageRate(r *rig) float64 {
	const count = 500
	requests := make([]work.Send, batch)
	for i := range requests {
		requests[i] = work.Send{Op: work.Write, Flags: work.Unsignaled, SGL: []work.SGE{r.mr.Slice(0, smallSize)}, Remote: r.mr.Remote(largeSize)}
	}
	requests[batch-1].Flags = 0
	return count * batch / 1e3 / stream(r, requests, count, 4).Seconds()
}
