package rsocket

import (
	"context"
	"errors"
	"fmt"
	"syscall"

	"github.com/goverbs/goverbs/internal/ifaddr"
	"github.com/goverbs/goverbs/internal/linkloss"
	"github.com/goverbs/goverbs/rdmacm"
	"github.com/goverbs/goverbs/uverbs"
)

// blame returns why a connection has failed, given the first sign. A QP that loses its device, its
// link or its address fails just as if the peer had gone, and often before anything else tells.
func (c *stream) blame(sign error) error {
	if errors.Is(sign, uverbs.ErrState) {
		sign = errReset
	}
	errno := syscall.ECONNRESET
	switch told := c.cm.Err(); {
	case linkloss.Is(told) && !errors.Is(told, uverbs.ErrPortDown): // That one gets an errno below.
		return told
	case errors.Is(told, rdmacm.ErrDisconnected):
		return sign
	case errors.Is(sign, syscall.ETIMEDOUT):
		errno = syscall.ETIMEDOUT
	case !errors.Is(sign, errno):
		return sign
	}
	_ = inKernel(context.Background(), func() error { // It fails only if its context ends.
		// Soft-RoCE fails its QPs before it marks the port down. A query waits for such a change to
		// finish, but tells the state from before it, so only a second one is sure.
		_, _ = c.q.dev.Port(c.cm.Port)
		port, err := c.q.dev.Port(c.cm.Port)
		switch local := c.cm.Local.IP; {
		case errors.Is(err, uverbs.ErrRemoved):
			sign = err
		case err == nil && port.State < uverbs.PortActive:
			sign = fmt.Errorf("%w: the link of %s went down (%w)", uverbs.ErrPortDown, c.q.dev, errno)
		case err == nil && port.LinkLayer == uverbs.Ethernet && !local.IsLoopback() && ifaddr.Missing()(local):
			sign = &ifaddr.Error{Addr: local}
		}
		return nil
	})
	return sign
}
