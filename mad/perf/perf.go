// Package perf reads a port's counters from its performance management agent.
package perf

import (
	"cmp"
	"context"
	"fmt"

	"github.com/goverbs/goverbs/mad"
	"github.com/goverbs/goverbs/mad/internal/wire"
)

// The capabilities in the class's [mad.ClassPortInfo].
const (
	// In CapabilityMask.
	CapAllPorts       uint16 = 1 << 8  // [AllPorts] may be selected
	CapExtended       uint16 = 1 << 9  // PortCountersExtended is there
	CapExtendedNoIETF uint16 = 1 << 10 // likewise, but without unicast and multicast counters
	CapXmitWait       uint16 = 1 << 12 // PortXmitWait counts
	CapQP1Dropped     uint16 = 1 << 15 // QP1Dropped counts

	// In CapabilityMask2: PortCountersExtended has the error counters too.
	Cap2ExtendedErrors uint32 = 1 << 1
)

// AllPorts selects the sums over a node's ports.
const AllPorts = 0xff

// reserved is the length of the gap between the common header and the attribute.
const reserved = 40

// A Client reads counters. It is safe for concurrent use.
type Client struct{ client *mad.Client }

// NewClient returns a client that sends through c, which other clients may share
// and the caller closes.
func NewClient(c *mad.Client) *Client { return &Client{c} }

// ClassPortInfo returns what a node's agent supports.
func (c *Client) ClassPortInfo(ctx context.Context, to mad.Addr) (mad.ClassPortInfo, error) {
	return get(ctx, c, to, "ClassPortInfo", mad.AttrClassPortInfo, mad.ClassPortInfo{})
}

// PortCounters reads the plain counters of one of a node's ports.
func (c *Client) PortCounters(ctx context.Context, to mad.Addr, port uint8) (PortCounters, error) {
	return get(ctx, c, to, fmt.Sprintf("PortCounters of port %d", port), AttrPortCounters, PortCounters{PortSelect: port})
}

// PortCountersExtended reads the 64-bit counters of one of a node's ports.
func (c *Client) PortCountersExtended(ctx context.Context, to mad.Addr, port uint8) (PortCountersExtended, error) {
	return get(ctx, c, to, fmt.Sprintf("PortCountersExtended of port %d", port), AttrPortCountersExtended, PortCountersExtended{PortSelect: port})
}

// get sends v as the query, and returns the answer.
func get[T any, P wire.Attribute[T]](ctx context.Context, c *Client, to mad.Addr, name string, attr mad.AttrID, v T) (T, error) {
	c = cmp.Or(c, new(Client)) // A nil mad.Client refuses the query.
	query, err := P(&v).MarshalBinary()
	if err != nil {
		return v, err
	}
	resp, err := c.client.Do(ctx, to, &mad.Message{
		Header: mad.Header{Class: mad.ClassPerf, ClassVersion: 1, Method: mad.MethodGet, Attr: attr},
		Data:   append(make([]byte, reserved), query...),
	})
	if err != nil {
		return v, fmt.Errorf("read %s: %w", name, err)
	}
	// The class has no RMPP, so the response is one whole datagram.
	err = P(&v).UnmarshalBinary(resp.Data[reserved:][:len(query)])
	return v, err
}
