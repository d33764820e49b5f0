package peer

import (
	"context"
	"errors"
	"fmt"
	"time"
)

// Retries is the highest retry count, which Soft-RoCE takes to mean no limit. The commands can use
// it because they have --timeout.
const Retries = 7

// ErrTimeout is how [WithTimeout] says that its time ran out.
var ErrTimeout = errors.New("the peer did not answer")

// WithTimeout limits the time of a step that waits for the peer. A limit of zero sets none.
func WithTimeout(ctx context.Context, limit time.Duration, step func(context.Context) error) error {
	if limit == 0 {
		return step(ctx)
	}
	ctx, cancel := context.WithTimeoutCause(ctx, limit, ErrTimeout)
	defer cancel()
	err := step(ctx)
	if errors.Is(err, context.DeadlineExceeded) && errors.Is(context.Cause(ctx), ErrTimeout) {
		return fmt.Errorf("%w within %v; check that it is running and that the link is up, or raise --timeout", ErrTimeout, limit)
	}
	return err
}
