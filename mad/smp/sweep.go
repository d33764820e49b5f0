package smp

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/goverbs/goverbs/uverbs"
)

// A Node is a node that a sweep found.
type Node struct {
	Route       Route // a shortest directed route to the node
	Info        NodeInfo
	Description string
	// Ports is in order of number. It holds all of a switch's ports, from 0,
	// and those of any other node that the sweep reached.
	Ports []*Port
}

// A Port is a port that a sweep found.
type Port struct {
	Node   *Node
	Number uint8
	GUID   uverbs.GUID
	LID    uverbs.LID // on a switch, that of port 0
	LMC    int        // likewise
	Info   PortInfo
	Peer   *Port // the other end of the link, or nil
}

// Sweep finds every node and link by directed route, so it needs no subnet
// manager. The local node comes first, and the others by distance.
//
// A port that does not answer does not end the sweep: Sweep returns what it
// found, along with an error that joins all that failed. It does stop once it
// has found more than 524,288 ports, because a broken switch can invent nodes
// without end. The nodes belong to the caller.
func (c *Client) Sweep(ctx context.Context) ([]*Node, error) { return c.sweep(ctx, 1<<19) }

func (c *Client) sweep(ctx context.Context, maxPorts int) ([]*Node, error) {
	s := sweep{client: c, byGUID: make(map[uverbs.GUID]*Node), portsLeft: maxPorts}
	for probes := []probe{{}}; len(probes) > 0; {
		probes = s.advance(ctx, probes)
		if err := ctx.Err(); err != nil {
			return s.nodes, err
		}
		if s.portsLeft < 0 {
			s.errs = append(s.errs, fmt.Errorf("the sweep stopped at its limit of %d ports", maxPorts))
			break
		}
	}
	return s.nodes, errors.Join(s.errs...)
}

type sweep struct {
	client *Client
	nodes  []*Node
	byGUID map[uverbs.GUID]*Node
	errs   []error // errors.Join skips the nil ones

	portsLeft int
}

// A probe looks at what lies beyond a port.
type probe struct {
	from  *Port // nil for the local node
	route Route
}

// A job is a query that may run at the same time as others.
type job func() error

// maxOutstanding is small because these packets have no flow control: a switch
// need buffer only one, and drops what it has no room for.
const maxOutstanding = 4

// run runs jobs, a few at once, and returns each one's error.
func (s *sweep) run(jobs []job) []error {
	errs := make([]error, len(jobs))
	var wg sync.WaitGroup
	slots := make(chan struct{}, maxOutstanding)
	for i, job := range jobs {
		slots <- struct{}{}
		wg.Go(func() {
			errs[i] = job()
			<-slots
		})
	}
	wg.Wait()
	s.errs = append(s.errs, errs...)
	return errs
}

// advance explores one more hop, and returns the probes for the next.
func (s *sweep) advance(ctx context.Context, probes []probe) []probe {
	infos, jobs := make([]NodeInfo, len(probes)), make([]job, len(probes))
	for i, p := range probes {
		jobs[i] = func() (err error) {
			infos[i], err = s.client.NodeInfo(ctx, p.route)
			return err
		}
	}
	known := len(s.nodes)
	var reads []job
	for i, err := range s.run(jobs) {
		if err == nil && s.portsLeft >= 0 {
			reads = append(reads, s.record(ctx, probes[i], infos[i])...)
		}
	}
	s.run(reads)

	var next []probe
	for _, n := range s.nodes[known:] {
		for _, p := range n.Ports {
			if n.Info.NodeType == uverbs.NodeSwitch {
				p.LID, p.LMC = n.Ports[0].LID, n.Ports[0].LMC
			}
			forwards := n.Info.NodeType == uverbs.NodeSwitch || n == s.nodes[0]
			if forwards && p.Number != 0 && p.Peer == nil && p.Info.PortState > uverbs.PortDown {
				next = append(next, probe{p, Route{Ports: slices.Concat(n.Route.Ports, []uint8{p.Number})}})
			}
		}
	}
	return next
}

// record adds what a probe found, and returns the jobs that read what is new.
func (s *sweep) record(ctx context.Context, p probe, info NodeInfo) (reads []job) {
	if info.LocalPortNum > info.NumPorts || info.LocalPortNum == 0 && p.from != nil {
		s.errs = append(s.errs, fmt.Errorf("the node at %v has %d ports, but claims to be reached by port %d", p.route, info.NumPorts, info.LocalPortNum))
		return nil
	}
	n := s.byGUID[info.NodeGUID]
	port := func(number uint8) *Port {
		i, found := slices.BinarySearchFunc(n.Ports, number, func(p *Port, number uint8) int { return int(p.Number) - int(number) })
		if !found {
			s.portsLeft--
			added := &Port{Node: n, Number: number, GUID: info.PortGUID}
			n.Ports = slices.Insert(n.Ports, i, added)
			reads = append(reads, func() (err error) {
				added.Info, err = s.client.PortInfo(ctx, p.route, number)
				added.LID, added.LMC = added.Info.LID, int(added.Info.LMC)
				return err
			})
		}
		return n.Ports[i]
	}
	if n == nil {
		n = &Node{Route: p.route, Info: info}
		s.nodes, s.byGUID[info.NodeGUID] = append(s.nodes, n), n
		reads = append(reads, func() error {
			d, err := s.client.NodeDescription(ctx, p.route)
			n.Description = d.NodeString
			return err
		})
		if info.NodeType == uverbs.NodeSwitch {
			for number := range int(info.NumPorts) + 1 {
				port(uint8(number))
			}
		}
	}
	switch near, far := p.from, port(info.LocalPortNum); {
	case near == nil:
	case near.Peer == nil && far.Peer == nil:
		near.Peer, far.Peer = far, near
	case near.Peer != far:
		s.errs = append(s.errs, fmt.Errorf("the nodes at %v and %v share the GUID 0x%016x, or a cable was moved", n.Route, p.route, uint64(info.NodeGUID)))
	}
	return reads
}
