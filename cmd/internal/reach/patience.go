package reach

import (
	"context"
	"errors"
	"fmt"
	"time"
)

// Retries is the count for the QPs of a command, which has a time limit of its own. It is the most
// there can be, and Soft-RoCE takes it to mean no limit.
const Retries = 7

// ErrSilent is how [Within] says that its time ran out.
var ErrSilent = errors.New("the peer did not answer")

// Within gives a step that waits for the peer so long to finish. A limit of zero sets none.
func Within(ctx context.Context, limit time.Duration, step func(context.Context) error) error {
	if limit == 0 {
		return step(ctx)
	}
	ctx, cancel := context.WithTimeoutCause(ctx, limit, ErrSilent)
	defer cancel()
	err := step(ctx)
	if errors.Is(err, context.DeadlineExceeded) && errors.Is(context.Cause(ctx), ErrSilent) {
		return fmt.Errorf("%w within %v; check that it is running and that the link is up, or raise --timeout", ErrSilent, limit)
	}
	return err
}
