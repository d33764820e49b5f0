package main

import (
	"context"
	"encoding/json"
	"fmt"
	"strings"

	"github.com/goverbs/goverbs/mad/smp"
	"github.com/goverbs/goverbs/uverbs"
)

// topology returns both a report and an error when the sweep was partial.
func (s *session) topology(ctx context.Context) (report, error) {
	nodes, err := s.smp.Sweep(ctx)
	if len(nodes) == 0 || ctx.Err() != nil {
		return nil, err
	}
	if err != nil {
		err = fmt.Errorf("the topology is incomplete: %w", err)
	}
	if s.options.dot {
		return graph(nodes), err
	}
	return topology(nodes), err
}

type topology []*smp.Node

func (t topology) text() string {
	var b strings.Builder
	for i, n := range t {
		if i > 0 {
			b.WriteString("\n")
		}
		fmt.Fprintf(&b, "%v %v %q, %v\n", nodeText(n.Info.NodeType), guidText(n.Info.NodeGUID), n.Description, n.Route)
		for _, p := range n.Ports {
			if peer := p.Peer; peer != nil {
				fmt.Fprintf(&b, "  port %d, LID %d, %v, %s -> %v %q port %d, LID %d\n", p.Number, p.LID, stateText(p.Info.PortState), p.Info.Link(),
					guidText(peer.Node.Info.NodeGUID), peer.Node.Description, peer.Number, peer.LID)
			} else if p.Number != 0 {
				fmt.Fprintf(&b, "  port %d, LID %d, %v\n", p.Number, p.LID, stateText(p.Info.PortState))
			}
		}
	}
	return b.String()
}

type jsonNode struct {
	NodeGUID, NodeType, NodeDescription string
	NumPorts                            uint8
	Route                               string
	Ports                               []jsonPort
}

type jsonPort struct {
	Port      uint8
	PortGUID  string
	LID       uverbs.LID
	LMC       int
	PortState string
	Link      string    `json:",omitempty"`
	Peer      *jsonPeer `json:",omitempty"`
}

type jsonPeer struct {
	NodeGUID string
	Port     uint8
}

func (t topology) MarshalJSON() ([]byte, error) {
	nodes := make([]jsonNode, len(t))
	for i, n := range t {
		nodes[i] = jsonNode{
			NodeGUID: guidText(n.Info.NodeGUID), NodeType: nodeText(n.Info.NodeType), NodeDescription: n.Description,
			NumPorts: n.Info.NumPorts, Route: strings.TrimPrefix(n.Route.String(), "route "),
		}
		for _, p := range n.Ports {
			port := jsonPort{Port: p.Number, PortGUID: guidText(p.GUID), LID: p.LID, LMC: p.LMC, PortState: stateText(p.Info.PortState)}
			if p.Peer != nil {
				port.Link, port.Peer = p.Info.Link(), &jsonPeer{guidText(p.Peer.Node.Info.NodeGUID), p.Peer.Number}
			}
			nodes[i].Ports = append(nodes[i].Ports, port)
		}
	}
	return json.Marshal(nodes)
}

// A graph is a topology in Graphviz's language, with one edge for each cable.
type graph []*smp.Node

var dotEscaper = strings.NewReplacer(`\`, `\\`, `"`, `\"`, "&", "&amp;")

func (g graph) text() string {
	var b strings.Builder
	b.WriteString("graph subnet {\n")
	for _, n := range g {
		shape := "ellipse"
		if n.Info.NodeType == uverbs.NodeSwitch {
			shape = "box"
		}
		fmt.Fprintf(&b, "\t\"%v\" [shape=%s, label=\"%s\\n%[1]v\"];\n", guidText(n.Info.NodeGUID), shape, dotEscaper.Replace(printable(n.Description)))
	}
	drawn := make(map[*smp.Port]bool)
	for _, n := range g {
		for _, p := range n.Ports {
			if p.Peer != nil && !drawn[p.Peer] {
				drawn[p] = true
				fmt.Fprintf(&b, "\t\"%v\" -- \"%v\" [taillabel=%d, headlabel=%d, label=%q];\n",
					guidText(n.Info.NodeGUID), guidText(p.Peer.Node.Info.NodeGUID), p.Number, p.Peer.Number, p.Info.Link())
			}
		}
	}
	b.WriteString("}\n")
	return b.String()
}
