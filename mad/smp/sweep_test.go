package smp

import (
	"strings"
	"sync/atomic"
	"testing"

	"github.com/goverbs/goverbs/mad"
	"github.com/goverbs/goverbs/mad/internal/wiretest"
	"github.com/goverbs/goverbs/uverbs"
)

func TestSweepOfAnEndlessSubnetStops(t *testing.T) {
	var lastGUID atomic.Uint64
	c, _ := wiretest.NewClient(t, nil, func(_ mad.Addr, req *mad.Message) *mad.Message {
		data, err := PortInfo{PortState: uverbs.PortActive}.MarshalBinary()
		if req.Attr == AttrNodeInfo {
			data, err = NodeInfo{NodeType: uverbs.NodeSwitch, NumPorts: 9, NodeGUID: uverbs.GUID(lastGUID.Add(1)), LocalPortNum: 1}.MarshalBinary()
		}
		if err != nil {
			t.Error(err)
		}
		return req.Reply(append(make([]byte, 40), data...))
	})
	nodes, err := NewClient(c, nil).sweep(t.Context(), 200)
	if len(nodes) != 21 || err == nil || !strings.Contains(err.Error(), "limit of 200 ports") {
		t.Errorf("got %d nodes of 10 ports and %v, want 21 and the limit", len(nodes), err)
	}
}
