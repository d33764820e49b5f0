package main

import "regexp"

// A measure is one piece of work, done by a Go program and by its C peer.
type measure struct {
	name, unit string
	// goal bounds the ratio of our figure to the peer's: from above, or from below if moreIsBetter.
	goal         float64
	moreIsBetter bool
	ours, peer   program
}

// A program yields one figure each time that it runs.
type program struct {
	// goPackage is the program's package within the module. Otherwise installed is its name on PATH.
	goPackage, installed string
	args                 []string
	// If tcpPort is set, the program first runs as a server, and once that listens, as its client,
	// with the server's address after args.
	tcpPort uint16
	// figure's first group is the figure in the output, which is the client's if there are two.
	figure *regexp.Regexp
}

var measures = []measure{
	{
		name: "pingpong -e -s 64", unit: "µs/round trip", goal: 1.05,
		ours: pingpong(program{goPackage: "cmd/ibpingpong"}),
		peer: pingpong(program{installed: "ibv_rc_pingpong"}),
	},
}

func pingpong(p program) program {
	p.args = []string{"-d", "rxe0", "-g", "1", "-e", "-s", "64", "-n", "3000"}
	p.tcpPort = 18515
	p.figure = regexp.MustCompile(`([0-9.]+) usec/iter`)
	return p
}
