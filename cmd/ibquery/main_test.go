package main

import (
	"errors"
	"fmt"
	"io"
	"os/exec"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/goverbs/goverbs/cmd/internal/cli"
	"github.com/goverbs/goverbs/internal/testutil/ibsim"
	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
	"github.com/goverbs/goverbs/mad"
	"github.com/goverbs/goverbs/mad/sa"
	"github.com/goverbs/goverbs/mad/smp"
)

func TestUsageErrors(t *testing.T) {
	for line, want := range map[string]string{
		"":                                  "no query",
		"nodes":                             `unknown query "nodes"`,
		"node 1 2":                          "node takes at most a TARGET",
		"path":                              "path takes a TARGET",
		"topology 1":                        "topology takes no operands",
		"node 0xc000":                       "want a LID from 1 to 49151",
		"node 70000":                        "want a LID from 1 to 49151",
		"node hca1":                         "want a LID from 1 to 49151",
		"node fe80::x":                      "want a GID",
		"node ::":                           "want a GID",
		"node 1,2":                          "want a directed route",
		"node 0,1,":                         `port "": want an integer from 1 to 254`,
		"node 0" + strings.Repeat(",1", 64): "up to 63 ports",
		"port 1 256":                        `bad port "256"`,
		"node --dot":                        "--dot is only for",
		"node --sl 0":                       "only for the path query",
		"topology --dot -j":                 "choose one",
	} {
		err := command{}.run(t.Context(), strings.Fields(line), io.Discard, nil)
		if _, usage := errors.AsType[*cli.UsageError](err); !usage || !strings.Contains(err.Error(), want) {
			t.Errorf("%q: got %v, want a usage error with %q", line, err, want)
		}
	}
}

func TestEveryFormOfTarget(t *testing.T) {
	s := ibsim.Start(t)
	far, near := s.Local(t, "hca5"), s.Local(t, home)
	guid := decode[object](t, mustQuery(t, s, "-j node %d", far.LID))["PortGUID"]
	for _, q := range []string{"node", "port", "path"} {
		want := mustQuery(t, s, "%s %d", q, far.LID)
		for _, target := range []string{far.GID.String(), fmt.Sprint(guid), "0,1,8,2,5,2", fmt.Sprintf("%#x", far.LID)} {
			if diff := cmp.Diff(want, mustQuery(t, s, "%s %s", q, target)); diff != "" {
				t.Errorf("%s %s differs from the same by LID:\n%s", q, target, diff)
			}
		}
	}
	for line, want := range map[string]string{
		"node":                        "NodeDescription: hca2\n",
		"node 0,1":                    "SwitchInfo:\n  LinearFDBCap: ",
		"counters":                    fmt.Sprintf("LID:                          %d\nPort:                         1\n", near.LID),
		"counters 0,1":                "Port:                         8\n",
		"path 1 --pkey 0xffff --sl 0": "PKey:           0xffff\n",
		"topology":                    `, Active, 1x SDR -> 0x0000000000100004 "hca3" port 1, LID `,
	} {
		if got := mustQuery(t, s, "%s", line); !strings.Contains(got, want) {
			t.Errorf("%s: no %q in:\n%s", line, want, got)
		}
	}
}

// tap keeps the last packet sent.
type tap struct {
	mad.Transport
	last []byte
}

func (t *tap) Send(p mad.Packet) error {
	t.last = p.Data
	return t.Transport.Send(p)
}

// opensm does not echo a service ID, so this looks at the query itself.
func TestPathFlagsReachTheQuery(t *testing.T) {
	tr := &tap{Transport: ibsim.Start(t).Transport(t, home)}
	c := command{func(string, int) (mad.Transport, error) { return tr, nil }}
	if err := c.run(t.Context(), strings.Fields("-t 1m path 2 1 --service-id 0x123456789 --pkey 0xffff --sl 0"), io.Discard, nil); err != nil {
		t.Fatal(err)
	}
	var h sa.Header
	var p mad.PathRecord
	if err := errors.Join(h.UnmarshalBinary(tr.last[36:56]), p.UnmarshalBinary(tr.last[56:120])); err != nil {
		t.Fatal(err)
	}
	if h.ComponentMask != 0xa033 || p != (mad.PathRecord{ServiceID: 0x123456789, SLID: 2, DLID: 1, PKey: 0xffff}) {
		t.Errorf("sent the mask %#x and %+v", h.ComponentMask, p)
	}
}

func TestFailedQueries(t *testing.T) {
	s := ibsim.Start(t)
	for line, want := range map[string]error{
		"node 999":                mad.ErrTimeout,
		"node 0,1,5":              mad.ErrTimeout,
		"node 0x0000000000000007": sa.StatusNoRecords,
		"path 999":                sa.StatusNoRecords,
		"path fe80::dead":         sa.StatusNoRecords,
		"path 1 --pkey 0x8123":    sa.StatusNoRecords,
		"counters 1 9":            mad.StatusInvalidValue,
	} {
		if out, err := query(t, s, line); !errors.Is(err, want) || out != "" {
			t.Errorf("%s: got %q and %v, want %v", line, out, err, want)
		}
	}
	if _, err := query(t, s, "port 0,1 9"); err == nil || !strings.Contains(err.Error(), "no port 9: its last is 8") {
		t.Errorf("port 9 of 8: got %v", err)
	}
}

func TestWithoutASubnetManager(t *testing.T) {
	s := ibsim.StartUnmanaged(t)
	for _, line := range []string{"path 1", "path fe80::1 fe80::2", "counters", "node 1", "node fe80::1"} {
		if _, err := query(t, s, line); !errors.Is(err, mad.ErrNoSubnetManager) {
			t.Errorf("%s: got %v, want ErrNoSubnetManager", line, err)
		}
	}
	if got := decode[object](t, mustQuery(t, s, "-j port"))["PortState"]; got != "Initialize" {
		t.Errorf("the local port is %v, want Initialize", got)
	}
}

func TestPartialTopology(t *testing.T) {
	s := ibsim.StartUnmanaged(t)
	s.Console(t, `Error "hca5"[1] 100`)
	out, err := query(t, s, "--json topology")
	if !errors.Is(err, mad.ErrTimeout) || !strings.Contains(err.Error(), "route 0,1,7,2,5,2") {
		t.Errorf("got %v, want a timeout on the route to hca5", err)
	}
	if nodes := decode[[]jsonNode](t, out); len(nodes) != 9 {
		t.Errorf("got %d nodes, want the other 9", len(nodes))
	}
}

func TestDuplicateGUID(t *testing.T) {
	s := ibsim.StartUnmanaged(t)
	s.Console(t, `Guid "hca5" 0x100004`) // hca3's
	if _, err := query(t, s, "topology"); err == nil || !strings.Contains(err.Error(), "route 0,1,3 and route 0,1,7,2,5,2 share the GUID 0x0000000000100004") {
		t.Errorf("got %v", err)
	}
}

func TestGraphHasEachCableOnce(t *testing.T) {
	out := mustQuery(t, ibsim.StartUnmanaged(t), "topology --dot")
	got := [...]int{strings.Count(out, "shape=box"), strings.Count(out, "shape=ellipse"), strings.Count(out, " -- ")}
	if want := [...]int{5, 5, 12}; got != want {
		t.Errorf("got %v switches, adapters and cables, want %v:\n%s", got, want, out)
	}
}

func TestDescriptionsAreEscaped(t *testing.T) {
	const name = "a\"b\\\n\x1b[2J\xff&"
	nodes := []*smp.Node{{Description: name}}
	for _, c := range []struct {
		report report
		want   string
	}{
		{record{{"NodeDescription", name}}, `a"b\\\n\x1b[2J\xff&`},
		{topology(nodes), `"a\"b\\\n\x1b[2J\xff&"`},
		{graph(nodes), `label="a\"b\\\\\\n\\x1b[2J\\xff&amp;\n0x`},
	} {
		if got := c.report.text(); !strings.Contains(got, c.want) {
			t.Errorf("no %s in:\n%s", c.want, got)
		}
	}
}

func TestRoCEHasNoSubnetManager(t *testing.T) {
	rdmatest.Slow(t)
	device, ports := rdmatest.NeedDevice(t, rdmatest.SoftRoCE, rdmatest.MLX5RoCE).Device, "rxe0 port 1"
	if rdmatest.On(rdmatest.MLX5RoCE) {
		ports = "mlx5_0 port 1, mlx5_1 port 1"
	}
	ethernet := "ibquery: " + device + " port 1 is an Ethernet port, and RoCE has no subnet manager: use an InfiniBand port\n"
	for line, want := range map[string]string{
		"topology":                    ethernet,
		"-d " + device + " path 1":    ethernet,
		"-d " + device + " -i 2 node": "ibquery: no management port on " + device + " port 2: this host has " + ports + "\n",
	} {
		cmd := exec.Command(rdmatest.Command(t, "ibquery"), strings.Fields(line)...)
		if out, err := cmd.CombinedOutput(); cmd.ProcessState.ExitCode() != 1 || string(out) != want {
			t.Errorf("%s: got %q and %v, want %q", line, out, err, want)
		}
	}
}

func TestTargetSizeLimit(t *testing.T) {
	if _, err := parseTarget("0" + strings.Repeat(",0xfe", smp.MaxHops)); err != nil {
		t.Errorf("the longest route gave %v", err)
	}
	if _, err := parseTarget("0" + strings.Repeat(",", maxTarget)); err == nil || !strings.Contains(err.Error(), "513 bytes, and the limit is 512") {
		t.Errorf("got %v", err)
	}
}

func FuzzParseTarget(f *testing.F) {
	for _, s := range []string{"7", "0", "0,1,3", "fe80::1", "0x0002c90300001491"} {
		f.Add(s)
	}
	f.Fuzz(func(t *testing.T, s string) {
		got, err := parseTarget(s)
		local := !got.gid.IsValid() && got.guid == 0 && got.route.LID == 0 && len(got.route.Ports) == 0
		if err == nil && local != (s == "0") {
			t.Errorf("%q gave %+v", s, got)
		}
	})
}
