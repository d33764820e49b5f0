// Package errs holds the errors that several packages give, and builds errors that match them.
// Package uverbs exports and documents the sentinels.
package errs

import (
	"errors"
	"fmt"
)

// The causes that callers test for with errors.Is.
var (
	ErrNoRDMA   = errors.New("no RDMA is available")
	ErrNoDevice = errors.New("no such RDMA device")
	ErrPortDown = errors.New("the port is not active")
	ErrInvalid  = errors.New("invalid argument")
	ErrInUse    = errors.New("still in use")
	ErrClosed   = errors.New("already closed")
	ErrRemoved  = errors.New("the device was removed")
)

// Match returns an error that has the text of err, and matches both err and the causes.
func Match(err error, causes ...error) error { return &matching{err, append(causes, err)} }

type matching struct {
	error
	causes []error
}

func (e *matching) Unwrap() []error { return e.causes }

// Explain is like fmt.Errorf, but the error also matches cause, without repeating the text of cause.
func Explain(cause error, format string, args ...any) error {
	return Match(fmt.Errorf(format, args...), cause)
}

// Invalid formats an error that matches ErrInvalid.
func Invalid(format string, args ...any) error { return Explain(ErrInvalid, format, args...) }

// Unsupported formats an error that matches errors.ErrUnsupported.
func Unsupported(format string, args ...any) error {
	return Explain(errors.ErrUnsupported, format, args...)
}
