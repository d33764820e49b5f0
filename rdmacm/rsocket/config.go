package rsocket

import (
	"cmp"
	"sync/atomic"
	"time"

	"github.com/goverbs/goverbs/internal/errs"
	"github.com/goverbs/goverbs/internal/ibtime"
	"github.com/goverbs/goverbs/internal/sys"
	"github.com/goverbs/goverbs/uverbs"
)

// Config tunes one end of a connection. The zero value suits most, and the two ends need not agree.
//
// If none of the four sizes is set, they depend on RLIMIT_MEMLOCK. For each 2 MiB of that limit, one open
// connection gets the defaults below. The rest get buffers of 16 KiB, so that 8 MiB holds over 100.
type Config struct {
	// SendBuffer and RecvBuffer are the pinned memory for each direction, in bytes: a multiple of
	// 4 KiB up to 256 MiB, and 128 KiB if zero. The peer's writes block once RecvBuffer is full.
	SendBuffer, RecvBuffer int
	// SendDepth and RecvDepth are how many messages may be on their way in each direction, from 4
	// to 16,000. They are 120 and 240 if zero. A write takes at least one message.
	SendDepth, RecvDepth int

	// HandshakeTimeout bounds the making of a connection. If zero it is about as long as TCP's: 2 minutes
	// for a dial, and 1 minute for a listener.
	HandshakeTimeout time.Duration
	// KeepAlive is how often the connection is checked. If nothing has been heard from the peer
	// since the last check, it is probed. It is 15 s if zero, and uverbs.None means never.
	// On iWARP a C peer cannot be probed, and only TCP's time limit shows that it has gone.
	KeepAlive time.Duration
	// KeepAliveTimeout is how long a probe may go unanswered before the connection ends, 30 s if
	// zero. The device may give up sooner.
	KeepAliveTimeout time.Duration
	// Linger is the longest that Close and CloseWrite wait for the peer to receive what was written,
	// and the end of the stream. If it is zero they wait 10 s, but only 0.7 s if all the data has arrived.
	Linger time.Duration
	// ACKTimeout is how long this side waits before it sends a lost packet again, as in rdmacm.Params.
	// An adapter gives up after eight such waits. If zero it is 537 ms, or 268 ms on a device that
	// never gives up. iWARP leaves this and MinRNRTimer to TCP.
	ACKTimeout time.Duration
	// MinRNRTimer is how long the peer waits before sending again if no receive is posted here, 0.64 ms if zero.
	MinRNRTimer time.Duration
	// Spin is how long a Read or a Write polls before it parks, trading CPU for latency.
	Spin time.Duration
}

const (
	bufferUnit = 4 << 10
	maxBuffer  = 256 << 20
	minDepth   = 4
	maxDepth   = 16000
)

// resolve checks the config, and returns it with its defaults filled in. If no size is set, the sizes
// stay zero, to be chosen for each connection.
func (c Config) resolve() (Config, error) {
	var err error
	if c.sizes() != (sizes{}) {
		err = cmp.Or(
			resolveSize("SendBuffer", &c.SendBuffer, largeSizes.sendBuffer, bufferUnit, maxBuffer),
			resolveSize("RecvBuffer", &c.RecvBuffer, largeSizes.recvBuffer, bufferUnit, maxBuffer),
			resolveSize("SendDepth", &c.SendDepth, largeSizes.sendDepth, 1, maxDepth),
			resolveSize("RecvDepth", &c.RecvDepth, largeSizes.recvDepth, 1, maxDepth),
		)
	}
	if c.KeepAlive != uverbs.None {
		err = cmp.Or(err, resolveTime("KeepAlive", &c.KeepAlive, 15*time.Second))
	}
	err = cmp.Or(err,
		checkTimer("ACKTimeout", c.ACKTimeout, ibtime.MaxACK),
		checkTimer("MinRNRTimer", c.MinRNRTimer, ibtime.MaxRNR),
		resolveTime("HandshakeTimeout", &c.HandshakeTimeout, 2*time.Minute),
		resolveTime("KeepAliveTimeout", &c.KeepAliveTimeout, 30*time.Second),
		resolveTime("Linger", &c.Linger, 0),
		resolveTime("Spin", &c.Spin, 0),
	)
	return c, err
}

func checkTimer(field string, d, longest time.Duration) error {
	if d < 0 || d > longest {
		return errs.Invalid("%s is %v, and must be from 0 to %v", field, d, longest)
	}
	return nil
}

// resolveSize checks a buffer's size, or with a unit of 1 a depth.
func resolveSize(field string, n *int, usual, unit, limit int) error {
	switch *n = cmp.Or(*n, usual); {
	case *n > limit:
		return &uverbs.LimitError{Field: field, Value: *n, Limit: limit}
	case unit > 1 && (*n < 0 || *n%unit != 0):
		return errs.Invalid("%s is %d, and must be a positive multiple of %d", field, *n, unit)
	case *n < minDepth:
		return errs.Invalid("%s is %d, and must be at least %d", field, *n, minDepth)
	}
	return nil
}

func resolveTime(field string, d *time.Duration, usual time.Duration) error {
	if *d = cmp.Or(*d, usual); *d < 0 {
		return errs.Invalid("%s is %v, and must not be negative", field, *d)
	}
	return nil
}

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
