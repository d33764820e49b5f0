package main

// The providers for adapters, beside libmlx5 and libefa with their locks on, on the fake kernel.
func init() {
	recipes["adapters"] = `go build -o "$OUT" ./integration/bench/adapters`
	for _, driver := range []string{"mlx5", "efa"} {
		for _, m := range [][2]string{
			{"post-send", "post one send"},
			{"post-inline", "post one inline send"},
			{"post-send-batch", "post 16 sends, each"},
			{"post-recv", "post one receive"},
			{"post-recv-batch", "post 16 receives, each"},
			{"poll-send", "poll, each send"},
			{"poll-recv", "poll, each receive"},
			{"poll-empty", "poll an empty CQ"},
		} {
			row := measure{name: driver + ": " + m[1] + ", natively", unit: "ns", native: true, ours: named("adapters", m[0])}
			row.peer = row.ours
			row.ours.args, row.peer.args = []string{driver, m[0]}, []string{"-c", driver, m[0]}
			measures = append(measures, row)
		}
	}
}
