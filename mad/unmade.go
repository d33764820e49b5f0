package mad

import (
	"fmt"

	"github.com/goverbs/goverbs/uverbs"
)

var (
	errUnmadePort   = fmt.Errorf("%w: the Port is nil, or was not made by Open", uverbs.ErrInvalid)
	errUnmadeClient = fmt.Errorf("%w: the Client is nil, or was not made by NewClient", uverbs.ErrInvalid)
	errNoTransport  = fmt.Errorf("%w: the Transport is nil", uverbs.ErrInvalid)
	errNoMessage    = fmt.Errorf("%w: the Message is nil", uverbs.ErrInvalid)
)

func (p *Port) unmade() bool   { return p == nil || p.file == nil }
func (c *Client) unmade() bool { return c == nil || c.transport == nil }

func (c *Client) checkCall(m *Message) error {
	switch {
	case c.unmade():
		return errUnmadeClient
	case m == nil:
		return errNoMessage
	}
	return nil
}
