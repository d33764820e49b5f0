package main

import (
	"debug/elf"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/goverbs/goverbs/cmd/internal/cmdtest"
	"github.com/goverbs/goverbs/internal/rdmatest"
)

var (
	variableParts = regexp.MustCompile(`0x[0-9a-f]{6}|\d+\.\d\d `)
	addressLine   = regexp.MustCompile(`(local|remote) address: +(.*)[,:] (GID .*)`)
)

// sameStory checks that two ends printed the same lines, but for times and with addresses swapped.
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

// meet runs our command, which is left to find its GID, against a C tool in both roles, checking the data.
func meet(t *testing.T, us, them tool, host, args string) {
	t.Helper()
	them = them.with(map[string]string{here4: "-g 1", here6: "-g 2"}[host])
	t.Run(args+" "+host+" as server", func(t *testing.T) {
		server, client := pair(t, us, them, host, "-c "+args)
		sameStory(t, server, client)
	})
	// A C server listens only on IPv4, so the route cannot lead to an IPv6 GID.
	if host == here6 {
		us = us.with("-g 2")
	}
	t.Run(args+" "+host+" as client", func(t *testing.T) {
		server, client := pair(t, them, us, here4, "-c "+args)
		sameStory(t, server, client)
	})
}

func TestAgainstRCPingpong(t *testing.T) {
	rdmatest.NeedSoftRoCE(t)
	us, them := ours(t), peer(t, "rc")
	// The rings hold at most 128 entries here, so the long runs wrap them. Those use events, because
	// two pollers leave the device's workers no CPU, and each exchange then takes a time slice.
	for _, c := range []struct{ host, args string }{
		{here4, "-s 1 -r 2 -n 20"},
		{here6, "-s 1048576 -r 1 -n 2 -m 4096"},
		{here6, "-e -s 1 -r 3 -n 400"},
		{here4, "-e -s 1048576 -n 2"},
		{here4, "-e -s 513 -r 40 -n 300 -m 256 -l 1 -N"},
		{here6, "-e"},
	} {
		meet(t, us, them, c.host, c.args)
	}
}

func TestAgainstOtherPingpongs(t *testing.T) {
	rdmatest.NeedSoftRoCE(t)
	for _, c := range []struct {
		kind, flags     string
		polling, events string
	}{
		{"uc", "--transport uc", "-s 64 -r 2 -n 20", "-e -n 300"},
		{"ud", "--transport ud", "-s 4096 -r 2 -n 20", "-e -n 300"},
		{"srq", "--srq", "-s 64 -q 3 -r 8 -n 20", "-e -n 300"},
	} {
		t.Run(c.kind, func(t *testing.T) {
			us, them := ours(t).with(c.flags), peer(t, c.kind)
			meet(t, us, them, here6, c.polling)
			meet(t, us, them, here4, c.events)
		})
	}
}

func TestIsStatic(t *testing.T) {
	rdmatest.NeedSoftRoCE(t)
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
	rdmatest.NeedSoftRoCE(t)
	us := ours(t)
	jailed := tool{"chroot", cmdtest.EmptyRoot(t, us.path) + " /ibpingpong " + us.args}
	server, client := pair(t, jailed, jailed, here6, "-ec -n 20")
	sameStory(t, server, client)
	if !strings.Contains(client, "GID "+here6) {
		t.Errorf("want the GID that routes to %s in:\n%s", here6, client)
	}
	jailed.run(t, "-R --loopback -ec -n 20").Succeeds()
}

func TestChoosesDeviceByRoute(t *testing.T) {
	rdmatest.NeedSoftRoCE(t)
	a, b := rdmatest.Wire(t)
	us := ours(t).with("--json")
	// The server's first device is rxe0, so it must move to the one that faces the client.
	server, client := pair(t, us, us, a.Addr.String(), "-ec -n 20")
	for _, r := range []report{decodeReport(t, server), decodeReport(t, client)} {
		if r.Device != a.Device || r.Local[0].GID != a.Addr {
			t.Errorf("the %s used %s and %s", r.Role, r.Device, r.Local[0].GID)
		}
	}
	for _, flags := range []string{"", "-R"} {
		server, client = pair(t, us.with("-d "+a.Device), us.with("-d "+b.Device), a.Addr.String(), flags+" -ec -n 20")
		got := fmt.Sprint(decodeReport(t, server).Remote[0].GID, decodeReport(t, client).Remote[0].GID)
		if want := fmt.Sprint(b.Addr, a.Addr); got != want {
			t.Errorf("across the link with %q, the peers were %s, want %s", flags, got, want)
		}
	}
}

// So it is with a two-port adapter that has two cables and one address.
func TestPassesOverDeviceWithNoAddress(t *testing.T) {
	rdmatest.NeedSoftRoCE(t)
	cmdtest.Activate(t, "idle0", cmdtest.AddDevice(t, "idle0")) // It sorts before rxe0.
	us := ours(t).with("--json -ec -n 2")
	server, client := pair(t, us, us, here4, "")
	for _, out := range []string{server, client, us.run(t, "--loopback").Succeeds()} {
		if r := decodeReport(t, out); r.Device != "rxe0" {
			t.Errorf("the %s used %s", r.Role, r.Device)
		}
	}
	us.run(t, "-d idle0").Fails(1, "routable address", "use -g")
}

func TestLoopback(t *testing.T) {
	rdmatest.NeedSoftRoCE(t)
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
		{"-e -R --srq -q 2", "RC", 2, 4096, 0},
	} {
		r := decodeReport(t, loopback(t, "--json -n 40 "+c.args))
		if r.Transport != c.transport || len(r.Local) != c.qps || len(r.Remote) != c.qps || r.Size != c.size || r.Bytes != int64(80*c.size) ||
			r.MaxInline < c.maxInline || r.Inline != (c.maxInline > 0) || !r.Checked || r.Role != clientRole || r.Device != "rxe0" {
			t.Errorf("%s: %+v", c.args, r)
		}
		l := r.Latency
		if l == nil || l.Samples != 40 || l.Min <= 0 || !slices.IsSorted([]float64{l.Min, l.P50, l.P90, l.P99, l.P999, l.Max, r.Seconds * 1e6}) {
			t.Errorf("%s: latency %+v in %v s", c.args, l, r.Seconds)
		}
	}
}

func TestConnectionManager(t *testing.T) {
	rdmatest.NeedSoftRoCE(t)
	us := ours(t).with("-R")
	for host, args := range map[string]string{here4: "-c -n 20", here6: "-ec --srq -q 3 -n 100"} {
		server, client := pair(t, us, us, host, args)
		if lines := strings.Count(client, host+"\n"); lines < 2 || lines != strings.Count(server, host+"\n") {
			t.Errorf("want the addresses of %s in:\n%s\n%s", host, server, client)
		}
	}
	us.run(t, here4).Fails(1, "start the server first")
	server := us.serve(t, "-e")
	us.run(t, "--srq "+here4).Fails(1, "expected ibpingpong QP 1 of 1")
	server.Wait().Fails(1, "QP 1 of 16", "the same --srq and -q")

	server = us.serve(t, "-ec")
	us.run(t, "-ec -s 8 "+here4).Fails(1, "hung up")
	server.Wait().Fails(1, "has 8 bytes, not 4096", "the same -s")
}
