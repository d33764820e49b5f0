package rdmacm

import (
	"errors"
	"sync"
	"time"

	"github.com/goverbs/goverbs/internal/ucma"
	"github.com/goverbs/goverbs/uverbs"
)

// The kernel repeats a disconnection only while its ID exists. So a closed connection keeps its ID,
// and nothing else, until the peer has answered or the kernel has given up.

// lingering holds the *Conn of each such ID that has a port.
var lingering sync.Map

func (c *Conn) linger() {
	if c.port != 0 {
		lingering.Store(c, nil)
	}
	limit := time.After(answerLimit)
	go func() {
		defer lingering.Delete(c)
		defer c.id.Close()
		checks := time.After(firstPortCheck)
		for {
			select {
			case <-c.parted.done:
				return
			case <-limit:
				return
			case <-checks:
				if ucma.IsSoftRoCE(c.device) { // An adapter needs no check, which would take its firmware's time.
					c.giveUpOn(portDown(c.id))
					checks = time.After(portCheckInterval)
				}
			}
		}
	}()
}

// firstPortCheck is long enough for most peers to answer.
const firstPortCheck = 200 * time.Millisecond

// giveUpOn ends the parting if a loss means that the kernel will never repeat the disconnection.
// Soft-RoCE flushes it when the link goes down, while an adapter goes on trying.
func (c *Conn) giveUpOn(loss error) {
	if errors.Is(loss, uverbs.ErrPortDown) && ucma.IsSoftRoCE(c.device) {
		c.parted.end(loss, func() {})
	}
}

// reclaimPort frees the lingering IDs that hold an address's port, and reports whether there were any.
func reclaimPort(local Addr) (found bool) {
	for key := range lingering.Range {
		if c := key.(*Conn); c.port == local.port() {
			_ = c.id.Close() // A failure shows when the port is bound.
			found = true
		}
	}
	return found
}

// port returns the port of an IP address, or the one in a native address's service ID.
func (a Addr) port() uint16 { return a.Port | uint16(a.ServiceID) }
