package main

func init() {
	recipes["stream"] = `go build -o "$OUT" ./integration/bench/stream`
	measures = append(measures,
		stream("round-trip", measure{name: "rsocket, 64-byte round trip", unit: "µs"}),
		stream("throughput", measure{name: "rsocket, 64 KiB writes", unit: "MB/s"}),
	)
}

// stream sets package rsocket beside rstream.
func stream(load string, m measure) measure {
	m.ours, m.peer = named("stream", "go", load), named("stream", "c", load)
	return m
}
