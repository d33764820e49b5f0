//go:build !amd64 || race

package mlx5

import (
	"sync/atomic"

	"github.com/goverbs/goverbs/internal/sys"
)

func toDevice()   { sys.ToDevice() }
func fromDevice() { sys.FromDevice() }

func (c *counter) publish(value uint32) { atomic.StoreUint32(&c.value, value) }
