package rdmacm

import (
	"fmt"

	"github.com/goverbs/goverbs/internal/errs"
)

// A nil or zero object is replaced, by its made method, with one that has ended already.

var (
	errUnmadeListener = fmt.Errorf("rdmacm: %w", errs.Invalid("the Listener is nil, or was not made by Listen"))

	unmadeListener   = new(Listener)
	unmadeConn       = &Conn{events: make(chan Event)}
	unmadeMembership = new(Membership)
)

func init() {
	errConn := errs.Invalid("the Conn is nil, or was not made by Connect or Accept")
	close(unmadeConn.events)
	for e, cause := range map[*ending]error{
		&unmadeConn.ending:       fmt.Errorf("rdmacm: %w", errConn),
		&unmadeConn.parted:       errConn,
		&unmadeConn.closed:       errConn,
		&unmadeMembership.ending: fmt.Errorf("rdmacm: %w", errs.Invalid("the Membership is nil, or was not made by Join")),
	} {
		e.done = make(chan struct{})
		e.end(cause, func() {})
	}
}

// A zero route or request is refused when it is used.

func (r *Route) made() *Route {
	if r == nil {
		return new(Route)
	}
	return r
}

func (r *Request) made() *Request {
	if r == nil {
		return new(Request)
	}
	return r
}

func (l *Listener) made() *Listener {
	if l == nil || l.bound.Load() == nil {
		return unmadeListener
	}
	return l
}

func (c *Conn) made() *Conn {
	if c == nil || c.id == nil {
		return unmadeConn
	}
	return c
}

func (m *Membership) made() *Membership {
	if m == nil || m.id == nil {
		return unmadeMembership
	}
	return m
}
