// Package perf reads a port's counters from its performance management agent.
package perf

import (
	"cmp"
	"context"
	"encoding"
	"fmt"

	"github.com/goverbs/goverbs/mad"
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
	var v mad.ClassPortInfo
	err := c.get(ctx, to, "ClassPortInfo", mad.AttrClassPortInfo, &v)
	return v, err
}

// PortCounters reads the plain counters of one of a node's ports.
func (c *Client) PortCounters(ctx context.Context, to mad.Addr, port uint8) (PortCounters, error) {
	v := PortCounters{PortSelect: port}
	err := c.get(ctx, to, fmt.Sprintf("PortCounters of port %d", port), AttrPortCounters, &v)
	return v, err
}

// PortCountersExtended reads the 64-bit counters of one of a node's ports.
func (c *Client) PortCountersExtended(ctx context.Context, to mad.Addr, port uint8) (PortCountersExtended, error) {
	v := PortCountersExtended{PortSelect: port}
	err := c.get(ctx, to, fmt.Sprintf("PortCountersExtended of port %d", port), AttrPortCountersExtended, &v)
	return v, err
}

type attribute interface {
	encoding.BinaryMarshaler
	encoding.BinaryUnmarshaler
}

// get sends v as the query, and replaces it with the answer.
func (c *Client) get(ctx context.Context, to mad.Addr, name string, attr mad.AttrID, v attribute) error {
	c = cmp.Or(c, new(Client)) // A nil mad.Client refuses the query.
	query, err := v.MarshalBinary()
	if err != nil {
		return err
	}
	resp, err := c.client.Do(ctx, to, &mad.Message{
		Header: mad.Header{Class: mad.ClassPerf, ClassVersion: 1, Method: mad.MethodGet, Attr: attr},
		Data:   append(make([]byte, reserved), query...),
	})
	if err != nil {
		return fmt.Errorf("read %s: %w", name, err)
	}
	// The class has no RMPP, so the response is one whole datagram.
	return v.UnmarshalBinary(resp.Data[reserved:][:len(query)])
}
