package rdmatest

import "testing"

// A Gate makes a link lose what it sends.
type Gate struct {
	t    testing.TB
	link string
}

// NewGate gives a link an open gate, and removes it at clean-up. Call it before the link is in use:
// while a qdisc is being added or deleted, the link refuses packets, and Soft-RoCE takes a refusal
// for a fault of its own. Opening and shutting the gate refuses none.
func NewGate(t testing.TB, link string) Gate {
	t.Helper()
	Run(t, "tc", "qdisc", "add", "dev", link, "root", "netem")
	t.Cleanup(func() { Run(t, "tc", "qdisc", "del", "dev", link, "root") })
	return Gate{t, link}
}

// Shut has the link lose every packet, without telling the sender.
func (g Gate) Shut() { g.lose("100%") }

// Open has the link lose none.
func (g Gate) Open() { g.lose("0%") }

func (g Gate) lose(share string) {
	g.t.Helper()
	Run(g.t, "tc", "qdisc", "change", "dev", g.link, "root", "netem", "loss", share)
}
