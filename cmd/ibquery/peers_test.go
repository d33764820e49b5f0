package main

import (
	"encoding/json"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/goverbs/goverbs/internal/testutil/ibsim"
	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
	"github.com/goverbs/goverbs/mad"
	"github.com/goverbs/goverbs/uverbs"
)

// home is the node on which both ibquery and its peers run.
const home = "hca2"

func query(t *testing.T, s *ibsim.Subnet, line string) (string, error) {
	t.Helper()
	c := command{func(string, int) (mad.Transport, error) { return s.Transport(t, home), nil }}
	var out strings.Builder
	err := c.run(t.Context(), strings.Fields("--timeout 1m "+line), &out, nil)
	return out.String(), err
}

func mustQuery(t *testing.T, s *ibsim.Subnet, format string, args ...any) string {
	t.Helper()
	out, err := query(t, s, fmt.Sprintf(format, args...))
	if err != nil {
		t.Fatalf("ibquery %s: %v", fmt.Sprintf(format, args...), err)
	}
	return out
}

func decode[T any](t *testing.T, text string) (v T) {
	t.Helper()
	d := json.NewDecoder(strings.NewReader(text))
	d.UseNumber()
	if err := d.Decode(&v); err != nil {
		t.Fatalf("%v in:\n%s", err, text)
	}
	return v
}

type object = map[string]any

func peer(t *testing.T, s *ibsim.Subnet, format string, args ...any) map[string]string {
	t.Helper()
	words := strings.Fields(fmt.Sprintf(format, args...))
	return ibsim.Fields(s.Run(t, home, words[0], words[1:]...))
}

// peerNames gives the peers' names for our fields, where more than case differs.
var peerNames = map[string]string{
	"NodeDescription": "Node Description", "BaseVersion": "BaseVers", "ClassVersion": "ClassVers",
	"SystemImageGUID": "SystemGuid", "NodeGUID": "Guid", "PartitionCap": "PartCap", "DeviceID": "DevId",
	"LocalPortNum": "LocalPort",

	"MulticastFDBCap": "McastFdbCap", "DefaultPort": "DefPort", "DefaultMulticastPrimaryPort": "DefMcastPrimPort",
	"DefaultMulticastNotPrimaryPort": "DefMcastNotPrimPort", "LifeTimeValue": "LifeTime", "PortStateChange": "StateChange",
	"OptimizedSLtoVLMappingProgramming": "OptSLtoVLMapping", "PartitionEnforcementCap": "PartEnforceCap",
	"InboundEnforcementCap": "InboundPartEnf", "OutboundEnforcementCap": "OutboundPartEnf",
	"FilterRawInboundCap": "FilterRawInbound", "FilterRawOutboundCap": "FilterRawOutbound",

	"MasterSMLID": "SMLid", "CapabilityMask": "CapMask", "PortState": "LinkState", "PortPhysicalState": "PhysLinkState",
	"LinkDownDefaultState": "LinkDownDefState", "MKeyProtectBits": "ProtectBits", "MasterSMSL": "SMSL",
	"VLArbitrationHighCap": "VLArbHighCap", "VLArbitrationLowCap": "VLArbLowCap", "InitTypeReply": "InitReply",
	"OperationalVLs": "OperVLs", "PartitionEnforcementInbound": "PartEnforceInb", "PartitionEnforcementOutbound": "PartEnforceOutb",
	"FilterRawInbound": "FilterRawInb", "FilterRawOutbound": "FilterRawOutb", "RespTimeValue": "RespTimeVal",
	"MulticastPKeyTrapSuppression": "McastPkeyTrapSuppressionEnabled", "LocalPhyErrors": "LocalPhysErr",
	"OverrunErrors": "OverrunErr", "LinkRoundTripLatency": "RoundTrip",

	"ServiceID": "service_id", "QoSClass": "qos_class",
}

var peerWords = strings.NewReplacer(
	" (IBA extension)", "", " or ", "|", "No Extended Speed", "0", "none", "0", "false", "0", "true", "1", "X", "x",
	"2.5 Gbps", "SDR", "5.0 Gbps", "DDR", "10.0 Gbps", "QDR", "14.0625 Gbps", "FDR", "25.78125 Gbps", "EDR", "53.125 Gbps", "HDR",
)

func normal(s string) string {
	s = peerWords.Replace(s)
	if n, err := strconv.ParseUint(s, 0, 64); err == nil {
		return fmt.Sprint(n)
	}
	return s
}

// compare requires each of our fields to equal the peer's, and the peer to have
// no others but those named.
func compare(t *testing.T, what string, ours object, theirs map[string]string, onlyTheirs ...string) {
	t.Helper()
	got, want := make(map[string]string), make(map[string]string)
	for name, value := range theirs {
		if !slices.Contains(onlyTheirs, name) {
			want[strings.ToLower(name)] = normal(value)
		}
	}
	for name, value := range ours {
		if renamed, ok := peerNames[name]; ok {
			name = renamed
		}
		text := fmt.Sprint(value)
		for code := range mad.TimeCode(32) { // The peers print time codes raw.
			if text == code.String() {
				text = fmt.Sprint(uint8(code))
			}
		}
		got[strings.ToLower(name)] = normal(text)
	}
	if diff := cmp.Diff(want, got); diff != "" || len(got) == 0 {
		t.Errorf("%s (-peer +ours):\n%s", what, diff)
	}
}

// take removes a member from an object and returns it.
func take(o object, name string) any {
	defer delete(o, name)
	return o[name]
}

// lids returns the LID of every port that has one.
func lids(t *testing.T, s *ibsim.Subnet) []uverbs.LID {
	set := make(map[uverbs.LID]bool)
	for _, n := range decode[[]jsonNode](t, mustQuery(t, s, "--json topology")) {
		for _, p := range n.Ports {
			set[p.LID] = true
		}
	}
	if len(set) != 11 {
		t.Fatalf("found the LIDs %v, want those of 5 switches and 6 adapter ports", set)
	}
	return slices.Sorted(maps.Keys(set))
}

// targets returns every LID and a directed route to every node, each with
// smpquery's flag for it.
func targets(t *testing.T, s *ibsim.Subnet) map[string]string {
	all := make(map[string]string)
	for _, lid := range lids(t, s) {
		all[fmt.Sprint(lid)] = "--Lid"
	}
	for _, n := range decode[[]jsonNode](t, mustQuery(t, s, "--json topology")) {
		all[n.Route] = "--Direct"
	}
	return all
}

func TestNodeEqualsSmpquery(t *testing.T) {
	rdmatest.NeedProgram(t, "smpquery")
	s := ibsim.Start(t)
	for target, flag := range targets(t, s) {
		ours := decode[object](t, mustQuery(t, s, "--json node %s", target))
		theirs := peer(t, s, "smpquery %s nodeinfo %s", flag, target)
		maps.Copy(theirs, peer(t, s, "smpquery %s nodedesc %s", flag, target))
		if sw, _ := take(ours, "SwitchInfo").(object); theirs["NodeType"] == "Switch" {
			compare(t, "switch "+target, sw, peer(t, s, "smpquery %s switchinfo %s", flag, target))
		}
		compare(t, "node "+target, ours, theirs)
	}
}

func TestPortEqualsSmpquery(t *testing.T) {
	rdmatest.NeedProgram(t, "smpquery")
	s := ibsim.Start(t)
	var cases []string
	for target, flag := range targets(t, s) {
		cases = append(cases, flag+" "+target)
	}
	for port := 1; port <= 4; port++ {
		cases = append(cases, fmt.Sprintf("--Lid %d %d", s.Local(t, "leaf3").LID, port), fmt.Sprintf("--Direct 0,1,7,2 %d", port))
	}
	for _, c := range cases {
		flag, target, _ := strings.Cut(c, " ")
		ours := decode[object](t, mustQuery(t, s, "--json port %s", target))
		take(ours, "Port")
		compare(t, "port "+target, ours, peer(t, s, "smpquery %s portinfo %s", flag, target), "Mkey")
	}
}

func TestCountersEqualPerfquery(t *testing.T) {
	rdmatest.NeedProgram(t, "perfquery")
	s := ibsim.Start(t)
	// No query passes through these ports, so their counters stand still.
	for node, port := range map[string]int{"leaf3": 2, "leaf2": 1} {
		for i, counter := range strings.Fields(`LocalLinkIntegrityErrors ExcessiveBufferOverrunErrors SymbolErrorCounter
			LinkErrorRecoveryCounter LinkDownedCounter PortRcvErrors PortRcvRemotePhysicalErrors PortRcvSwitchRelayErrors
			PortXmitDiscards PortXmitConstraintErrors PortRcvConstraintErrors VL15Dropped PortXmitWait`) {
			s.Console(t, fmt.Sprintf("PerformanceSet %q[%d] PortCounters.%s=%d", node, port, counter, 3+7*i))
		}
		for i, counter := range strings.Fields("PortXmitData PortRcvData PortXmitPkts PortRcvPkts PortUnicastXmitPkts PortUnicastRcvPkts") {
			s.Console(t, fmt.Sprintf("PerformanceSet %q[%d] PortCountersExtended.%s=%d", node, port, counter, (i+1)<<40+i))
		}
		lid := s.Local(t, node).LID
		ours := decode[[]object](t, mustQuery(t, s, "--json counters %d %d", lid, port))[0]
		extended, _ := take(ours, "Extended").(object)
		if got, want := fmt.Sprint(take(ours, "LID"), " ", take(ours, "Port"), " ", ours["PortXmitWait"], " ", extended["PortRcvPkts"]),
			fmt.Sprint(lid, port, 87, 4<<40+3); got != want {
			t.Errorf("%s: got the LID, port and two counters %s, want %s", node, got, want)
		}
		unshown := []string{"PortSelect", "CounterSelect", "CounterSelect2", "QP1Dropped"}
		compare(t, node, ours, peer(t, s, "perfquery %d %d", lid, port), unshown...)
		compare(t, node+", extended", extended, peer(t, s, "perfquery -x %d %d", lid, port), unshown...)
	}
}

func TestPathEqualsSaquery(t *testing.T) {
	rdmatest.NeedProgram(t, "saquery")
	s := ibsim.Start(t)
	rates := make(map[string]bool)
	for _, from := range []uverbs.LID{s.Local(t, home).LID, s.Local(t, "hca5").LID} {
		for _, to := range lids(t, s) {
			theirs := peer(t, s, "saquery -p --src-to-dst %d:%d", from, to)
			// saquery prints some fields as the words that they are packed in.
			word := func(name string) uint64 {
				n, err := strconv.ParseUint(theirs[name], 0, 64)
				if err != nil {
					t.Fatalf("%s in %v: %v", name, theirs, err)
				}
				return n
			}
			maps.Copy(theirs, map[string]string{
				"RawTraffic":     fmt.Sprint(word("hop_flow_raw") >> 31),
				"FlowLabel":      fmt.Sprint(word("hop_flow_raw") >> 8 & 0xfffff),
				"HopLimit":       fmt.Sprint(word("hop_flow_raw") & 0xff),
				"Reversible":     fmt.Sprint(word("num_path_revers") >> 7),
				"PacketLifeTime": fmt.Sprint(word("pkt_life") & 0x3f),
				"mtu":            fmt.Sprint(128 << (word("mtu") & 0x3f)),
				"rate":           map[uint64]string{2: "2.5", 3: "10", 7: "40"}[word("rate")&0x3f] + " Gb/s",
			})
			rates[theirs["rate"]] = true
			for _, ends := range []string{fmt.Sprint(from, to), theirs["sgid"] + " " + theirs["dgid"]} {
				compare(t, "path "+ends, decode[object](t, mustQuery(t, s, "--json path %s", ends)), theirs,
					"hop_flow_raw", "num_path_revers", "pkt_life", "resv2")
			}
		}
	}
	if len(rates) < 2 {
		t.Errorf("the paths had only the rates %v", rates)
	}
}

// portLines describes each linked port as ibnetdiscover's port report does.
func portLines(nodes []jsonNode) []string {
	ports, names := make(map[jsonPeer]jsonPort), make(map[string]string)
	for _, n := range nodes {
		names[n.NodeGUID] = n.NodeDescription
		for _, p := range n.Ports {
			ports[jsonPeer{n.NodeGUID, p.Port}] = p
		}
	}
	kinds := make(map[string]string)
	for _, n := range nodes {
		kinds[n.NodeGUID] = map[string]string{"Switch": "SW", "Channel Adapter": "CA"}[n.NodeType]
	}
	var lines []string
	for at, p := range ports {
		near := fmt.Sprintf("%s %d %d %s", kinds[at.NodeGUID], p.LID, p.Port, p.PortGUID)
		if p.Peer != nil {
			far := ports[*p.Peer]
			lines = append(lines, fmt.Sprintf("%s %s - %s %d %d %s ( '%s' - '%s' )", near, p.Link,
				kinds[p.Peer.NodeGUID], far.LID, far.Port, far.PortGUID, names[at.NodeGUID], names[p.Peer.NodeGUID]))
		} else if p.Port != 0 {
			lines = append(lines, fmt.Sprintf("%s '%s'", near, names[at.NodeGUID]))
		}
	}
	slices.Sort(lines)
	return lines
}

var idleLink = regexp.MustCompile(` \d+x \w+ '`)

func TestTopologyEqualsIbnetdiscover(t *testing.T) {
	rdmatest.NeedProgram(t, "ibnetdiscover")
	check := func(s *ibsim.Subnet, nodes int) {
		t.Helper()
		var want []string
		for line := range strings.Lines(s.Run(t, home, "ibnetdiscover", "--ports")) {
			want = append(want, idleLink.ReplaceAllString(strings.Join(strings.Fields(line), " "), " '"))
		}
		slices.Sort(want)
		got := decode[[]jsonNode](t, mustQuery(t, s, "--json topology"))
		if diff := cmp.Diff(want, portLines(got)); diff != "" || len(got) != nodes {
			t.Errorf("%d nodes, want %d (-peer +ours):\n%s", len(got), nodes, diff)
		}
	}
	check(ibsim.Start(t), 10)

	s := ibsim.StartUnmanaged(t)
	check(s, 10)
	s.Console(t, `Unlink "leaf2"[5]`) // leaf3 and hca5 now lie beyond an adapter.
	check(s, 8)
}
