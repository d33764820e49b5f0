package smp_test

import (
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/goverbs/goverbs/mad"
	"github.com/goverbs/goverbs/mad/internal/wiretest"
	"github.com/goverbs/goverbs/mad/smp"
	"github.com/goverbs/goverbs/uverbs"
)

func FuzzNodeInfo(f *testing.F)        { wiretest.Fuzz[smp.NodeInfo](f, 40) }
func FuzzNodeDescription(f *testing.F) { wiretest.Fuzz[smp.NodeDescription](f, 64) }
func FuzzPortInfo(f *testing.F)        { wiretest.Fuzz[smp.PortInfo](f, 64) }
func FuzzSwitchInfo(f *testing.F)      { wiretest.Fuzz[smp.SwitchInfo](f, 20) }

func TestBadRoutes(t *testing.T) {
	c, _ := wiretest.NewClient(t, nil, func(_ mad.Addr, req *mad.Message) *mad.Message { return req.Reply(nil) })
	for want, r := range map[string]smp.Route{
		"both a LID and ports":     {LID: 1, Ports: []uint8{1}},
		"64 hops: the limit is 63": {Ports: make([]uint8, 64)},
		"not a unicast LID":        {LID: 0xc000},
	} {
		if _, err := smp.NewClient(c, nil).NodeInfo(t.Context(), r); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

func TestSweepDoesNotOverrunASwitch(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var buffered atomic.Int32
		var tr *wiretest.Transport
		c, tr := wiretest.NewClient(t, &mad.ClientConfig{Retries: uverbs.None}, func(_ mad.Addr, req *mad.Message) *mad.Message {
			data, err := smp.PortInfo{PortState: uverbs.PortDown}.MarshalBinary()
			if req.Attr == smp.AttrNodeInfo {
				data, err = smp.NodeInfo{NodeType: uverbs.NodeSwitch, NumPorts: 40, NodeGUID: 1}.MarshalBinary()
			}
			if err != nil {
				t.Error(err)
			}
			if buffered.Add(1) > 4 {
				buffered.Add(-1)
				return nil
			}
			time.AfterFunc(time.Millisecond, func() {
				buffered.Add(-1)
				tr.Deliver(t, req.Reply(append(make([]byte, 40), data...)))
			})
			return nil
		})
		if nodes, err := smp.NewClient(c, nil).Sweep(t.Context()); err != nil || len(nodes) != 1 || len(nodes[0].Ports) != 41 {
			t.Errorf("got %d nodes and %v, want one with 41 ports", len(nodes), err)
		}
	})
}

// FuzzSweep sweeps a subnet whose nodes say anything at all about themselves:
// the input gives the type, port count, GUID and arrival port for each hop.
func FuzzSweep(f *testing.F) {
	f.Add([]byte{1, 1, 1, 1, 2, 4, 2, 1, 1, 1, 3, 1})
	f.Add([]byte{2, 3, 1, 0, 2, 3, 1, 2})
	f.Add([]byte{2, 0, 1, 0})
	f.Add([]byte{1, 1, 1, 1, 2, 2, 2, 7})
	f.Fuzz(func(t *testing.T, in []byte) {
		c, _ := wiretest.NewClient(t, nil, func(_ mad.Addr, req *mad.Message) *mad.Message {
			data, err := smp.PortInfo{PortState: uverbs.PortActive}.MarshalBinary()
			if req.Attr == smp.AttrNodeInfo {
				var n [4]byte
				copy(n[:], in[min(len(in), 4*int(req.ClassSpecific)):])
				data, err = smp.NodeInfo{NodeType: uverbs.NodeType(n[0] % 4), NumPorts: n[1] % 8, NodeGUID: uverbs.GUID(n[2]), LocalPortNum: n[3] % 8}.MarshalBinary()
			}
			if err != nil {
				t.Error(err)
			}
			return req.Reply(append(make([]byte, 40), data...))
		})
		nodes, err := smp.NewClient(c, nil).Sweep(t.Context())
		if len(nodes) == 0 && err == nil {
			t.Error("no nodes and no error")
		}
		for _, n := range nodes {
			for _, p := range n.Ports {
				if p.Node != n || p.Peer != nil && p.Peer.Peer != p {
					t.Errorf("port %d of %v is not linked both ways", p.Number, n.Route)
				}
			}
		}
	})
}
