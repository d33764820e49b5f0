package rsocket

import "github.com/goverbs/goverbs/uverbs"

// Confirmed reports whether the peer is known to have received all that was written.
func (conn *Conn) Confirmed() bool {
	c := conn.s
	c.mu.Lock()
	defer c.mu.Unlock()
	c.poll()
	return !c.sends.unconfirmed()
}

// Abandon does to a connection what the end of its process would.
func (conn *Conn) Abandon() { _ = conn.s.reset() }

// QP returns the connection's QP.
func (conn *Conn) QP() *uverbs.QP { return conn.s.q.qp }

// Delivered returns how many sends the peer is known to have received. On an idle connection, they are probes.
func (conn *Conn) Delivered() uint64 {
	c := conn.s
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.sends.delivered
}

// KernelSlotsTaken counts the goroutines that are creating or destroying objects.
func KernelSlotsTaken() int { return len(kernelSlots) }

// Room returns how many bytes the next data message may carry.
func (conn *Conn) Room() int {
	c := conn.s
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.out.room()
}

// Tests replace these.
var (
	LookupHost       = &lookupHost
	AttemptContext   = &attemptContext
	HandshakeContext = &handshakeContext
	AcceptRequest    = &acceptRequest
	DefaultLinger    = &defaultLinger
	LateCloseLimit   = &lateCloseLimit
)
