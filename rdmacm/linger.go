package rdmacm

import (
	"sync"
	"time"
)

// The kernel repeats a disconnect request only while its ID exists. So a closed connection keeps its ID,
// and nothing else, until the peer has answered or the kernel has given up.

// lingering holds the *Conn of each such ID that has a port, as those on the active side do.
var lingering sync.Map

func (c *Conn) linger() {
	if c.first.Type == EventResponse {
		lingering.Store(c, nil)
	}
	limit := time.After(answerLimit)
	go func() {
		defer lingering.Delete(c)
		defer c.e.id.Close()
		checks := time.After(200 * time.Millisecond) // Most peers answer sooner.
		for {
			select {
			case <-c.disconnected.done():
				return
			case <-limit:
				return
			case <-checks:
				if c.e.onSoftRoCE() { // An adapter needs no check, which would take its firmware's time.
					c.abandonDisconnect(portDown(c.e.id))
					checks = time.After(portCheckInterval)
				}
			}
		}
	}()
}

// reclaimPort frees the lingering IDs that hold an address's port, and reports whether there were any.
func reclaimPort(local Addr) (found bool) {
	for key := range lingering.Range {
		if e := key.(*Conn).e; e.link.Local.port() == local.port() {
			_ = e.id.Close() // A failure shows when the port is bound.
			found = true
		}
	}
	return found
}
