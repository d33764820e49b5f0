package main

import (
	"regexp"

	"github.com/goverbs/goverbs/integration/guest"
)

// A measure is one piece of work, done by goverbs and by a peer, which is a C program unless the name says otherwise.
type measure struct {
	name, unit string
	// goal bounds the ratio of our figure to the peer's: from above, or from below if moreIsBetter.
	// Zero means none. If goalKernel is set, the goal is for that kernel alone.
	goal         float64
	goalKernel   string
	moreIsBetter bool
	// native measures are timed on the host, in true nanoseconds.
	native bool
	// adapter is the emulated adapter that the measure runs on. Without one, it runs on Soft-RoCE.
	adapter guest.Adapter
	// slow measures take one round, however many the others take.
	slow bool
	// cgo is optional.
	ours, peer, cgo program
}

// A program yields one figure each time that it runs.
type program struct {
	// name is one of the recipes, or else is on PATH.
	name string
	args []string
	// If tcpPort is set, the program first runs as a server, and once that listens, as its client,
	// with the server's address after args.
	tcpPort uint16
	// figure's first group is the figure in the output, which is the client's if there are two.
	figure *regexp.Regexp
}

var measures = []measure{
	withCgo(micro("poll-empty", measure{name: "poll an empty CQ", unit: "ns", goal: 0.75})),
	withCgo(micro("poll", measure{name: "poll, each completion", unit: "ns", goal: 1})),
	withCgo(micro("post-recv", measure{name: "post one receive", unit: "ns", goal: 1.2})),
	withCgo(micro("post-recv-batch", measure{name: "post 16 receives, each", unit: "ns", goal: 1})),
	withCgo(micro("post-send", measure{name: "post one small send", unit: "ns", goal: 1.1, goalKernel: "6.1"})),
	{name: "pingpong -e -s 64", unit: "µs/round trip", goal: 1.05, ours: pingpong("ibpingpong", "-g", "1"), peer: pingpong("ibv_rc_pingpong", "-g", "1")},
	{name: "pingpong, doing the peer's work", unit: "µs/round trip", goal: 1.05, ours: pingpong("ibpingpong", "-g", "1", "--lockstep", "--inline", "0"), peer: pingpong("ibv_rc_pingpong", "-g", "1")},
	micro("write", measure{name: "write 64 KiB", unit: "MB/s", goal: 0.97, moreIsBetter: true}),
	micro("read", measure{name: "read 64 KiB", unit: "MB/s", goal: 0.97, moreIsBetter: true}),
	micro("rate", measure{name: "64-byte writes in batches", unit: "thousand/s", goal: 1, moreIsBetter: true}),
	micro("qp", measure{name: "create, connect, destroy a QP", unit: "µs", goal: 1.1}),
	micro("register", measure{name: "register 1 MiB", unit: "µs", goal: 1.1}),
	micro("connections", measure{name: "100 rdma_cm connections", unit: "ms", goal: 1.1}),
	{name: "time, 10,000 QPs to 1,000", unit: "µs/QP", goal: 1.2, slow: true, ours: named("micro", "qp-time-10000"), peer: named("micro", "qp-time-1000")},
	{name: "memory, 10,000 QPs to 1,000", unit: "KiB/QP", goal: 1.2, slow: true, ours: named("micro", "qp-memory-10000"), peer: named("micro", "qp-memory-1000")},
	rings("poll-empty", "poll an empty CQ"),
	rings("poll", "poll, each completion"),
	rings("post-recv", "post one receive"),
	rings("post-recv-batch", "post 16 receives, each"),
}

// named runs one of the programs under integration/bench, which take the name of a measure.
func named(name, measure string) program {
	return program{name: name, args: []string{measure}, figure: regexp.MustCompile(`figure ([0-9.]+)`)}
}

func micro(arg string, m measure) measure {
	m.ours, m.peer = named("micro", arg), named("micro-c", arg)
	return m
}

func withCgo(m measure) measure {
	m.cgo = named("micro-cgo", m.ours.args[0])
	return m
}

func rings(arg, name string) measure {
	return measure{name: name + ", natively", unit: "ns", native: true, peer: named("rings-c", arg), ours: program{
		name: "rings", args: []string{"-test.run=^$", "-test.benchtime=10000x", "-test.bench=Rings/^" + arg + "$"},
		figure: regexp.MustCompile(`([0-9.]+) ns/each`),
	}}
}

func pingpong(name string, flags ...string) program {
	return program{
		name: name, args: append([]string{"-e", "-s", "64", "-n", "3000"}, flags...),
		tcpPort: 18515, figure: regexp.MustCompile(`([0-9.]+) usec/iter`),
	}
}
