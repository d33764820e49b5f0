package main

import (
	"regexp"

	"github.com/goverbs/goverbs/integration/guest"
)

// A measure is one piece of work, done by goverbs and by a peer, which is a C program unless the name says otherwise.
type measure struct {
	name, unit string
	// native measures are timed on the host, in true nanoseconds.
	native bool
	// adapter is the emulated adapter that the measure runs on. Without one, it runs on Soft-RoCE.
	adapter guest.Adapter
	// rounds, if set, replaces the -rounds flag.
	rounds     int
	ours, peer program
	// also is an optional third program, which the table shows under alsoName.
	also     program
	alsoName string
}

// A program yields one figure each time that it runs.
type program struct {
	// name is one of the recipes, or else is rdma-core's or on PATH.
	name string
	args []string
	// If tcpPort is set, the program first runs as a server, and once that listens, as its client,
	// with the server's address after args.
	tcpPort uint16
	// shared means that one run in each round serves every measure that names this program.
	shared bool
	// figure's first group is the figure in the output, which is the client's if there are two.
	// A program that times all three sides itself has three groups: ours, the peer's, and also's.
	figure *regexp.Regexp
}

var measures = []measure{
	withCgo(micro("poll-empty", measure{name: "poll an empty CQ", unit: "ns"})),
	withCgo(micro("poll", measure{name: "poll, each completion", unit: "ns"})),
	withCgo(micro("post-recv", measure{name: "post one receive", unit: "ns"})),
	withCgo(micro("post-recv-batch", measure{name: "post 16 receives, each", unit: "ns"})),
	withCgo(micro("post-send", measure{name: "post one small send", unit: "ns"})),
	micro("recv-one", measure{name: "RecvOne", unit: "ns"}),
	micro("send-one", measure{name: "SendOne", unit: "ns"}),
	{name: "pingpong -e -s 64", unit: "µs/round trip", ours: pingpong("ibpingpong", "-g", "1"), peer: pingpong("ibv_rc_pingpong", "-g", "1")},
	{name: "pingpong, doing the peer's work", unit: "µs/round trip", ours: pingpong("ibpingpong", "-g", "1", "--lockstep", "--inline", "0"), peer: pingpong("ibv_rc_pingpong", "-g", "1")},
	micro("write", measure{name: "write 64 KiB", unit: "MB/s"}),
	micro("read", measure{name: "read 64 KiB", unit: "MB/s"}),
	micro("rate", measure{name: "64-byte writes in batches", unit: "thousand/s"}),
	qpCycle("2000"),
	register("2000"),
	connections("192.0.2.1"),
	{name: "time, 10,000 QPs to 1,000", unit: "µs/QP", rounds: 1, ours: named("micro", "qp-time-10000"), peer: named("micro", "qp-time-1000")},
	{name: "memory, 10,000 QPs to 1,000", unit: "KiB/QP", rounds: 1, ours: named("micro", "qp-memory-10000"), peer: named("micro", "qp-memory-1000")},
	rings("poll-empty", "poll an empty CQ"),
	rings("poll", "poll, each completion"),
	rings("post-recv", "post one receive"),
	rings("post-recv-batch", "post 16 receives, each"),
}

// named runs one of the programs under integration/bench, which take the name of a measure.
func named(name string, args ...string) program {
	return program{name: name, args: args, figure: regexp.MustCompile(`figure ([0-9.]+)`)}
}

func micro(name string, m measure, operands ...string) measure {
	args := append([]string{name}, operands...)
	m.ours, m.peer = named("micro", args...), named("micro-c", args...)
	return m
}

func qpCycle(count string) measure {
	return micro("qp", measure{name: "create, connect, destroy a QP", unit: "µs"}, count)
}

func register(count string) measure {
	return micro("register", measure{name: "register and close 1 MiB", unit: "µs"}, count)
}

func connections(address string) measure {
	return micro("connections", measure{name: "100 rdma_cm connections", unit: "ms"}, address)
}

func withCgo(m measure) measure {
	m.alsoName, m.also = "cgo", named("micro-cgo", m.ours.args[0])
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
