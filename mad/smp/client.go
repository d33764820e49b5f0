// Package smp reads nodes and ports with subnet management packets, by LID or
// by directed route, and sweeps a subnet for its topology. It only reads.
package smp

import (
	"cmp"
	"context"
	"fmt"

	"github.com/goverbs/goverbs/mad"
	"github.com/goverbs/goverbs/mad/internal/wire"
	"github.com/goverbs/goverbs/uverbs"
)

// MaxHops is the length of the longest directed route.
const MaxHops = 63

// A Route says which node to ask: set one of its fields. The zero Route is the
// local node.
type Route struct {
	LID uverbs.LID
	// Ports is a directed route: the port by which to leave each node, starting
	// with the local one. It works without a subnet manager.
	Ports []uint8
}

// String writes a directed route as other tools do, with a leading 0.
func (r Route) String() string {
	if r.LID != 0 {
		return fmt.Sprintf("LID %d", r.LID)
	}
	text := []byte("route 0")
	for _, port := range r.Ports {
		text = fmt.Appendf(text, ",%d", port)
	}
	return string(text)
}

// body is what follows the common header. Routing by LID leaves all but MKey
// and Data zero.
type body struct {
	MKey        uint64     `wire:"0,64"`
	DrSLID      uverbs.LID `wire:"64,16"`
	DrDLID      uverbs.LID `wire:"80,16"`
	Data        [64]byte   `wire:"320,512"`
	InitialPath [64]byte   `wire:"832,512"`
}

var bodyLayout = wire.New[body](232)

// A Client asks the subnet management agents of nodes. It is safe for
// concurrent use.
type Client struct {
	client *mad.Client
	mkey   uint64
}

// ClientConfig tunes a [Client]. Nil and zero mean the defaults.
type ClientConfig struct {
	// MKey is the management key that the subnet's ports expect.
	MKey uint64
}

// NewClient returns a client that sends through c, which other clients may
// share and the caller closes.
func NewClient(c *mad.Client, config *ClientConfig) *Client {
	return &Client{c, cmp.Or(config, &ClientConfig{}).MKey}
}

// NodeInfo reads a node's NodeInfo.
func (c *Client) NodeInfo(ctx context.Context, r Route) (NodeInfo, error) {
	return get(ctx, c, r, "NodeInfo", AttrNodeInfo, 0, nodeInfoLayout)
}

// NodeDescription reads a node's NodeDescription.
func (c *Client) NodeDescription(ctx context.Context, r Route) (NodeDescription, error) {
	return get(ctx, c, r, "NodeDescription", AttrNodeDescription, 0, nodeDescriptionLayout)
}

// SwitchInfo reads a switch's SwitchInfo.
func (c *Client) SwitchInfo(ctx context.Context, r Route) (SwitchInfo, error) {
	return get(ctx, c, r, "SwitchInfo", AttrSwitchInfo, 0, switchInfoLayout)
}

// PortInfo reads one port of a node. Port 0 is a switch's own port, and on any
// other node the port by which the query arrives.
func (c *Client) PortInfo(ctx context.Context, r Route, port uint8) (PortInfo, error) {
	return get(ctx, c, r, fmt.Sprintf("PortInfo of port %d", port), AttrPortInfo, port, portInfoLayout)
}

func get[T any](ctx context.Context, c *Client, r Route, name string, attr mad.AttrID, modifier uint8, layout wire.Layout[T]) (none T, err error) {
	data, err := cmp.Or(c, new(Client)).get(ctx, r, attr, modifier) // A nil mad.Client refuses the query.
	if err != nil {
		return none, fmt.Errorf("read %s at %v: %w", name, r, err)
	}
	return layout.Prefix(data)
}

func (c *Client) get(ctx context.Context, r Route, attr mad.AttrID, modifier uint8) ([]byte, error) {
	req := mad.Message{Header: mad.Header{
		Class: mad.ClassSubnet, ClassVersion: 1, Method: mad.MethodGet, Attr: attr, Modifier: uint32(modifier),
	}}
	b, to := body{MKey: c.mkey}, mad.Addr{LID: r.LID}
	switch {
	case r.LID != 0 && len(r.Ports) > 0:
		return nil, fmt.Errorf("%w: the route has both a LID and ports: set one", uverbs.ErrInvalid)
	case len(r.Ports) > MaxHops:
		return nil, fmt.Errorf("%w: the route has %d hops: the limit is %d", uverbs.ErrInvalid, len(r.Ports), MaxHops)
	case r.LID == 0:
		// The class's field is the hop pointer, which starts at 0, and the hop count.
		req.Class, req.ClassSpecific = mad.ClassSubnetDirected, uint16(len(r.Ports))
		to.LID, b.DrSLID, b.DrDLID = mad.PermissiveLID, mad.PermissiveLID, mad.PermissiveLID
		copy(b.InitialPath[1:], r.Ports)
	case !mad.IsUnicast(r.LID):
		return nil, fmt.Errorf("%w: that is not a unicast LID", uverbs.ErrInvalid)
	}
	req.Data, _ = bodyLayout.Marshal(&b) // Any value fits each of its fields.
	resp, err := c.client.Do(ctx, to, &req)
	if err != nil {
		return nil, err
	}
	err = bodyLayout.Unmarshal(resp.Data, &b)
	return b.Data[:], err
}
