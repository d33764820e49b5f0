package guest

import (
	"io"
	"strings"
	"testing"
)

// The test stands in for QEMU, at the cards. Real guests are joined in integration/faults/link.
func TestLinkCarriesFrames(t *testing.T) {
	link := &Link{Carry: func(from int, frame []byte, deliver func()) {
		if from == 1 && string(frame) != "lost" {
			deliver()
			deliver()
		}
	}}
	plugIn := func(node int) *plug {
		p, err := link.plugIn(node)
		if err != nil {
			t.Fatal(err)
		}
		return p
	}
	first := plugIn(1)
	defer first.unplug()
	for range 2 { // A node is free again once its guest has gone.
		second := plugIn(2)
		const lost, kept = "\x00\x00\x00\x04lost", "\x00\x00\x00\x02hi"
		if _, err := first.card.WriteString(lost + kept); err != nil {
			t.Fatal(err)
		}
		got := make([]byte, 2*len(kept))
		if _, err := io.ReadFull(second.card, got); err != nil || string(got) != kept+kept {
			t.Errorf("the second card got %q, %v", got, err)
		}
		second.unplug()
	}
}

func TestBadLinkIsRefused(t *testing.T) {
	taken, free := new(Link), new(Link)
	p, err := taken.plugIn(1)
	if err != nil {
		t.Fatal(err)
	}
	defer p.unplug()
	for want, config := range map[string]Config{
		"Node is 2":                   {Node: 2},
		"Node is 3":                   {Node: 3, Link: free},
		"give one of them Node 2":     {Link: taken},
		"CountInstructions cannot go": {Link: free, CountInstructions: true},
	} {
		if status, err := Run(t.Context(), config, "true"); status != -1 || err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("Run = %d, %v; want an error with %q", status, err, want)
		}
	}
	if !free.arrive(2) {
		t.Error("a guest would wait for one that failed to start")
	}
}
