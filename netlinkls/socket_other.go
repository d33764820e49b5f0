//go:build !linux

package netlinkls

import (
	"errors"
	"fmt"
)

func dial() (socket, error) {
	return nil, fmt.Errorf("RDMA netlink needs Linux: %w", errors.ErrUnsupported)
}

func subscribe() (socket, error) { return dial() }
