package timing

import (
	"context"
	"testing"
	"time"
)

func TestSleepLastsItsTimeUnlessCancelled(t *testing.T) {
	const d = 20 * time.Millisecond
	start := time.Now()
	if Sleep(t.Context(), d); time.Since(start) < d {
		t.Errorf("a sleep of %v took %v", d, time.Since(start))
	}
	ctx, cancel := context.WithTimeout(t.Context(), d)
	defer cancel()
	if Sleep(ctx, 24*time.Hour); ctx.Err() == nil {
		t.Error("a sleep ended before its context did")
	}
}
