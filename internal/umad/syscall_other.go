//go:build !linux

package umad

import (
	"errors"

	"github.com/goverbs/goverbs/internal/abi"
)

// Supported reports whether this system can have umad devices.
const Supported = false

const nonblock = 0

func register(uintptr, *abi.UserMADRegReq2) error { return errors.ErrUnsupported }
func write(uintptr, []byte) error                 { return errors.ErrUnsupported }
