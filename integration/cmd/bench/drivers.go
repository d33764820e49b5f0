package main

import (
	"fmt"
	"slices"

	"github.com/goverbs/goverbs/integration/guest"
)

// The providers for adapters, beside libmlx5 and libefa, on the real drivers and emulated adapters.
func init() {
	recipes["commands"] = `go build -o "$OUT" ./integration/bench/commands`
	recipes["commands-c"] = `cc -O2 -Wall -Werror -o "$OUT" integration/bench/commands/testdata/commands.c -libverbs`
	for _, adapter := range []guest.Adapter{guest.MLX5, guest.MLX5RoCE, guest.EFA} {
		for _, m := range slices.Concat(timings(adapter), commandCounts(adapter)) {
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
			name: name, unit: "µs/round trip", goal: 1.05,
			ours: pingpong("ibpingpong", slices.Concat(both, flags, []string{"--transport", transport})...),
			peer: pingpong("ibv_"+transport+"_pingpong", both...),
		}
	}
	trips := []measure{roundTrip("pingpong -e -s 64"), roundTrip("pingpong, doing the peer's work", "--lockstep", "--inline", "0")}
	if adapter == guest.MLX5RoCE { // Its requests and completions are those of InfiniBand.
		return trips
	}
	return append(trips,
		micro("poll-empty", measure{name: "poll an empty CQ", unit: "ns", slow: true}),
		micro("poll", measure{name: "poll, each completion", unit: "ns", slow: true}),
		micro("post-recv", measure{name: "post one receive", unit: "ns", slow: true}),
		micro("post-recv-batch", measure{name: "post 16 receives, each", unit: "ns", slow: true}),
		micro("post-send", measure{name: "post one small send", unit: "ns", slow: true}),
	)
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
				name: step[1], unit: "commands", goal: 1, slow: true, ours: named("commands", step[0]), peer: named("commands-c", step[0]),
			})
		}
	}
	return counts
}
