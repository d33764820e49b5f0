package sa_test

import (
	"errors"
	"fmt"
	"strconv"
	"strings"
	"sync"
	"testing"

	"github.com/goverbs/goverbs/internal/testutil/ibsim"
	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
	"github.com/goverbs/goverbs/mad"
	"github.com/goverbs/goverbs/mad/sa"
	"github.com/goverbs/goverbs/uverbs"
)

func TestRecordsEqualSaquery(t *testing.T) {
	rdmatest.NeedProgram(t, "saquery")
	s := ibsim.Start(t)
	c, ctx := sa.NewClient(s.Client(t, "hca2")), t.Context()
	// expect compares saquery's fields with ours, given as "name=value;...".
	expect := func(args, format string, values ...any) {
		t.Helper()
		theirs := ibsim.Fields(s.Run(t, "hca2", "saquery", strings.Fields(args)...))
		for pair := range strings.SplitSeq(fmt.Sprintf(format, values...), ";") {
			name, got, _ := strings.Cut(pair, "=")
			want := theirs[name]
			if n, err := strconv.ParseUint(want, 0, 64); err == nil {
				want = fmt.Sprint(n)
			}
			if got != want {
				t.Errorf("saquery %s has %s %q, and we have %q", args, name, want, got)
			}
		}
	}

	for _, node := range []string{"hca4", "spine2"} {
		lid := s.Local(t, node).LID
		n, err := c.Node(ctx, sa.NodeRecord{LID: lid}, sa.NodeLID)
		if err != nil {
			t.Fatal(err)
		}
		i := n.NodeInfo
		expect(fmt.Sprint("NR ", lid), "lid=%d;node_type=%v;num_ports=%d;sys_guid=%d;node_guid=%d;port_guid=%d;partition_cap=%d;revision=%d;port_num=%d;NodeDescription=%s",
			n.LID, nodeTypes[i.NodeType], i.NumPorts, i.SystemImageGUID, i.NodeGUID, i.PortGUID, i.PartitionCap, i.Revision, i.LocalPortNum, n.NodeDescription.NodeString)
		table, err := c.Nodes(ctx, n, sa.NodePortGUID|sa.NodeType|sa.NodeDescription)
		if err != nil || len(table) != 1 || table[0] != n {
			t.Errorf("the table for %s is %+v, %v", node, table, err)
		}
	}

	groups, err := c.MCMembers(ctx, sa.MCMemberRecord{}, 0)
	if err != nil || len(groups) != 1 {
		t.Fatalf("got the groups %+v, %v; want IPoIB's", groups, err)
	}
	g := groups[0]
	expect("MCMR", "MGID=%v;qkey=%d;mlid=%d;mtu=%d;pkey=%d;rate=%d;pkt_life=%d;Scope=%d", g.MGID, g.QKey, g.MLID,
		uint8(g.MTUSelector)<<6|uint8(g.MTU), g.PKey, uint8(g.RateSelector)<<6|uint8(g.Rate), uint8(g.PacketLifeTimeSelector)<<6|uint8(g.PacketLifeTime), g.Scope)
	if got, err := c.MCMember(ctx, g, sa.MCMemberMLID|sa.MCMemberQKey|sa.MCMemberMTU); err != nil || got != g {
		t.Errorf("got the group %+v, %v", got, err)
	}

	info, err := c.ClassPortInfo(ctx)
	if err != nil {
		t.Fatal(err)
	}
	expect("-c", "Class version=%d;Capability mask=%d;Capability mask 2=%d;Response time value=%d;Redirect QP=%d;Redirect QKey=%d;Trap QKey=%d",
		info.ClassVersion, info.CapabilityMask, info.CapabilityMask2, info.RespTimeValue, info.RedirectQP, info.RedirectQKey, info.TrapQKey)

	p, err := c.Path(ctx, mad.PathRecord{SLID: 1, DLID: 2, ServiceID: 0x123456789}, sa.PathSLID|sa.PathDLID|sa.PathServiceID)
	if err != nil {
		t.Fatal(err)
	}
	expect("-p --slid 1 --dlid 2 --service_id 0x123456789", "service_id=%d;dgid=%v", p.ServiceID, p.DGID)
}

func TestOpensmAppliesMasks(t *testing.T) {
	s := ibsim.Start(t)
	c, ctx := sa.NewClient(s.Client(t, "hca2")), t.Context()
	from, to := s.Local(t, "hca2"), s.Local(t, "hca5")
	query := mad.PathRecord{SGID: from.GID, DGID: to.GID, Reversible: true, MTUSelector: mad.LessThan, MTU: mad.MTU1024, RateSelector: mad.LessThan, Rate: mad.Rate10Gbps}
	const ends = sa.PathSGID | sa.PathDGID | sa.PathReversible
	var wg sync.WaitGroup
	for range 50 {
		for mask, want := range map[sa.PathMask]string{0: "2048 10 Gb/s", sa.PathMTU: "512 10 Gb/s", sa.PathRate: "2048 5 Gb/s"} {
			wg.Go(func() {
				p, err := c.Path(ctx, query, ends|mask)
				if err != nil || fmt.Sprint(p.MTU, p.Rate) != want || p.DLID != to.LID || p.Reverse().DLID != from.LID || p.Reverse().DGID != from.GID {
					t.Errorf("mask %#x: got %+v, %v; want %s", mask, p, err, want)
				}
			})
		}
	}
	wg.Wait()

	if paths, err := c.Paths(ctx, query, ends); err != nil || len(paths) != 1 || paths[0].DLID != to.LID {
		t.Errorf("got the table %+v, %v", paths, err)
	}
	if nodes, err := c.Nodes(ctx, sa.NodeRecord{LID: 999}, sa.NodeLID); err != nil || len(nodes) != 0 {
		t.Errorf("an empty table: %+v, %v", nodes, err)
	}
	if _, err := c.Node(ctx, sa.NodeRecord{}, 0); !errors.Is(err, sa.StatusTooManyRecords) || !strings.Contains(err.Error(), "more than one") {
		t.Errorf("one of all nodes: %v", err)
	}
	if nodes, err := c.Nodes(ctx, sa.NodeRecord{}, 0); err == nil || !strings.Contains(err.Error(), "cut short") {
		t.Errorf("a table that the simulator cut gave %d nodes, %v", len(nodes), err)
	}
}

// nodeTypes holds saquery's words.
var nodeTypes = map[uverbs.NodeType]string{uverbs.NodeAdapter: "Channel Adapter", uverbs.NodeSwitch: "Switch"}
