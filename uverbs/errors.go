package uverbs

import (
	"cmp"
	"errors"
	"fmt"
	"syscall"

	"github.com/goverbs/goverbs/internal/errs"
)

// Causes to test for with errors.Is. A missing feature is errors.ErrUnsupported, and an error from
// the kernel also matches its errno.
var (
	ErrNoDevice  = errs.ErrNoDevice
	ErrPortDown  = errs.ErrPortDown
	ErrNoGID     = errors.New("no suitable GID")
	ErrInvalid   = errs.ErrInvalid
	ErrState     = errors.New("the QP is in the wrong state")
	ErrInUse     = errs.ErrInUse
	ErrClosed    = errs.ErrClosed
	ErrRemoved   = errs.ErrRemoved
	ErrQueueFull = errors.New("the queue is full")
	ErrOverrun   = errors.New("the CQ overran and lost completions")
)

// ErrNoRDMA means that this process can use no RDMA here, so that a program may fall back to TCP:
// the system is not Linux, the kernel lacks the modules, there is no device, the device's files are
// missing or forbidden, or no provider drives it. The first call to any of these packages
// then gives an error that matches it.
// The errors for a port that is down, and for a wrong name while other devices are present, do not.
var ErrNoRDMA = errs.ErrNoRDMA

// LimitError reports a value beyond what a device or an object allows. It matches [ErrInvalid].
type LimitError struct {
	// Field names the config field or request field.
	Field        string
	Value, Limit int
}

func (e *LimitError) Error() string {
	return fmt.Sprintf("%s is %d, above the limit of %d", e.Field, e.Value, e.Limit)
}

// Unwrap returns ErrInvalid.
func (*LimitError) Unwrap() error { return ErrInvalid }

// bounded checks that a value lies between zero and a limit.
func bounded(field string, value, limit int) (err error) {
	if value < 0 || value > limit {
		err = rangeError(field, value, limit)
	}
	return
}

// rangeError is separate so that bounded can be inlined.
func rangeError(field string, value, limit int) error {
	if value < 0 {
		return errs.Invalid("%s is %d, and must not be negative", field, value)
	}
	return &LimitError{field, value, limit}
}

// capacity resolves a size from a config.
func capacity(field string, value, usual, limit int) (int, error) {
	switch value {
	case 0:
		return min(usual, limit), nil
	case Max:
		return limit, nil
	}
	return value, bounded(field, value, limit)
}

// fail names the operation and the object in an error, and adds advice for the errnos that any command can give.
func fail(op string, subject any, err error) error {
	if err == nil {
		return nil
	}
	advice := ""
	if errors.Is(err, syscall.EMFILE) {
		advice = "; a device takes up to four file descriptors and each CQ one, so raise ulimit -n"
	}
	return fmt.Errorf("uverbs: %s %s: %w%s", op, subject, err, advice)
}

// enumName returns the name of an open-ended enumeration's value.
func enumName[T ~uint8 | ~uint32](names map[T]string, kind string, v T) string {
	return cmp.Or(names[v], fmt.Sprintf("%s %d", kind, uint32(v)))
}
