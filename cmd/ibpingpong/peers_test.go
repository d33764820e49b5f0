package main

import (
	"debug/elf"
	"fmt"
	"net/netip"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/goverbs/goverbs/cmd/internal/cmdtest"
	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
)

var (
	variableParts = regexp.MustCompile(`0x[0-9a-f]{4,6}|\d+\.\d\d |GID \S+`)
	addressLine   = regexp.MustCompile(`(local|remote) address: +(.*)[,:] (GID .*)`)
)

// sameStory checks that two ends printed the same lines, but for times and with the addresses swapped.
func sameStory(t *testing.T, a, b string) {
	t.Helper()
	if variableParts.ReplaceAllString(a, "#") != variableParts.ReplaceAllString(b, "#") || !strings.Contains(a, "usec/iter") {
		t.Errorf("the lines differ:\n%s\n%s", a, b)
	}
	addresses := func(out, whose string) (all []string) {
		for _, m := range addressLine.FindAllStringSubmatch(out, -1) {
			if m[1] == whose {
				all = append(all, m[2]+m[3])
			}
		}
		return all
	}
	if local := addresses(a, "local"); len(local) == 0 || !slices.Equal(local, addresses(b, "remote")) ||
		!slices.Equal(addresses(a, "remote"), addresses(b, "local")) {
		t.Errorf("the addresses differ:\n%s\n%s", a, b)
	}
}

// A match is our command against the C tools, each on its own end.
type match struct {
	ours, theirs rdmatest.End
	ipv6         bool
	// wantBlueFlames, if set, checks that our end has sent so many requests by BlueFlame.
	wantBlueFlames func(t testing.TB, least int)
}

func newMatch(t *testing.T) (m match) {
	t.Helper()
	m.ours, m.theirs = cmdtest.RCEnds(t)
	m.wantBlueFlames = cmdtest.BlueFlames(t, m.ours)
	return m
}

// overIPv6 keeps to one device on RoCE, since the kernel routes any local IPv6 address through lo.
// The two ends' requests cannot be counted apart then.
func (m match) overIPv6() match {
	if m.ipv6 = true; rdmatest.On(rdmatest.MLX5RoCE) {
		m.theirs, m.wantBlueFlames = m.ours, nil
	}
	return m
}

// run runs so many exchanges in both roles, checking the data. Our command is left to find its GID.
func (m match) run(t *testing.T, kind string, iters int, args string) {
	t.Helper()
	us, them := ours(t).with("--transport "+kind), cTool(t, kind).with("-d "+m.theirs.Device)
	if kind == "srq" {
		us = ours(t).with("--srq")
	}
	if m.ours != m.theirs {
		us = us.with("-d " + m.ours.Device)
	}
	our, their := m.ours.Addr, m.theirs.Addr
	if m.ipv6 {
		our, their = m.ours.Addr6, m.theirs.Addr6
	}
	roce := !rdmatest.On(rdmatest.MLX5)
	if roce {
		them = them.with(fmt.Sprint("-g ", cmdtest.GID(t, m.theirs.Device, their).Index))
	}
	args = fmt.Sprintf("-c -n %d %s", iters, args)
	finish := func(t *testing.T, us, them *cmdtest.Process) {
		theirs := them.Wait()
		if theirs.Status != 0 || theirs.Stderr != "" {
			us.Signal(os.Interrupt)
			t.Fatalf("%s\n%s", theirs, us.Wait())
		}
		if m.wantBlueFlames != nil {
			m.wantBlueFlames(t, iters)
		}
		t.Parallel() // Ours stays a second longer on RC, and the next run need not wait for that.
		sameStory(t, us.Wait().Succeeds(), theirs.Stdout)
	}
	name := fmt.Sprint(kind, " ", args, " ", our)
	t.Run(name+" as server", func(t *testing.T) {
		server := us.serve(t, args)
		finish(t, server, them.start(t, args+" "+our.String()))
	})
	t.Run(name+" as client", func(t *testing.T) {
		us, server := us, them.serve(t, args)
		if roce && m.ipv6 { // A C server listens only on IPv4, so the route cannot lead to an IPv6 GID.
			us = us.with(fmt.Sprint("-g ", cmdtest.GID(t, m.ours.Device, our).Index))
		}
		finish(t, us.start(t, args+" "+m.theirs.Addr.String()), server)
	})
}

// On mlx5, every message of ours must go by BlueFlame.
func TestAgainstEveryPingpong(t *testing.T) {
	m := newMatch(t)
	for _, kind := range []string{"rc", "srq", "uc", "ud"} {
		m.run(t, kind, 48, "-e -r 20")
	}
}

// The long runs wrap the rings. They use events, because two pollers leave each other or the
// device's workers no CPU, and each exchange then takes a time slice.
func TestAgainstRCPingpong(t *testing.T) {
	rdmatest.SlowOn(t, rdmatest.MLX5)
	rdmatest.NeedRC(t)
	m := newMatch(t)
	m.run(t, "rc", 20, "-s 1 -r 2")
	m.run(t, "rc", 2, "-e -s 1048576")
	m.overIPv6().run(t, "rc", 2, "-s 1048576 -r 1 -m 4096")
	m.overIPv6().run(t, "rc", 300, "-e -s 1 -r 3")
	m.overIPv6().run(t, "rc", 600, "-e")
	// Soft-RoCE cannot send this inline. An mlx5 can, in a request that is too long for BlueFlame.
	m.wantBlueFlames = nil
	m.run(t, "rc", 150, "-e -s 513 -r 40 -m 256 -l 1 -N")
}

func TestAgainstOtherPingpongs(t *testing.T) {
	rdmatest.SlowOn(t, rdmatest.MLX5RoCE)
	rdmatest.NeedRC(t)
	m := newMatch(t)
	for _, kind := range []string{"srq", "uc", "ud"} {
		m.run(t, kind, 150, "-e")
	}
	for _, c := range []struct{ kind, polling string }{{"srq", "-s 64 -q 3 -r 8"}, {"uc", "-s 64 -r 2"}, {"ud", "-s 4096 -r 2"}} {
		m.overIPv6().run(t, c.kind, 20, c.polling)
	}
}

// An EFA numbers its QPs from 0, so on two adapters both ends have that one.
func TestEFAPeersWithQPZero(t *testing.T) {
	a, b := rdmatest.NeedPair(t, rdmatest.EFA)
	us, them := ours(t).with("-d "+a.Device), cTool(t, "ud").with("-g 0 -d "+b.Device)
	ud, srd := us.with("--transport ud"), us.with("--transport srd")
	for name, ends := range map[string][2]tool{
		"UD as server": {ud, them}, "UD as client": {them, ud}, "SRD": {srd, srd.with("-d " + b.Device)},
	} {
		t.Run(name, func(t *testing.T) {
			server, client := pair(t, ends[0], ends[1], "127.0.0.1", "-c -e -n 48 -r 20")
			sameStory(t, server, client)
			if strings.Count(client, "QPN 0x000000") != 2 {
				t.Errorf("want QP 0 at both ends in:\n%s", client)
			}
		})
	}
}

func TestIsStatic(t *testing.T) {
	rdmatest.NeedDevice(t)
	file, err := elf.Open(ours(t).path)
	if err != nil {
		t.Fatal(err)
	}
	defer file.Close()
	if slices.ContainsFunc(file.Progs, func(p *elf.Prog) bool { return p.Type == elf.PT_INTERP || p.Type == elf.PT_DYNAMIC }) {
		t.Error("the command is linked dynamically")
	}
}

func TestEmptyRoot(t *testing.T) {
	rdmatest.Slow(t)
	end := rdmatest.NeedRC(t)
	us := ours(t)
	jailed := tool{"chroot", cmdtest.EmptyRoot(t, us.path) + " /ibpingpong " + us.args}
	server, client := pair(t, jailed, jailed, end.Addr6.String(), "-ec -n 20")
	sameStory(t, server, client)
	want := fmt.Sprint("GID ", end.Addr6)
	if rdmatest.On(rdmatest.MLX5) {
		want = fmt.Sprintf("LID 0x%04x", uint16(cmdtest.LID(t, end.Device)))
	}
	if !strings.Contains(client, want) {
		t.Errorf("want %s, which routes to %s, in:\n%s", want, end.Addr6, client)
	}
	jailed.run(t, "-R --loopback -ec -n 20").Succeeds()
}

func TestLoopback(t *testing.T) {
	end := rdmatest.NeedRC(t)
	for _, c := range []struct {
		args, transport      string
		qps, size, maxInline int
	}{
		{"", "RC", 1, 4096, 0},
		{"-e -s 64", "RC", 1, 64, 64},
		{"-e -s 64 --inline 0 --transport uc", "UC", 1, 64, 0},
		{"-e -s 64 --inline 0 --lockstep", "RC", 1, 64, 0},
		{"-e -s 512 --inline max", "RC", 1, 512, 512},
		{"-e --transport ud", "UD", 1, 1024, 0},
		{"-e --srq -r 16", "RC", 16, 4096, 0},
		{"-e -R", "RC", 1, 4096, 0},
		{"-e -R --srq -q 2", "RC", 2, 4096, 0},
	} {
		r := decodeReport(t, loopback(t, "--json -n 40 "+c.args))
		if r.Transport != c.transport || len(r.Local) != c.qps || len(r.Remote) != c.qps || r.Size != c.size || r.Bytes != int64(80*c.size) ||
			r.MaxInline < c.maxInline || r.Inline != (c.maxInline > 0) || !r.Checked || r.Role != clientRole || r.Device != end.Device {
			t.Errorf("%s: %+v", c.args, r)
		}
		l := r.Latency
		if l == nil || l.Samples != 40 || l.Min <= 0 || !slices.IsSorted([]float64{l.Min, l.P50, l.P90, l.P99, l.P999, l.Max, r.Seconds * 1e6}) {
			t.Errorf("%s: latency %+v in %v s", c.args, l, r.Seconds)
		}
	}
}

func TestConnectionManager(t *testing.T) {
	rdmatest.Slow(t)
	end := rdmatest.NeedRC(t)
	us := ours(t).with("-R")
	for host, args := range map[netip.Addr]string{end.Addr: "-c -n 20", end.Addr6: "-ec --srq -q 3 -n 100"} {
		server, client := pair(t, us, us, host.String(), args)
		want := host.String() + "\n"
		if rdmatest.On(rdmatest.MLX5) {
			want = fmt.Sprintf("LID 0x%04x", uint16(cmdtest.LID(t, end.Device)))
		}
		if lines := strings.Count(client, want); lines < 2 || lines != strings.Count(server, want) {
			t.Errorf("want the addresses of %s in:\n%s\n%s", host, server, client)
		}
	}
	us.run(t, here()).Fails(1, "start the server first")
	for _, loopback := range []string{"127.0.0.1", "::1"} {
		pairHere(t, "-R", "-R "+loopback)
	}
	server := us.serve(t, "-e")
	us.run(t, "--srq "+here()).Fails(1, "expected ibpingpong QP 1 of 1")
	server.Wait().Fails(1, "QP 1 of 16", "the same --srq and -q")

	server = us.serve(t, "-ec")
	us.run(t, "-ec -s 8 "+here()).Fails(1, "hung up")
	server.Wait().Fails(1, "has 8 bytes, not 4096", "the same -s")
}
