//go:build !linux

package netlinkls

import (
	"errors"
	"fmt"

	"github.com/goverbs/goverbs/internal/sys"
)

func dial() (socket, error) {
	return nil, sys.NoRDMA(fmt.Errorf("RDMA netlink needs Linux: %w", errors.ErrUnsupported))
}

func subscribe() (socket, error) { return dial() }
