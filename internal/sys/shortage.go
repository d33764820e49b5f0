package sys

import (
	"errors"
	"syscall"
)

// IsShortage reports whether a call failed for want of file descriptors or memory. Such a failure
// says nothing of what was asked about, so it must not be taken for an answer.
func IsShortage(err error) bool {
	return errors.Is(err, syscall.EMFILE) || errors.Is(err, syscall.ENFILE) || errors.Is(err, syscall.ENOMEM) || errors.Is(err, syscall.ENOBUFS)
}
