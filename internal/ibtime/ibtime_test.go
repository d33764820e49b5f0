package ibtime

import (
	"testing"
	"time"
)

func TestRNR(t *testing.T) {
	// The delay of each code, in units of 10 µs.
	delays := []int64{
		65536, 1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192,
		256, 384, 512, 768, 1024, 1536, 2048, 3072, 4096, 6144, 8192, 12288, 16384, 24576, 32768, 49152,
	}
	for i, units := range delays {
		code, delay := uint8(i), time.Duration(units)*10*time.Microsecond
		if RNR(code) != delay || RNRCode(delay) != code || RNRCode(delay-1) != code || code > 0 && RNRCode(delay+1) != (code+1)%32 {
			t.Errorf("code %d is %v, want %v, and the durations around it must round up", code, RNR(code), delay)
		}
	}
}

func TestACK(t *testing.T) {
	for d, want := range map[time.Duration]uint8{0: 0, 1: 1, 8192: 1, 8193: 2, 67108864: 14, time.Second: 18, MaxACK: 31} {
		if got := ACKCode(d); got != want || ACK(got) < d {
			t.Errorf("%v has code %d, which is %v; want code %d", d, got, ACK(got), want)
		}
	}
}
