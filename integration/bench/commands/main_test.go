package main

import (
	"fmt"
	"strings"
	"testing"

	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
)

func TestNoMoreCommandsThanLibibverbs(t *testing.T) {
	rdmatest.Slow(t)
	end := rdmatest.NeedDevice(t, rdmatest.MLX5, rdmatest.MLX5RoCE, rdmatest.EFA)
	adapter := rdmatest.Control(t, end)
	peer := rdmatest.Run(t, rdmatest.CProgram(t, "commands"))
	before, all := adapter.Commands(), -commands()
	ours := fewest(steps...)
	if one := adapter.Commands() - before; one == 0 || all+commands() < one {
		t.Fatalf("%s had %d commands, which are not among those counted", end.Device, one)
	}
	lines := strings.Split(strings.TrimSpace(peer), "\n")
	if len(lines) != len(ours) {
		t.Fatalf("we took the steps %v, and libibverbs:\n%s", ours, peer)
	}
	for _, line := range lines {
		var step string
		var theirs int
		if _, err := fmt.Sscan(line, &step, &theirs); err != nil {
			t.Fatalf("%q: %v", line, err)
		}
		n, ok := ours[step]
		if t.Logf("%s: %d commands, and %d by libibverbs", step, n, theirs); !ok || n > theirs {
			t.Errorf("%s takes more commands", step)
		}
	}
}
