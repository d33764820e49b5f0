package timing

import (
	"context"
	"time"
)

// Sleep waits for d, which must be positive, or until ctx ends. Where it can, it uses a timer of the
// kernel's. While one of the runtime's is pending, each wait for a completion also sets and cancels
// a kernel timer, which would show in the round trips being measured.
func Sleep(ctx context.Context, d time.Duration) {
	if timer := kernelTimer(d); timer != nil {
		defer timer.Close()
		defer context.AfterFunc(ctx, func() { _ = timer.Close() })()
		_, _ = timer.Read(make([]byte, 8)) // It fails once ctx has ended.
		return
	}
	select {
	case <-ctx.Done():
	case <-time.After(d):
	}
}
