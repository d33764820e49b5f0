package main

import (
	"context"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"

	"github.com/goverbs/goverbs/cmd/internal/timing"
	. "github.com/goverbs/goverbs/internal/testutil/errtest"
)

var nearly = cmpopts.EquateApprox(1e-9, 0)

func TestRates(t *testing.T) {
	type mark struct {
		ms    int
		count int64
	}
	for _, c := range []struct {
		name  string
		marks []mark
		want  bandwidth
	}{
		{"short run", []mark{{1, 90}, {50, 100}}, bandwidth{Messages: 2000, Average: 2e6, Peak: 2e6}},
		{"fast stretch", []mark{{100, 10}, {300, 810}, {1000, 1000}}, bandwidth{Messages: 1000, Average: 1e6, Peak: 4e6}},
		{"a burst is no peak", []mark{{100, 100}, {101, 199}, {200, 200}}, bandwidth{Messages: 1000, Average: 1e6, Peak: 1e6}},
		{"beyond 32 bits", []mark{{100_000, 1e10}}, bandwidth{Messages: 1e8, Average: 1e11, Peak: 1e11}},
		{"below the clock's step", []mark{{0, 1}}, bandwidth{Messages: 1e9, Average: 1e12, Peak: 1e12}},
	} {
		var m meter
		for _, at := range c.marks {
			m.mark(time.Duration(at.ms)*time.Millisecond, at.count)
		}
		if diff := cmp.Diff(&c.want, m.summary(1000), nearly); diff != "" {
			t.Errorf("%s: %s", c.name, diff)
		}
	}
}

func TestColumns(t *testing.T) {
	rates := &result{Size: 65536, Iterations: 5000, Bandwidth: &bandwidth{Peak: 12.5e9, Average: 1 << 30, Messages: 16384}}
	times := &result{Size: 2, Iterations: 1000, Latency: &latency{Summary: timing.Summary{Min: 1, Max: 9, P50: 2, Mean: 3, Stdev: 0.5, P90: 4, P99: 5, P999: 6, P9999: 7}}}
	for _, c := range []struct {
		args string
		r    *result
		want string
	}{
		{"write-bw", rates, "#bytes #iterations BW peak[MiB/sec] BW average[MiB/sec] MsgRate[Mpps] 65536 5000 11920.93 1024.00 0.016384"},
		{"write-bw --report_gbits", rates, "#bytes #iterations BW peak[Gb/sec] BW average[Gb/sec] MsgRate[Mpps] 65536 5000 100.00 8.59 0.016384"},
		{"send-lat", times, "#bytes #iterations t_min[usec] t_max[usec] t_typical[usec] t_avg[usec] t_stdev[usec] " +
			"99% percentile[usec] 99.9% percentile[usec] 2 1000 1.00 9.00 2.00 3.00 0.50 5.00 6.00"},
	} {
		var out strings.Builder
		p := printer{options: parse(t, c.args), w: &out}
		Check(t, p.header())
		Check(t, p.row(c.r))
		if got := strings.Join(strings.Fields(out.String()), " "); !strings.HasSuffix(got, c.want) {
			t.Errorf("%s: got %q, want it to end in %q", c.args, got, c.want)
		}
	}
}

func TestWatch(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var done atomic.Int64
		var out strings.Builder
		time.AfterFunc(2500*time.Millisecond, func() { done.Store(50) })
		time.AfterFunc(9500*time.Millisecond, func() { done.Store(150) })
		start := time.Now()
		err := watch(context.Background(), parse(t, "write-bw -n 100 -q 2 --timeout 8s --progress 7s"), 64, &done, &out)
		wantError(t, err, "no progress for 8s after 150 messages of 64 bytes")
		if took := time.Since(start); took != 18*time.Second {
			t.Errorf("gave up after %v, want 8s after the last progress was seen", took)
		}
		if want := "write-bw, 64 bytes: 25% done, 50 messages in 7.0s\nwrite-bw, 64 bytes: 75% done, 150 messages in 14.0s\n"; out.String() != want {
			t.Errorf("got %q, want %q", &out, want)
		}
	})
	if got, want := progressLine(parse(t, "read-lat -D 20"), 2, 7, 5*time.Second), "read-lat, 2 bytes: 25% done, 7 messages in 5.0s\n"; got != want {
		t.Errorf("got %q, want %q", got, want)
	}
}
