//go:build !linux

package timing

import (
	"os"
	"time"
)

func kernelTimer(time.Duration) *os.File { return nil }
