//go:build !amd64 || race

package efa

import (
	"sync/atomic"

	"github.com/goverbs/goverbs/internal/sys"
)

func fromDevice() { sys.FromDevice() }

func (c *counter) publish(value uint64) { atomic.StoreUint64(&c.value, value) }
