// Package sa queries the subnet administrator for paths, nodes and multicast
// groups.
//
// A query is a record and a mask of the fields that must match. The singular
// methods use Get, which fails with [StatusNoRecords] or [StatusTooManyRecords]
// unless exactly one record does. The plural ones use GetTable, whose answer
// may be up to [mad.MaxMessageSize] long.
package sa

import (
	"cmp"
	"context"
	"encoding"
	"errors"
	"fmt"
	"reflect"
	"sync/atomic"

	"github.com/goverbs/goverbs/mad"
	"github.com/goverbs/goverbs/mad/internal/wire"
)

// A Client queries the subnet administrator. It is safe for concurrent use,
// and follows the subnet manager if that moves.
type Client struct {
	client   *mad.Client
	ownsPort bool
	manager  atomic.Pointer[mad.Addr]
}

// Open returns a client on the port that [mad.Open] chooses. On an Ethernet
// port it fails with [mad.ErrNoSubnetManager]. An InfiniBand port need not be
// active yet: its queries fail in that way until it is.
func Open(device string, port int, config *mad.ClientConfig) (*Client, error) {
	p, err := mad.Open(device, port)
	if err != nil {
		return nil, err
	}
	local, err := p.Local()
	if err == nil && local.Ethernet {
		_, err = local.SubnetManager()
	}
	if err != nil {
		return nil, errors.Join(err, p.Close())
	}
	c, err := mad.NewClient(p, config)
	if err != nil {
		return nil, err
	}
	return &Client{client: c, ownsPort: true}, nil
}

// NewClient returns a client that sends through c, which other clients may
// share and the caller closes.
func NewClient(c *mad.Client) *Client { return &Client{client: c} }

// Close closes the port of a client from [Open], and fails its queries. It does
// nothing to one from [NewClient].
func (c *Client) Close() error {
	if c == nil || !c.ownsPort {
		return nil
	}
	return c.client.Close()
}

// Local describes the client's port as it is now.
func (c *Client) Local() (mad.Local, error) { return cmp.Or(c, new(Client)).client.Local() }

// Path returns the best path that matches. The query must name both ends.
func (c *Client) Path(ctx context.Context, query mad.PathRecord, mask PathMask) (mad.PathRecord, error) {
	return get(ctx, c, AttrPathRecord, query, uint64(mask))
}

// Paths returns every path that matches.
func (c *Client) Paths(ctx context.Context, query mad.PathRecord, mask PathMask) ([]mad.PathRecord, error) {
	return getTable(ctx, c, AttrPathRecord, query, uint64(mask))
}

// Node returns the one node record that matches.
func (c *Client) Node(ctx context.Context, query NodeRecord, mask NodeMask) (NodeRecord, error) {
	return get(ctx, c, AttrNodeRecord, query, uint64(mask))
}

// Nodes returns every node record that matches.
func (c *Client) Nodes(ctx context.Context, query NodeRecord, mask NodeMask) ([]NodeRecord, error) {
	return getTable(ctx, c, AttrNodeRecord, query, uint64(mask))
}

// MCMember returns the one multicast record that matches.
func (c *Client) MCMember(ctx context.Context, query MCMemberRecord, mask MCMemberMask) (MCMemberRecord, error) {
	return get(ctx, c, AttrMCMemberRecord, query, uint64(mask))
}

// MCMembers returns every multicast record that matches.
func (c *Client) MCMembers(ctx context.Context, query MCMemberRecord, mask MCMemberMask) ([]MCMemberRecord, error) {
	return getTable(ctx, c, AttrMCMemberRecord, query, uint64(mask))
}

// ClassPortInfo returns what the administrator supports.
func (c *Client) ClassPortInfo(ctx context.Context) (mad.ClassPortInfo, error) {
	return get(ctx, c, mad.AttrClassPortInfo, mad.ClassPortInfo{}, 0)
}

func get[T any, P wire.Attribute[T]](ctx context.Context, c *Client, attr mad.AttrID, query T, mask uint64) (v T, err error) {
	resp, size, err := c.query(ctx, mad.MethodGet, attr, P(&query), mask)
	if err == nil {
		// Package mad has checked that the class's header is whole.
		data := resp.Data[HeaderSize:]
		err = P(&v).UnmarshalBinary(data[:min(len(data), size)])
	}
	if err != nil {
		return v, fmt.Errorf("query %s: %w", reflect.TypeFor[T]().Name(), err)
	}
	return v, nil
}

func getTable[T any, P wire.Attribute[T]](ctx context.Context, c *Client, attr mad.AttrID, query T, mask uint64) (table []T, err error) {
	resp, size, err := c.query(ctx, mad.MethodGetTable, attr, P(&query), mask)
	if err == nil {
		table, err = decodeTable[T, P](resp, size)
	}
	if err != nil && !errors.Is(err, StatusNoRecords) {
		return nil, fmt.Errorf("query the table of %s: %w", reflect.TypeFor[T]().Name(), err)
	}
	return table, nil
}

// decodeTable is limited by the message, which has at most [mad.MaxMessageSize]
// bytes. No count in it is trusted.
func decodeTable[T any, P wire.Attribute[T]](resp *mad.Message, size int) ([]T, error) {
	h, _ := headerLayout.Prefix(resp.Data) // Package mad has checked that it is whole.
	data, stride := resp.Data[HeaderSize:], 8*int(h.AttributeOffset)
	switch {
	case len(data) == 0, stride == 0 && !resp.RMPP.Active:
		return nil, nil
	case !resp.RMPP.Active:
		return nil, errors.New("the table is not an RMPP message, so its length is unknown")
	case stride < size:
		return nil, fmt.Errorf("the table's records have %d bytes, want at least %d", stride, size)
	case len(data)%stride != 0 && len(data)%stride < size:
		return nil, fmt.Errorf("the table is cut short: %d bytes, in records of %d", len(data), stride)
	}
	table := make([]T, (len(data)+stride-1)/stride)
	for i := range table {
		if err := P(&table[i]).UnmarshalBinary(data[i*stride:][:size]); err != nil {
			return nil, err
		}
	}
	return table, nil
}

// query returns the response, and the size of a record of the query's kind.
func (c *Client) query(ctx context.Context, method mad.Method, attr mad.AttrID, query encoding.BinaryMarshaler, mask uint64) (*mad.Message, int, error) {
	template, err := query.MarshalBinary()
	if err != nil {
		return nil, 0, err
	}
	header, _ := Header{AttributeOffset: uint16((len(template) + 7) / 8), ComponentMask: mask}.MarshalBinary() // Any value fits.
	req := &mad.Message{
		Header: mad.Header{Class: mad.ClassSA, ClassVersion: ClassVersion, Method: method, Attr: attr},
		Data:   append(header, template...),
	}

	c = cmp.Or(c, new(Client)) // A nil mad.Client refuses the query.
	to := c.manager.Load()
	if to == nil {
		if to, err = c.findManager(); err != nil {
			return nil, 0, err
		}
	}
	resp, err := c.client.Do(ctx, *to, req)
	// If the manager has moved, its old port does not answer, or the kernel there refuses the method.
	if status, _ := errors.AsType[mad.Status](err); err != nil && status&0xff00 == 0 {
		now, findErr := c.findManager()
		switch {
		case ctx.Err() != nil:
		case findErr != nil:
			return nil, 0, fmt.Errorf("%w: %w", err, findErr)
		case *now != *to:
			resp, err = c.client.Do(ctx, *now, req)
		}
	}
	return resp, len(template), explain(err)
}

// findManager asks the port where the manager is now.
func (c *Client) findManager() (*mad.Addr, error) {
	c.manager.Store(nil)
	local, err := c.client.Local()
	if err != nil {
		return nil, err
	}
	addr, err := local.SubnetManager()
	if err != nil {
		return nil, err
	}
	c.manager.Store(&addr)
	return &addr, nil
}
