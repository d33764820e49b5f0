package main

import (
	"fmt"
	"log"
	"os"
	"runtime"
	"runtime/debug"
	"strconv"
	"strings"
	"time"

	"github.com/goverbs/goverbs/rdmacm"
	"github.com/goverbs/goverbs/uverbs"
)

// startClock first finishes any collection that the setup has caused, as package testing does.
func startClock() time.Time {
	runtime.GC()
	return time.Now()
}

func microsEach(start time.Time, count int) float64 { return nanosEach(time.Since(start), count) / 1e3 }

func (r *rig) newQP() *uverbs.QP {
	return must(r.pd.NewQP(uverbs.QPConfig{SendCQ: r.sendCQ, SendDepth: batch, RecvDepth: batch, InitiatorDepth: 1}))
}

func (r *rig) connectedQP() *uverbs.QP {
	qp := r.newQP()
	check(qp.Connect(must(qp.Endpoint()), nil))
	return qp
}

func qpCycle(r *rig) float64 {
	count := must(strconv.Atoi(r.operand))
	start := startClock()
	for range count {
		check(r.connectedQP().Close())
	}
	return microsEach(start, count)
}

func register(r *rig) float64 {
	count := must(strconv.Atoi(r.operand))
	// The cost depends on how scattered the pages are, so both programs take theirs from a huge page.
	mr := must(r.pd.Alloc(1<<20, uverbs.MRConfig{HugePages: true}))
	check(mr.Close())
	buf := mr.Bytes()
	start := startClock()
	for range count {
		check(must(r.pd.Register(buf, uverbs.MRConfig{})).Close())
	}
	return microsEach(start, count)
}

// connections returns the milliseconds that it takes to make 100, one after another, with both ends here.
func connections(r *rig) float64 {
	const count = 100
	listener := must(rdmacm.Listen(r.operand+":0", nil))
	address, accepted := listener.Addr().String(), make(chan struct{})
	go func() {
		defer close(accepted)
		for range count {
			must(must(listener.Next(r.ctx)).Accept(r.ctx, r.newQP(), nil))
		}
	}()
	start := time.Now()
	for range count {
		must(must(rdmacm.Resolve(r.ctx, address, nil)).Connect(r.ctx, r.newQP(), nil))
	}
	<-accepted
	return microsEach(start, 1000)
}

// scale returns the microseconds to create, connect and destroy each of count QPs that are all
// open at once, and the kilobytes of resident memory that each takes.
func scale(r *rig, count int) (micros, kilobytes float64) {
	qps := make([]*uverbs.QP, count)
	before, start := residentKB(), time.Now()
	for i := range qps {
		qps[i] = r.connectedQP()
	}
	micros = microsEach(start, count)
	kilobytes = (residentKB() - before) / float64(count)
	start = time.Now()
	for _, qp := range qps {
		check(qp.Close())
	}
	return micros + microsEach(start, count), kilobytes
}

func residentKB() (kilobytes float64) {
	debug.FreeOSMemory()
	_, line, _ := strings.Cut(string(must(os.ReadFile("/proc/self/status"))), "VmRSS:")
	if _, err := fmt.Sscan(line, &kilobytes); err != nil {
		log.Fatal(err)
	}
	return kilobytes
}
