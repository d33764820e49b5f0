package netlink

import (
	"errors"
	"slices"
)

// The protocols.
const (
	Route = 0  // NETLINK_ROUTE
	RDMA  = 20 // NETLINK_RDMA
)

// maxAnswer is the most bytes that one request may get. It has room for over half a million addresses.
const maxAnswer = 64 << 20

// ErrInterrupted means that a dump may lack entries, and should be repeated on a new Conn.
var ErrInterrupted = errors.New("the list changed while it was being read")

var errTooLong = errors.New("the answer is too long")

// A Conn is a socket to the kernel, for one goroutine at a time.
type Conn struct {
	FD  int
	buf []byte
}

// Request sends a message and returns the replies that have its Seq: all of them with FlagDump, and otherwise
// the first datagram's. It never waits, because the kernel queues each datagram during the call before.
func (c *Conn) Request(m Message) ([]Message, error) {
	if err := c.send(m.Marshal()); err != nil {
		return nil, err
	}
	return collect(c.Receive, m.Seq, m.Flags&FlagDump == FlagDump, maxAnswer)
}

// collect gathers the replies to request seq, from at most limit bytes.
func collect(receive func() ([]byte, error), seq uint32, dump bool, limit int) (replies []Message, err error) {
	for dump || replies == nil {
		datagram, err := receive()
		if err != nil {
			return nil, err
		}
		if limit -= len(datagram); limit < 0 {
			return nil, errTooLong
		}
		messages, err := Parse(slices.Clone(datagram))
		if err != nil {
			return nil, err
		}
		for _, m := range messages {
			switch {
			case m.Seq != seq:
			case m.Flags&FlagInterrupted != 0:
				return nil, ErrInterrupted
			case m.Type != TypeError && m.Type != TypeDone:
				replies = append(replies, m)
			case m.Err() != nil:
				return nil, m.Err()
			default:
				return replies, nil
			}
		}
	}
	return replies, nil
}
