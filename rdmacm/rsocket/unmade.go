package rsocket

import (
	"context"
	"net"

	"github.com/goverbs/goverbs/rdmacm"
)

// A nil or zero object is replaced, by its made method, with one that has been closed already.

var (
	unmadeConn     = &Conn{cm: new(rdmacm.Conn), closed: true}
	unmadeListener = &Listener{closed: true}
)

func init() {
	unmadeListener.ctx, unmadeListener.end = context.WithCancelCause(context.Background())
	unmadeListener.end(net.ErrClosed)
}

func (l *Listener) made() *Listener {
	if l == nil || l.cm == nil {
		return unmadeListener
	}
	return l
}

func (c *Conn) made() *Conn {
	if c == nil || c.cm == nil {
		return unmadeConn
	}
	return c
}
