package rsocket

import (
	"context"
	"net"
)

// A nil or zero object is replaced, by its made method, with one that has been closed already.

var (
	unmadeConn     = &stream{local: new(net.TCPAddr), remote: new(net.TCPAddr), closed: true}
	unmadeListener = &acceptor{addr: new(net.TCPAddr), closed: true}
)

func init() {
	unmadeListener.ctx, unmadeListener.end = context.WithCancelCause(context.Background())
	unmadeListener.end(net.ErrClosed)
}

func (ln *Listener) made() *acceptor {
	if ln == nil || ln.a == nil {
		return unmadeListener
	}
	return ln.a
}

func (conn *Conn) made() *stream {
	if conn == nil || conn.s == nil {
		return unmadeConn
	}
	return conn.s
}
