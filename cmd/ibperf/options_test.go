package main

import (
	"errors"
	"io"
	"strings"
	"testing"

	"github.com/goverbs/goverbs/cmd/internal/cli"
	. "github.com/goverbs/goverbs/internal/testutil/errtest"
)

func wantError(t *testing.T, err error, phrase string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), phrase) || strings.ContainsAny(err.Error(), "\n\x1b") {
		t.Errorf("got %q, want one line with %q", err, phrase)
	}
}

func parse(t *testing.T, args string) *options {
	t.Helper()
	o, err := parseOptions(strings.Fields(args), io.Discard)
	Check(t, err)
	return o
}

func TestDefaults(t *testing.T) {
	for args, want := range map[string]string{
		"send-lat":                        "send-lat -s 2 -n 1000",
		"write-bw host":                   "write-bw -s 65536 -n 5000",
		"read-bw -s 4k -q 3 -D 1.5 -R":    "read-bw -s 4096 -D 1.5s -q 3 -R",
		"send-bw --size=1G --duration 2m": "send-bw -s 1073741824 -D 2m0s",
		"send-bw -c SRD":                  "send-bw -s 8192 -n 1000 -c SRD",
		"read-bw -c srd":                  "read-bw -s 65536 -n 1000 -c SRD",
		"-F -a write-lat":                 "write-lat -a -n 1000",
		"atomic-bw -A cmp_and_swap -s 8":  "atomic-bw -s 8 -n 1000 -A CMP_AND_SWAP",
	} {
		if got := parse(t, args).plan().String(); got != want {
			t.Errorf("%s: got %q, want %q", args, got, want)
		}
	}
	for args, want := range map[string]int{
		"write-bw -s 8192": 100, "write-bw -s 8193": 1, "write-bw -s 2 -t 7": 7, "write-bw -l 16": 16, "write-bw -l 16 -Q 4": 4, "send-lat": 1,
	} {
		if o := parse(t, args); o.moderation(o.largest()) != want {
			t.Errorf("%s: moderation is %d, want %d", args, o.moderation(o.largest()), want)
		}
	}
}

func TestRefusedFlags(t *testing.T) {
	for args, want := range map[string]string{
		"":                              "name a test",
		"host":                          `"host" is not a test`,
		"send-bw a b":                   "one host too many",
		"send-bw -s 0":                  "want a size",
		"send-bw -s 2G":                 "want a size",
		"send-bw -D 0":                  "want a time",
		"send-bw -D soon":               "want a time",
		"send-bw -a -s 4":               "-a runs every size; leave out -s",
		"send-bw -D 1 -n 5":             "not a count; leave out -n",
		"send-lat -q 2":                 "on one QP; leave out -q",
		"read-lat -t 2":                 "one message in flight, on one QP; leave out -t",
		"write-lat -l 2":                "leave out -l",
		"send-lat -Q 2":                 "leave out -Q",
		"read-lat -o 2":                 "leave out -o",
		"write-bw -r 4":                 "uses no receives",
		"read-bw -I 16":                 "only sends and writes",
		"write-bw -o 4":                 "issues no reads",
		"read-bw -A CMP_AND_SWAP":       "issues no atomics",
		"atomic-bw -a":                  "always 8 bytes",
		"atomic-lat -s 4":               "always 8 bytes",
		"write-lat -e":                  "raises no event",
		"send-bw -R -x 1":               "from the route; leave out -x",
		"send-bw -R -m 1024":            "leave out -m",
		"send-bw -c SRD -R":             "SRD has no connection",
		"write-bw -c SRD -I 8":          "only sends carry inline",
		"send-bw -R -S 1":               "leave out -S",
		"send-lat --report_gbits":       "no bandwidth",
		"send-bw --report_gbits --json": "bytes a second",
		"send-bw -t 4 -l 5":             "does not fit",
		"send-bw -t 4 -Q 5":             "would fill",
		"send-bw -t 10 -l 4 -Q 10":      "must divide the other",
	} {
		_, err := parseOptions(strings.Fields(args), io.Discard)
		wantError(t, err, want)
		if usage := new(cli.UsageError); !errors.As(err, &usage) {
			t.Errorf("%s: %v is not a usage error", args, err)
		}
	}
}
