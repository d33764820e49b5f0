package mad

import (
	"fmt"
	"math"
	"time"
)

// A LID is a port's address within its subnet.
type LID uint16

// PermissiveLID is accepted by every port. Directed routes use it.
const PermissiveLID LID = 0xffff

// IsUnicast reports whether the LID can name one port.
func (l LID) IsUnicast() bool { return l != 0 && l < 0xc000 }

// A GUID is the permanent identifier of a node or a port.
type GUID uint64

func (g GUID) String() string { return fmt.Sprintf("0x%016x", uint64(g)) }

// An MTU is the wire's code for the largest payload of a packet.
type MTU uint8

// The MTUs.
const (
	MTU256 MTU = iota + 1
	MTU512
	MTU1024
	MTU2048
	MTU4096
)

// Bytes returns the size that the code stands for, or 0 if it is unknown.
func (m MTU) Bytes() int {
	if m < MTU256 || m > MTU4096 {
		return 0
	}
	return 128 << m
}

func (m MTU) String() string {
	if m.Bytes() == 0 {
		return fmt.Sprintf("MTU(%d)", uint8(m))
	}
	return fmt.Sprint(m.Bytes())
}

// A Rate is the wire's code for a signalling rate. The codes are not in order
// of speed: compare [Rate.Mbps].
type Rate uint8

// The rates, in Gb/s.
const (
	Rate2500Mbps Rate = iota + 2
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

// Mbps returns the nominal rate that the code stands for, or 0 if it is unknown.
func (r Rate) Mbps() int {
	if int(r) >= len(gbps) {
		return 0
	}
	return int(gbps[r] * 1000)
}

func (r Rate) String() string {
	if r.Mbps() == 0 {
		return fmt.Sprintf("Rate(%d)", uint8(r))
	}
	return fmt.Sprintf("%g Gb/s", gbps[r])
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
	if s > Best {
		return fmt.Sprintf("Selector(%d)", uint8(s))
	}
	return [...]string{"greater than", "less than", "exactly", "best"}[s]
}
