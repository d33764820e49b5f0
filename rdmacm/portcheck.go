package rdmacm

import (
	"maps"
	"sync"
	"time"
)

// Every wait for a peer looks at its port regularly. A look takes several firmware commands, and its
// turn among the calls that handshakes need. A burst of waiters that each looked for itself would leave
// no time for the handshakes that they wait for, so they share the news that a port is well.

type portKey struct {
	index  uint32
	number int
}

// wellPorts has when each port was last found active.
var wellPorts = struct {
	sync.Mutex
	at map[portKey]time.Time
}{at: map[portKey]time.Time{}}

// latelyWell calls look unless that has lately given nil for the port, and reports whether it has now.
func latelyWell(port portKey, look func() error) bool {
	const lately = portCheckInterval / 3
	wellPorts.Lock()
	defer wellPorts.Unlock()
	maps.DeleteFunc(wellPorts.at, func(_ portKey, at time.Time) bool { return time.Since(at) >= lately })
	if _, well := wellPorts.at[port]; well {
		return true
	}
	if look() != nil {
		return false
	}
	wellPorts.at[port] = time.Now()
	return true
}
