package main

import (
	"fmt"
	"regexp"
	"slices"

	"github.com/goverbs/goverbs/integration/guest"
)

// The providers for adapters, beside libmlx5 and libefa, on the real drivers and emulated adapters.
func init() {
	recipes["ibperf"] = `go build -o "$OUT" ./cmd/ibperf`
	recipes["commands"] = `go build -o "$OUT" ./integration/bench/commands`
	recipes["commands-c"] = `cc $PEER_CFLAGS -O2 -Wall -Werror -o "$OUT" integration/bench/commands/testdata/commands.c -libverbs`
	for _, adapter := range []guest.Adapter{guest.MLX5, guest.MLX5RoCE, guest.EFA} {
		for _, m := range slices.Concat(timings(adapter), controlPath(adapter), commandCounts(adapter)) {
			m.name, m.adapter = fmt.Sprintf("%s driver: %s", adapter, m.name), adapter
			measures = append(measures, m)
		}
	}
}

// timings are of RC, or on EFA of UD, which is all that rdma-core's ping-pong tools can use there.
func timings(adapter guest.Adapter) []measure {
	transport, gid := "rc", []string(nil)
	switch adapter {
	case guest.MLX5RoCE:
		gid = []string{"-g", "3"} // RoCE v2 and IPv4
	case guest.EFA:
		transport, gid = "ud", []string{"-g", "0"}
	}
	both := append(gid, "-n", "1000") // Each doorbell takes the emulator long.
	roundTrip := func(name string, flags ...string) measure {
		return measure{
			name: name, unit: "µs/round trip",
			ours: pingpong("ibpingpong", slices.Concat(both, flags, []string{"--transport", transport})...),
			peer: pingpong("ibv_"+transport+"_pingpong", both...),
		}
	}
	trips := []measure{roundTrip("pingpong -e -s 64"), roundTrip("pingpong, doing the peer's work", "--lockstep", "--inline", "0")}
	if adapter == guest.MLX5RoCE { // Its requests and completions are those of InfiniBand.
		return trips
	}
	if adapter == guest.MLX5 {
		trips = append(trips, writeRate(),
			micro("write-one", measure{name: "WriteOne", unit: "ns", rounds: 1}),
			micro("read-one", measure{name: "ReadOne", unit: "ns", rounds: 1}))
	}
	return append(trips,
		micro("poll-empty", measure{name: "poll an empty CQ", unit: "ns", rounds: 1}),
		micro("poll", measure{name: "poll, each completion", unit: "ns", rounds: 1}),
		micro("post-recv", measure{name: "post one receive", unit: "ns", rounds: 1}),
		micro("post-recv-batch", measure{name: "post 16 receives, each", unit: "ns", rounds: 1}),
		micro("post-send", measure{name: "post one small send", unit: "ns", rounds: 1}),
		micro("recv-one", measure{name: "RecvOne", unit: "ns", rounds: 1}),
		micro("send-one", measure{name: "SendOne", unit: "ns", rounds: 1}),
		micro("send-inline", measure{name: "SendInline", unit: "ns", rounds: 1}),
	)
}

// writeRate runs ibperf and ib_write_bw with the same options. Only ib_write_bw needs -N, which
// spares it a reading of the clock at each post.
func writeRate() measure {
	perf := func(name string, flags ...string) program {
		return program{
			name: name, args: append(flags, "-s", "64", "-n", "10000", "-t", "128", "-l", "1", "-Q", "100", "-I", "0", "-F"),
			tcpPort: 18515, figure: regexp.MustCompile(`(?m)^ *64 +10000 .* ([0-9.]+)\s*$`),
		}
	}
	return measure{
		name: "64-byte write rate", unit: "million/s", ours: perf("ibperf", "write-bw"), peer: perf("ib_write_bw", "-N"),
		alsoName: "ibv_post_send", also: perf("ib_write_bw", "-N", "--use_old_post_send"),
	}
}

// controlPath connects over RoCE, since on InfiniBand the connection manager needs a subnet manager.
func controlPath(adapter guest.Adapter) []measure {
	switch adapter {
	case guest.MLX5:
		return []measure{qpCycle("200"), register("200")}
	case guest.MLX5RoCE:
		return []measure{connections("198.51.100.1")}
	}
	return nil
}

func commandCounts(adapter guest.Adapter) (counts []measure) {
	for _, step := range [][2]string{
		{"open", "open"},
		{"ah", "create an address handle"},
		{"connect", "create and connect an RC QP"},
		{"activate", "create and activate a UD QP"},
		{"register", "register 64 KiB"},
	} {
		if adapter != guest.EFA || step[0] != "connect" {
			counts = append(counts, measure{
				name: step[1], unit: "commands", rounds: 1, ours: named("commands", step[0]), peer: named("commands-c", step[0]),
			})
		}
	}
	return counts
}
