//go:build linux && cgo

// Cgo takes the first measures of ../micro in Go that calls libibverbs through cgo, with one call
// for each verb. It is a module of its own, so that goverbs builds without libibverbs' headers.
package main

/*
#cgo CFLAGS: -O2 -I${SRCDIR}/../peers
#cgo LDFLAGS: -libverbs
#include "rig.h"

static inline struct rig *new_rig(void)
{
	static struct rig r;
	make_rig(&r, open_first());
	return &r;
}

static inline uint64_t address(struct rig *r) { return (uintptr_t)r->mr->addr; }

// The requests and completions live in C's memory, as cgo's rules for pointers require.
struct ibv_wc completions[BATCH];
struct ibv_sge sges[BATCH];
struct ibv_recv_wr recvs[BATCH], *bad;
*/
import "C"

import (
	"fmt"
	"log"
	"os"
	"time"
)

func expect(ok bool) {
	if !ok {
		log.Fatal("a verb failed")
	}
}

func fillSingly(r *C.struct_rig) {
	addr := C.address(r) + C.LARGE
	for i := range C.uint64_t(C.DEPTH) {
		expect(C.post_recv(r.receiver, i, addr, C.SMALL, r.mr.lkey) == 0)
	}
}

func fillInBatches(r *C.struct_rig) {
	addr := C.address(r) + C.LARGE
	for range C.DEPTH / C.BATCH {
		for i := range C.BATCH {
			C.sges[i] = C.struct_ibv_sge{addr: addr, length: C.SMALL, lkey: r.mr.lkey}
			C.recvs[i] = C.struct_ibv_recv_wr{wr_id: C.uint64_t(i), sg_list: &C.sges[i], num_sge: 1}
			if i > 0 {
				C.recvs[i-1].next = &C.recvs[i]
			}
		}
		expect(C.ibv_post_recv(r.receiver, &C.recvs[0], &C.bad) == 0)
	}
}

// runLaps returns the nanoseconds for each request of the step that the measure names.
func runLaps(r *C.struct_rig, name string, fill func(*C.struct_rig)) float64 {
	var recv, send, poll time.Duration
	addr := C.address(r)
	for lap := range C.LAPS + 1 {
		if lap == 1 {
			recv, send, poll = 0, 0, 0
		}
		start := time.Now()
		fill(r)
		recv += time.Since(start)
		for range C.DEPTH / C.BATCH {
			start = time.Now()
			for range C.BATCH {
				expect(C.post_send(r.sender, 1, addr, C.SMALL, r.mr.lkey) == 0)
			}
			send += time.Since(start)
			C.await(r.send_cq, C.BATCH)
		}
		start = time.Now()
		for range C.DEPTH / C.BATCH {
			expect(C.ibv_poll_cq(r.recv_cq, C.BATCH, &C.completions[0]) == C.BATCH)
		}
		poll += time.Since(start)
	}
	return float64(map[string]time.Duration{"poll": poll, "post-send": send, "post-recv": recv, "post-recv-batch": recv}[name]) / C.LAPS / C.DEPTH
}

func measure(r *C.struct_rig, name string) float64 {
	switch name {
	case "poll", "post-recv", "post-send":
		return runLaps(r, name, fillSingly)
	case "post-recv-batch":
		return runLaps(r, name, fillInBatches)
	case "poll-empty":
		const count = 200000
		start := time.Now()
		for range count {
			expect(C.ibv_poll_cq(r.recv_cq, C.BATCH, &C.completions[0]) == 0)
		}
		return float64(time.Since(start)) / count
	}
	log.Fatalf("no measure is named %s", name)
	return 0
}

func main() {
	expect(len(os.Args) == 2)
	fmt.Printf("figure %f\n", measure(C.new_rig(), os.Args[1]))
}
