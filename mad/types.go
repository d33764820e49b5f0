package mad

import (
	"fmt"
	"math"
	"time"

	"github.com/goverbs/goverbs/mad/internal/wire"
	"github.com/goverbs/goverbs/uverbs"
)

// PermissiveLID is accepted by every port. Directed routes use it.
const PermissiveLID uverbs.LID = 0xffff

// IsUnicast reports whether a LID can name one port.
func IsUnicast(lid uverbs.LID) bool { return lid != 0 && lid < 0xc000 }

// An MTUCode is the wire's code for the largest payload of a packet.
type MTUCode uint8

// The MTUs.
const (
	MTU256 MTUCode = iota + 1
	MTU512
	MTU1024
	MTU2048
	MTU4096
)

// Bytes returns the size that the code stands for, or 0 if it is unknown.
func (m MTUCode) Bytes() uverbs.MTU {
	if m < MTU256 || m > MTU4096 {
		return 0
	}
	return 128 << m
}

func (m MTUCode) String() string { return wire.Enum(m, "", "256", "512", "1024", "2048", "4096") }

// A RateCode is the wire's code for a signalling rate. The codes are not in order
// of speed: compare [RateCode.BitsPerSecond].
type RateCode uint8

// The rates, in Gb/s.
const (
	Rate2500Mbps RateCode = iota + 2
	Rate10Gbps
	Rate30Gbps
	Rate5Gbps
	Rate20Gbps
	Rate40Gbps
	Rate60Gbps
	Rate80Gbps
	Rate120Gbps
	Rate14Gbps
	Rate56Gbps
	Rate112Gbps
	Rate168Gbps
	Rate25Gbps
	Rate100Gbps
	Rate200Gbps
	Rate300Gbps
	Rate28Gbps
	Rate50Gbps
	Rate400Gbps
	Rate600Gbps
	Rate800Gbps
	Rate1200Gbps
)

var gbps = [...]float64{Rate2500Mbps: 2.5, 10, 30, 5, 20, 40, 60, 80, 120, 14, 56, 112, 168, 25, 100, 200, 300, 28, 50, 400, 600, 800, 1200}

// BitsPerSecond returns the nominal rate that the code stands for, or 0 if it
// is unknown.
func (r RateCode) BitsPerSecond() uverbs.Rate {
	if int(r) >= len(gbps) {
		return 0
	}
	return uverbs.Rate(gbps[r] * 1e9)
}

func (r RateCode) String() string {
	if r.BitsPerSecond() == 0 {
		return fmt.Sprintf("RateCode(%d)", uint8(r))
	}
	return r.BitsPerSecond().String()
}

// A TimeCode is the wire's code for a lifetime or a timeout: n stands for
// 4.096 µs × 2ⁿ.
type TimeCode uint8

// Duration returns the time that the code stands for, or the longest Duration
// if that is less.
func (t TimeCode) Duration() time.Duration {
	if t > 50 {
		return math.MaxInt64
	}
	return 4096 * time.Nanosecond << t
}

func (t TimeCode) String() string { return t.Duration().String() }

// A Selector says how a query compares an MTU, a rate or a lifetime. In an
// answer it is [Exactly].
type Selector uint8

// The selectors.
const (
	GreaterThan Selector = iota
	LessThan
	Exactly
	Best // the largest MTU or rate, or the shortest lifetime
)

func (s Selector) String() string {
	return wire.Enum(s, "greater than", "less than", "exactly", "best")
}
