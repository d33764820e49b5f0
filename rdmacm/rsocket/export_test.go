package rsocket

// Delivered returns how many sends the peer is known to have received. On an idle connection, they are probes.
func (conn *Conn) Delivered() uint64 {
	c := conn.s
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.sends.delivered
}

// KernelTurnsTaken counts the goroutines that are creating or destroying objects.
func KernelTurnsTaken() int { return len(kernelTurns) }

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
	BackgroundLinger = &backgroundLinger
	LastWordLimit    = &lastWordLimit
)
