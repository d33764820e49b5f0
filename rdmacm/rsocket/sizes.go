package rsocket

import (
	"sync/atomic"

	"github.com/goverbs/goverbs/internal/sys"
)

// sizes is a connection's buffers, in bytes, and its depths.
type sizes struct{ sendBuffer, recvBuffer, sendDepth, recvDepth int }

var (
	// With the room for control messages, these depths just fit rings of 128 and 256.
	largeSizes = sizes{sendBuffer: 128 << 10, recvBuffer: 128 << 10, sendDepth: 120, recvDepth: 240}
	// On mlx5, which pins its rings, these just fit a send queue of two pages and a CQ of one.
	smallSizes = sizes{sendBuffer: 16 << 10, recvBuffer: 16 << 10, sendDepth: 20, recvDepth: 30}
)

func (c *Config) sizes() sizes { return sizes{c.SendBuffer, c.RecvBuffer, c.SendDepth, c.RecvDepth} }

const (
	// One connection has the large sizes for each memlockPerLarge bytes of RLIMIT_MEMLOCK. They then
	// take about a sixth of it, in whatever order connections come and go.
	memlockPerLarge = 2 << 20
	// fewestLarge allows for both ends of one connection.
	fewestLarge = 2
)

// largeCount counts the connections that were given the large sizes without asking for them.
var largeCount atomic.Int64

// takeLarge counts one more, if the limit allows.
func takeLarge() bool {
	limit, limited := sys.MemlockLimit()
	if n := uint64(largeCount.Add(1)); limited && n > max(limit/memlockPerLarge, fewestLarge) && sys.MayExceedMemlock(limit, 0) {
		largeCount.Add(-1)
		return false
	}
	return true
}
