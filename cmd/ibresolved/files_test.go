package main

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"os"
	"path/filepath"
	"regexp"
	"runtime"
	"strings"
	"testing"
	"testing/fstest"

	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
	"github.com/goverbs/goverbs/mad"
	"github.com/goverbs/goverbs/uverbs"
)

const sampleTables = `path 0x0000000000000001 LID 2 to 0x0000000000000001 LID 2: SL 0, MTU 2048, 10 Gb/s
path 0x0000000000000001 LID 2 to 0x0002c90200400000 LID 1: SL 0, MTU 2048, 10 Gb/s
path 0x0000000000000001 LID 2 to 0x0002c90300000003 LID 3: SL 1, MTU 2048, 10 Gb/s
address 203.0.113.3: GID fe80::2:c903:0:3
address 2001:db8:1::3: GID fe80::2:c903:0:3
paths: 3, addresses: 2
`

func sample(t testing.TB, name string) string {
	t.Helper()
	b, err := os.ReadFile(filepath.Join("testdata", name))
	if err != nil {
		t.Fatal(err)
	}
	return string(b)
}

func write(t testing.TB, name, text string) string {
	t.Helper()
	if err := os.WriteFile(name, []byte(text), 0o644); err != nil {
		t.Fatal(err)
	}
	return name
}

func writeFiles(t testing.TB, routes, hosts string) files {
	dir := t.TempDir()
	return files{write(t, filepath.Join(dir, "routes"), routes), write(t, filepath.Join(dir, "hosts"), hosts)}
}

func runCheck(t *testing.T, f files) (string, error) {
	var out strings.Builder
	err := run(t.Context(), []string{"--check", "--guid=1", "--routes", f.routes, "--hosts", f.hosts}, &out, io.Discard)
	return out.String(), err
}

func textSource(text string) source { return source{"file", strings.NewReader(text), 1 << 20} }

func TestSpellingsOfTheSamples(t *testing.T) {
	replace := func(pairs ...string) func(string) string { return strings.NewReplacer(pairs...).Replace }
	for name, change := range map[string]func(string) string{
		"as they are":       strings.Clone,
		"CRLF":              replace("\n", "\r\n"),
		"byte-order mark":   func(s string) string { return "\ufeff" + s },
		"joined, with mark": replace("\nSwitch", "\n\ufeffSwitch", "\n203", "\n\ufeff203"),
		"tabs":              replace(" ", "\t"),
		"no-break spaces":   replace(" ", "\u00a0"),
		"wide and indented": replace(" ", "   ", "\n", " \n\t"),
		"tight":             replace("  : ", ":", " : ", ":", ", ", ","),
		"blank lines":       replace("\n", "\n\n \t\n"),
		"upper case":        strings.ToUpper,
		"lower case":        strings.ToLower,
		"no final newline":  strings.TrimSpace,
		"trailing comments": replace("\n", " # note: 1\n"),
		"decimal LIDs":      replace("\n0x000", "\n"),
		"hexadecimal LIDs":  replace("base LID ", "base LID 0x"),
		"long GIDs":         replace("fe80::2:c903:0:3", "fe80:0000:0000:0000:0002:c903:0000:0003"),
		"mapped IPv4":       replace("203.0", "::ffff:203.0"),
		"a repeated host":   replace("node3 fe80", "203.0.113.3 fe80"),
		"no descriptions":   func(s string) string { return regexp.MustCompile(`, ".*"`).ReplaceAllString(s, "") },
		"odd description":   replace("leaf 1", "#1, base LID 9: caf\xe9"),
		"an LMC's extra":    replace("0x0004 : UNR", "0x0005 : 2 : 4 : 3\n0x0004 : UNR"),
	} {
		got, err := runCheck(t, writeFiles(t, change(sample(t, "routes.data")), change(sample(t, "hosts.data"))))
		if err != nil || got != sampleTables {
			t.Errorf("%s: got %v and\n%s", name, err, got)
		}
	}
}

func TestBadRoutes(t *testing.T) {
	// The faults are in another port's section, which is not kept.
	const start = "# paths\n\nSwitch 0x9, base LID 9\n0x0002 : 0 : 4 : 3\n"
	for line, want := range map[string]string{
		"0x0003 : 0 : 4":                         `want "LID : SL : MTU : RATE" or`,
		"0x0003 : 0 : 4 : 3 : 1":                 `want "LID : SL : MTU : RATE" or`,
		"0x0003 : 16 : 4 : 3":                    `the SL is "16"`,
		"0x0003 :  : 4 : 3":                      `the SL is ""`,
		"0x0003 : 0 : 2048 : 3":                  `the MTU is "2048": want a code`,
		"0x0003 : 0 : 0 : 3":                     `the MTU is "0"`,
		"0x0003 : 0 : 4 : 100":                   `the rate is "100": want a code from 2 (2.5 Gb/s) to 24 (1200 Gb/s)`,
		"0xc000 : 0 : 4 : 3":                     `the LID is "0xc000": want 0x1 to 0xbfff`,
		"0x10003 : UNREACHABLE":                  `the LID is "0x10003"`,
		"0 : 0 : 4 : 3":                          `the LID is "0"`,
		"0010 : 0 : 4 : 3":                       `the LID "0010" is ambiguous`,
		"2 : 1 : 4 : 3":                          "this port already has a path to LID 2, on line 4",
		"Router 0x9, base LID 8":                 "port 0x0000000000000009 is already described on line 3",
		"Router 0x8, base LID 9":                 "LID 9 already belongs to port 0x0000000000000009, on line 3",
		"Router 0x12345678123456789, base LID 8": `"12345678123456789" is not a GUID`,
		"Router 0x8":                             `want "Channel Adapter GUID, base LID N"`,
		"node3 fe80::3":                          `want "Channel Adapter GUID, base LID N"`,
		"# a comment\r0x0003 : 0 : 4 : 3":        "the line has a carriage return",
		"0\x00x\x00":                             "the line has a NUL byte",
		strings.Repeat("1", maxLineSize+1):       "the line is longer than 4096 bytes",
		strings.Repeat("1", 100_000):             "the line is longer than 4096 bytes",
	} {
		f := writeFiles(t, start+line+"\n", "")
		if out, err := runCheck(t, f); err == nil || out != "" || !strings.HasPrefix(err.Error(), f.routes+":5: "+want) {
			t.Errorf("%.40q: got %v, want line 5 and %q", line, err, want)
		}
	}
	for text, want := range map[string]string{
		"":                   ": the file describes no port",
		"0x0003 : 0 : 4 : 3": ":1: the path comes before any port's header",
		start:                ": the file describes none of the ports [0x0000000000000001]",
	} {
		f := writeFiles(t, text, "")
		if _, err := runCheck(t, f); err == nil || err.Error() != f.routes+want {
			t.Errorf("%q: got %v, want %q", text, err, want)
		}
	}
}

func TestBadHosts(t *testing.T) {
	for line, want := range map[string]string{
		"203.0.113.4":               "want an address or a name, a space and a GID",
		"203.0.113.4,fe80::4":       "want an address or a name, a space and a GID",
		"203.0.113.4 node4 fe80::4": "want an address or a name, a space and a GID",
		"fe80::4 203.0.113.4":       `"203.0.113.4" is not a port's GID`,
		"node4 fe80::":              `"fe80::" is not a port's GID`,
		"node4 ff12::1":             `"ff12::1" is not a port's GID`,
		"203.0.113.400 fe80::4":     `"203.0.113.400" is neither`,
		"203.0.113.04 fe80::4":      `"203.0.113.04" is neither`,
		"203.0.113.4/24 fe80::4":    `"203.0.113.4/24" is neither`,
		"2001:db8:::4 fe80::4":      `"2001:db8:::4" is neither`,
		"fe80::4%ib0 fe80::4":       `"fe80::4%ib0" has a zone`,
		"203.0.113.3 fe80::4":       "203.0.113.3 already has the GID fe80::2:c903:0:3, from line 3",
	} {
		f := writeFiles(t, sample(t, "routes.data"), sample(t, "hosts.data")+line)
		if _, err := runCheck(t, f); err == nil || !strings.HasPrefix(err.Error(), f.hosts+":5: "+want) {
			t.Errorf("%q: got %v, want line 5 and %q", line, err, want)
		}
	}
}

func TestFileSizeLimitAndCancellation(t *testing.T) {
	text := sample(t, "hosts.data")
	for size := range len(text) + 1 {
		_, err := parseHosts(t.Context(), source{"file", strings.NewReader(text), int64(size)})
		if size == len(text) && err != nil || size < len(text) && (err == nil || err.Error() != fmt.Sprintf("file: the file is larger than %d bytes", size)) {
			t.Errorf("%d bytes with a limit of %d: got %v", len(text), size, err)
		}
	}
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	if _, err := parseHosts(ctx, textSource(strings.Repeat(text, 2000))); !errors.Is(err, context.Canceled) {
		t.Errorf("a cancelled load returned %v", err)
	}
}

func TestUsage(t *testing.T) {
	for args, want := range map[string]string{
		"routes.data":             "name a file with --routes",
		"--check":                 "--check needs",
		"--guid 1":                "--guid needs --check",
		"--timeout 10ms":          "100ms",
		"--check --hosts missing": "open missing: no such file",
		"--check --hosts .":       "is a directory",
	} {
		if err := run(t.Context(), strings.Fields(args), io.Discard, io.Discard); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %q", args, err, want)
		}
	}
}

func TestAnOversizeFileIsRefusedUnread(t *testing.T) {
	name := filepath.Join(t.TempDir(), "sparse")
	for f, limit := range map[files]int64{{routes: name}: maxRoutesSize, {hosts: name}: maxHostsSize} {
		if err := errors.Join(os.WriteFile(name, []byte("a bad first line\n"), 0o600), os.Truncate(name, limit+1)); err != nil {
			t.Fatal(err)
		}
		if _, err := f.load(t.Context(), nil); err == nil || !strings.Contains(err.Error(), fmt.Sprint("larger than ", limit)) {
			t.Errorf("got %v, want the limit of %d", err, limit)
		}
	}
}

const (
	fabricSize = 2000
	fabricGUID = 0x0002c903_00000000 // plus the LID
)

// writeFabric writes the paths between every two of 2,000 nodes, each with an
// SL that depends on both ends.
func writeFabric(t testing.TB) files {
	var rows [16]strings.Builder
	for from := range rows {
		for to := 1; to <= fabricSize; to++ {
			fmt.Fprintf(&rows[from], "0x%04X : %-2d : %-3d : %-4d\n", to, (from+to)%16, 5, 16)
		}
	}
	file, err := os.Create(filepath.Join(t.TempDir(), "routes"))
	if err != nil {
		t.Fatal(err)
	}
	w := bufio.NewWriter(file)
	for lid := 1; lid <= fabricSize; lid++ {
		_, _ = fmt.Fprintf(w, "Channel Adapter 0x%016x, base LID %d, \"node%[2]d HCA-1\", port 1\n# LID  : SL : MTU : RATE\n%s", fabricGUID+lid, lid, &rows[lid%16])
	}
	if err := errors.Join(w.Flush(), file.Close()); err != nil {
		t.Fatal(err)
	}
	return files{routes: file.Name()}
}

func TestLargeFabricKeepsOnlyThisHostsPaths(t *testing.T) {
	rdmatest.Slow(t)
	f := writeFabric(t)
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	got, err := f.load(t.Context(), []portGUID{fabricGUID + 7, fabricGUID + 1234})
	runtime.ReadMemStats(&after)
	if err != nil {
		t.Fatal(err)
	}
	if len(got.routes) != 2 || got.paths() != 2*fabricSize {
		t.Fatalf("kept %d paths from %d ports", got.paths(), len(got.routes))
	}
	for _, from := range []uverbs.LID{7, 1234} {
		for to := uverbs.LID(1); to <= fabricSize; to++ {
			want := route{to, uint8((from + to) % 16), mad.MTU4096, mad.Rate100Gbps}
			if r := got.routes[fabricGUID+portGUID(from)].to[fabricGUID+portGUID(to)]; r != want {
				t.Fatalf("from %d to %d: got %+v, want %+v", from, to, r, want)
			}
		}
	}
	if n := after.Mallocs - before.Mallocs; n > 100*fabricSize {
		t.Errorf("the load made %d allocations, which must follow the nodes and not the lines", n)
	}
}

func BenchmarkLoadRoutes(b *testing.B) {
	f := writeFabric(b)
	info, err := os.Stat(f.routes)
	if err != nil {
		b.Fatal(err)
	}
	b.SetBytes(info.Size())
	b.ReportAllocs()
	for b.Loop() {
		if _, err := f.load(b.Context(), []portGUID{fabricGUID + 1234}); err != nil {
			b.Fatal(err)
		}
	}
}

func TestAttributeSizeLimit(t *testing.T) {
	if got, err := readAttribute(fstest.MapFS{"rate": {Data: make([]byte, 1<<20)}}, "rate"); len(got) != maxAttribute || err != nil {
		t.Errorf("got %d bytes and %v", len(got), err)
	}
}

// The fuzz targets check that an error names the file, that what is kept is
// valid, and that CRLF changes nothing.

func FuzzParseRoutes(f *testing.F) {
	f.Add(sample(f, "routes.data"))
	f.Fuzz(func(t *testing.T, text string) {
		got, err := parseRoutes(t.Context(), textSource(text), []portGUID{1})
		if err != nil {
			if !strings.HasPrefix(err.Error(), "file:") {
				t.Errorf("the error does not name the file: %v", err)
			}
			rdmatest.CheckRefusal(t, err)
			return
		}
		for guid, s := range got {
			for _, r := range s.to {
				if guid != 1 || !mad.IsUnicast(r.dlid) || r.sl > 15 || r.mtu.Bytes() == 0 || r.rate.BitsPerSecond() == 0 {
					t.Errorf("kept %+v from %v", r, guid)
				}
			}
		}
		crlf, err := parseRoutes(t.Context(), textSource(strings.ReplaceAll(text, "\n", "\r\n")), []portGUID{1})
		if len(text) < maxLineSize && (err != nil || fmt.Sprint(crlf) != fmt.Sprint(got)) {
			t.Errorf("with CRLF: got %v, %v; want %v", crlf, err, got)
		}
	})
}

func FuzzParseHosts(f *testing.F) {
	f.Add(sample(f, "hosts.data"))
	f.Fuzz(func(t *testing.T, text string) {
		got, err := parseHosts(t.Context(), textSource(text))
		if err != nil {
			if !strings.HasPrefix(err.Error(), "file:") {
				t.Errorf("the error does not name the file: %v", err)
			}
			rdmatest.CheckRefusal(t, err)
			return
		}
		for ip, gid := range got {
			if ip == (netip.Addr{}) || ip.Is4In6() || !gid.Is6() || guidOf(gid) == 0 {
				t.Errorf("kept %v for %v", gid, ip)
			}
		}
		crlf, err := parseHosts(t.Context(), textSource(strings.ReplaceAll(text, "\n", "\r\n")))
		if len(text) < maxLineSize && (err != nil || fmt.Sprint(crlf) != fmt.Sprint(got)) {
			t.Errorf("with CRLF: got %v, %v; want %v", crlf, err, got)
		}
	})
}
