package main

import (
	"context"
	"fmt"
	"io"
	"sync/atomic"
	"time"
)

// watch reports progress until ctx ends, and returns an error if done stands still for too long.
// It keeps the clock and the printing out of the measuring loops.
func watch(ctx context.Context, o *options, size int, done *atomic.Int64, stderr io.Writer) error {
	start := time.Now()
	seen, moved := int64(0), start
	checks, reports := time.Tick(o.timeout/8), time.Tick(o.progress)
	for {
		select {
		case <-ctx.Done():
			return nil
		case <-reports:
			_, _ = io.WriteString(stderr, progressLine(o, size, done.Load(), time.Since(start))) // The run matters more.
		case <-checks:
			if n := done.Load(); n != seen {
				seen, moved = n, time.Now()
			} else if time.Since(moved) >= o.timeout {
				return fmt.Errorf("no progress for %v after %d messages of %d bytes; check the link, and the GID and MTU at each end, or raise --timeout", o.timeout, n, size)
			}
		}
	}
}

func progressLine(o *options, size int, done int64, elapsed time.Duration) string {
	var part float64
	if o.duration != 0 {
		part = min(elapsed.Seconds()/o.duration.Seconds(), 1)
	} else {
		part = float64(done) / float64(o.iters*int64(o.qps))
	}
	return fmt.Sprintf("%s, %d bytes: %d%% done, %d messages in %.1fs\n", o.name, size, int(100*part), done, elapsed.Seconds())
}
