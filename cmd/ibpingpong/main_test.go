package main

import (
	"bytes"
	"errors"
	"io"
	"net/netip"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/goverbs/goverbs/cmd/internal/cli"
	"github.com/goverbs/goverbs/uverbs"
)

func TestOptions(t *testing.T) {
	defaults := options{
		service: 18515, gidIndex: automatic, qps: 1, mtu: 1024, rxDepth: 500, inline: automatic, size: 4096, iters: 1000, timeout: 10 * time.Second,
	}
	for args, change := range map[string]func(*options){
		"-N":                          func(*options) {},
		"host -n100 -ec --size=64":    func(o *options) { o.host, o.iters, o.events, o.check, o.size = "host", 100, true, true, 64 },
		"--transport ud":              func(o *options) { o.transport, o.size = uverbs.UD, 1024 },
		"--srq --inline max":          func(o *options) { o.srq, o.qps, o.inline = true, 16, uverbs.Max },
		"--ib-dev d --ib-port 2 -g 3": func(o *options) { o.device, o.port, o.gidIndex = "d", 2, 3 },
		"--port 0x10 --mtu 256 --sl 3 --rx-depth 7": func(o *options) { o.service, o.mtu, o.serviceLevel, o.rxDepth = 16, 256, 3, 7 },
	} {
		want := defaults
		change(&want)
		if got, err := parseOptions(strings.Fields(args), io.Discard); err != nil || *got != want {
			t.Errorf("%s: got %+v, %v; want %+v", args, got, err, want)
		}
	}
}

func TestBadOptions(t *testing.T) {
	for args, want := range map[string]string{
		"-o": "not available", "-O": "not available", "-P": "not available", "--dm": "not available",
		"-s 0": "from 1", "-n x": "from 1", "-l 16": "to 15", "--inline lots": "or max", "a b": "one host too many",
		"-q 2": "add --srq", "--srq -q 256": "to 255", "--srq -r 15": "too few", "--srq --transport uc": "uses RC",
		"--transport ud -m 512": "leave out -m", "--transport srd -m 512": "SRD has no path MTU", "--loopback host": "leave out the host", "-R --transport ud": "RC", "-R -m 512": "from the path",
	} {
		_, err := parseOptions(strings.Fields(args), io.Discard)
		if _, ok := errors.AsType[*cli.UsageError](err); !ok || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want a usage error with %q", args, err, want)
		}
	}
}

func TestRecord(t *testing.T) {
	const record = "000a:000011:abcdef:00000000000000000000ffffc0000201\x00"
	want := address{LID: 10, QP: 17, PSN: 0xabcdef, GID: netip.MustParseAddr("192.0.2.1")}
	if got, err := parseRecord([]byte(record)); err != nil || got != want || string(got.appendRecord(nil)) != record || len(record) != recordSize {
		t.Errorf("got %+v, %v", got, err)
	}
	for i := range len(record) {
		if got, err := parseRecord([]byte(record[:i] + "g" + record[i+1:])); err == nil {
			t.Errorf("with byte %d spoilt, got %+v", i, got)
		}
	}
}

func TestPattern(t *testing.T) {
	for _, size := range []int{7, 4096, 70001} {
		a, b := make([]byte, size), make([]byte, size)
		fillPattern(a, 1)
		fillPattern(b, 2)
		if err := checkPages(a); err != nil || bytes.Equal(a[size-4:], b[size-4:]) {
			t.Errorf("%d bytes: %v, and the rounds end with % x and % x", size, err, a[size-4:], b[size-4:])
		}
	}
}

func TestIntervals(t *testing.T) {
	for _, mask := range []uint64{1<<41 - 1, 1<<64 - 1} {
		v := &intervals{mask: mask}
		if v.add(mask - 12); v.summary() != nil {
			t.Errorf("one stamp gave %+v", v)
		}
		for _, stamp := range []uint64{mask - 2, 4, 29} {
			v.add(stamp)
		}
		if got := v.summary(); got.Samples != 3 || got.Min != 7 || got.Max != 25 || got.Mean != 14 {
			t.Errorf("across the wrap at %#x, got %+v", mask, got)
		}
	}
}

func TestStopwatch(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := newStopwatch(2)
		if w.stop(0); w.summary() != nil {
			t.Error("a message that answers no send was timed")
		}
		for _, step := range []func(){func() { w.start(0) }, func() { w.start(1) }, func() { w.stop(1) }, func() { w.stop(0) }, func() { w.stop(0) }} {
			step()
			time.Sleep(time.Microsecond)
		}
		if got := w.summary(); got.Samples != 2 || got.Min != 1 || got.Max != 3 {
			t.Errorf("got %+v, want round trips of 1 and 3 µs", got)
		}
	})
}
