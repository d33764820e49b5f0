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
	return get[mad.PathRecord](ctx, c, pathKind, query, uint64(mask))
}

// Paths returns every path that matches.
func (c *Client) Paths(ctx context.Context, query mad.PathRecord, mask PathMask) ([]mad.PathRecord, error) {
	return getTable[mad.PathRecord](ctx, c, pathKind, query, uint64(mask))
}

// Node returns the one node record that matches.
func (c *Client) Node(ctx context.Context, query NodeRecord, mask NodeMask) (NodeRecord, error) {
	return get[NodeRecord](ctx, c, nodeKind, query, uint64(mask))
}

// Nodes returns every node record that matches.
func (c *Client) Nodes(ctx context.Context, query NodeRecord, mask NodeMask) ([]NodeRecord, error) {
	return getTable[NodeRecord](ctx, c, nodeKind, query, uint64(mask))
}

// MCMember returns the one multicast record that matches.
func (c *Client) MCMember(ctx context.Context, query MCMemberRecord, mask MCMemberMask) (MCMemberRecord, error) {
	return get[MCMemberRecord](ctx, c, mcMemberKind, query, uint64(mask))
}

// MCMembers returns every multicast record that matches.
func (c *Client) MCMembers(ctx context.Context, query MCMemberRecord, mask MCMemberMask) ([]MCMemberRecord, error) {
	return getTable[MCMemberRecord](ctx, c, mcMemberKind, query, uint64(mask))
}

// ClassPortInfo returns what the administrator supports.
func (c *Client) ClassPortInfo(ctx context.Context) (mad.ClassPortInfo, error) {
	return get[mad.ClassPortInfo](ctx, c, classPortInfoKind, mad.ClassPortInfo{}, 0)
}

// A kind is a kind of record.
type kind struct {
	name string
	attr mad.AttrID
	size int
}

var (
	pathKind          = kind{"PathRecord", AttrPathRecord, mad.PathRecordSize}
	nodeKind          = kind{"NodeRecord", AttrNodeRecord, nodeRecordSize}
	mcMemberKind      = kind{"MCMemberRecord", AttrMCMemberRecord, mcMemberRecordSize}
	classPortInfoKind = kind{"ClassPortInfo", mad.AttrClassPortInfo, wire.ClassPortInfoSize}
)

type record[T any] interface {
	*T
	encoding.BinaryUnmarshaler
}

func get[T any, P record[T]](ctx context.Context, c *Client, k kind, query encoding.BinaryMarshaler, mask uint64) (T, error) {
	var v T
	resp, err := c.query(ctx, mad.MethodGet, k, query, mask)
	if err == nil {
		// Package mad has checked that the class's header is whole.
		data := resp.Data[HeaderSize:]
		err = P(&v).UnmarshalBinary(data[:min(len(data), k.size)])
	}
	if err != nil {
		return v, fmt.Errorf("query %s: %w", k.name, err)
	}
	return v, nil
}

func getTable[T any, P record[T]](ctx context.Context, c *Client, k kind, query encoding.BinaryMarshaler, mask uint64) ([]T, error) {
	var table []T
	resp, err := c.query(ctx, mad.MethodGetTable, k, query, mask)
	if err == nil {
		table, err = decodeTable[T, P](resp, k.size)
	}
	if err != nil && !errors.Is(err, StatusNoRecords) {
		return nil, fmt.Errorf("query the table of %s: %w", k.name, err)
	}
	return table, nil
}

// decodeTable is limited by the message, which has at most [mad.MaxMessageSize]
// bytes. No count in it is trusted.
func decodeTable[T any, P record[T]](resp *mad.Message, size int) ([]T, error) {
	h, err := headerLayout.Prefix(resp.Data)
	if err != nil {
		return nil, err
	}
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

func (c *Client) query(ctx context.Context, method mad.Method, k kind, query encoding.BinaryMarshaler, mask uint64) (*mad.Message, error) {
	header, err := Header{AttributeOffset: uint16((k.size + 7) / 8), ComponentMask: mask}.MarshalBinary()
	if err != nil {
		return nil, err
	}
	template, err := query.MarshalBinary()
	if err != nil {
		return nil, err
	}
	req := &mad.Message{
		Header: mad.Header{Class: mad.ClassSA, ClassVersion: ClassVersion, Method: method, Attr: k.attr},
		Data:   append(header, template...),
	}

	c = cmp.Or(c, new(Client)) // A nil mad.Client refuses the query.
	to := c.manager.Load()
	if to == nil {
		if to, err = c.findManager(); err != nil {
			return nil, err
		}
	}
	resp, err := c.client.Do(ctx, *to, req)
	// If the manager has moved, its old port does not answer, or the kernel there refuses the method.
	if status, _ := errors.AsType[mad.Status](err); err != nil && status&0xff00 == 0 {
		now, findErr := c.findManager()
		switch {
		case ctx.Err() != nil:
		case findErr != nil:
			return nil, fmt.Errorf("%w: %w", err, findErr)
		case *now != *to:
			resp, err = c.client.Do(ctx, *now, req)
		}
	}
	return resp, explain(err)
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
