// Package ibtime converts between durations and InfiniBand's five-bit timer codes, and has the
// defaults that go with them.
package ibtime

import (
	"math/bits"
	"time"
)

const (
	// MaxRNR is the longest RNR timer. Its code is zero.
	MaxRNR = 655360 * time.Microsecond
	// MaxACK is the longest finite acknowledgement timeout.
	MaxACK = ackUnit << lastCode
	// DefaultRNR is the RNR timer of a connection that sets none.
	DefaultRNR = 640 * time.Microsecond
	// MaxRetries is the largest retry count. As an RNR count, or on Soft-RoCE, it means no limit.
	MaxRetries = 7
	// DefaultRetries is the most after which every device gives up.
	DefaultRetries = 6

	rnrUnit  = 10 * time.Microsecond
	ackUnit  = 4096 * time.Nanosecond
	lastCode = 31
)

// RNR returns the delay that an RNR timer code stands for.
func RNR(code uint8) time.Duration {
	switch code &= lastCode; {
	case code == 0:
		return MaxRNR
	case code == 1:
		return rnrUnit
	case code%2 == 0: // Even codes are powers of two, and odd ones lie halfway between.
		return rnrUnit << (code / 2)
	default:
		return 3 * rnrUnit << (code/2 - 1)
	}
}

// RNRCode returns the code of the shortest RNR timer that is at least d, or else of MaxRNR.
func RNRCode(d time.Duration) uint8 {
	// Code 2n stands for 2^n units, so none below this can be long enough.
	for code := uint8(max(2*bits.Len64(uint64(max(d, 0)/rnrUnit))-2, 1)); code <= lastCode; code++ {
		if RNR(code) >= d {
			return code
		}
	}
	return 0
}

// ACK returns the timeout that a code stands for. Zero means no timeout.
func ACK(code uint8) time.Duration {
	if code &= lastCode; code == 0 {
		return 0
	}
	return ackUnit << code
}

// Span returns the time that a code stands for where zero is the shortest, as in a packet lifetime.
func Span(code uint8) time.Duration { return ackUnit << (code & lastCode) }

// ACKCode returns the code of the shortest timeout that is at least d, or else of MaxACK.
// Zero means no timeout.
func ACKCode(d time.Duration) uint8 {
	if d <= 0 {
		return 0
	}
	return uint8(min(max(bits.Len64(uint64((d-1)/ackUnit)), 1), lastCode))
}
