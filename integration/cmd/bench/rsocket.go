package main

func init() {
	recipes["stream"] = `go build -o "$OUT" ./integration/bench/stream`
	measures = append(measures,
		stream("round-trip", measure{name: "rsocket, 64-byte round trip", unit: "µs", goal: 1.2}),
		stream("throughput", measure{name: "rsocket, 64 KiB writes", unit: "MB/s", goal: 1, moreIsBetter: true}),
	)
}

// stream sets package rsocket beside rstream.
func stream(load string, m measure) measure {
	m.ours, m.peer = named("stream", "go"), named("stream", "c")
	m.ours.args, m.peer.args = append(m.ours.args, load), append(m.peer.args, load)
	return m
}
