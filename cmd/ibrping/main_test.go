package main

import (
	"bytes"
	"context"
	"errors"
	"io"
	"os"
	"os/exec"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/goverbs/goverbs/cmd/internal/cli"
	"github.com/goverbs/goverbs/internal/rdmatest"
)

func TestUsageErrors(t *testing.T) {
	for args, want := range map[string]string{
		"":                           "either -s or -c",
		"-s -c":                      "either -s or -c",
		"-c":                         "give -a",
		"-c host":                    `unexpected argument "host"`,
		"-s -S 25":                   "26",
		"-s -S 65536":                "65535",
		"-s --min-rnr-timer 1s":      "655.36ms",
		"-s --initiator-depth=-1":    "initiator-depth",
		"-s --ack-timeout sometimes": "ack-timeout",
	} {
		err := run(t.Context(), strings.Fields(args), io.Discard, io.Discard)
		if !errors.As(err, new(*cli.UsageError)) || !strings.Contains(err.Error(), want) {
			t.Errorf("%q gave %v, want a usage error with %q", args, err, want)
		}
	}
}

type process struct {
	*exec.Cmd
	stdout, stderr bytes.Buffer
}

func start(t *testing.T, program, args string) *process {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), 2*time.Minute)
	p := &process{Cmd: exec.CommandContext(ctx, program, strings.Fields(args)...)}
	p.Stdout, p.Stderr = &p.stdout, &p.stderr
	if err := p.Start(); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		cancel()
		_ = p.Wait()
	})
	return p
}

func startServer(t *testing.T, program, args string) *process {
	t.Helper()
	p := start(t, program, "-s "+args)
	for deadline := time.Now().Add(time.Minute); !strings.Contains(rdmatest.Run(t, "rdma", "resource", "show", "cm_id"), "LISTEN"); {
		if time.Now().After(deadline) {
			t.Fatalf("%s does not listen", p)
		}
	}
	return p
}

// exits waits for the status, and returns the standard output if that is zero, or else the errors.
func (p *process) exits(t *testing.T, status int, texts ...string) string {
	t.Helper()
	_ = p.Wait()
	if got := p.ProcessState.ExitCode(); got != status {
		t.Fatalf("%s exited with %d, want %d:\n%s%s", p, got, status, &p.stdout, &p.stderr)
	}
	out := p.stdout.String()
	if status != 0 {
		out = p.stderr.String()
	}
	for _, text := range texts {
		if !strings.Contains(out, text) {
			t.Errorf("%s did not say %q:\n%s", p, text, out)
		}
	}
	return out
}

func TestAgainstRping(t *testing.T) {
	rdmatest.NeedSoftRoCE(t)
	playRping(t, strings.NewReplacer())
}

func TestAgainstRpingOnIWARP(t *testing.T) {
	siw := rdmatest.NeedSIW(t)
	// On iWARP, IPv4 does not reach an rping that listens on ::, and its client never connects with -q.
	playRping(t, strings.NewReplacer("::0", "0.0.0.0", "-vVq", "-vV", "192.0.2.1", siw.Addr.String(), "2001:db8::1", rdmatest.SIWAddr6))
}

// playRping takes each role against rping, with arguments for rxe0 as the replacer changes them.
func playRping(t *testing.T, adapt *strings.Replacer) {
	ours, theirs := rdmatest.Command(t, "ibrping"), rdmatest.NeedProgram(t, "rping")
	// Enough pings for the first character to wrap around.
	const pings = 60
	for name, c := range map[string]struct{ server, client string }{
		"IPv4":    {"-v", "-vV -C 60 -a 192.0.2.1"},
		"IPv6":    {"-v -a 2001:db8::1 -p 9000 -S 26", "-vV -C 60 -a 2001:db8::1 -I 2001:db8::1 -p 9000 -S 26"},
		"largest": {"-vq -a ::0 -S 65535", "-vVq -C 60 -a 192.0.2.1 -I 192.0.2.1 -S 65535"},
	} {
		t.Run(name, func(t *testing.T) {
			play := func(server, client string) [2]string {
				s := startServer(t, server, adapt.Replace(c.server))
				said := start(t, client, "-c "+adapt.Replace(c.client)).exits(t, 0)
				return [2]string{s.exits(t, 0), said}
			}
			// Each of our ends must print just what rping prints in its place.
			weServe, weCall := play(ours, theirs), play(theirs, ours)
			if diff := cmp.Diff(weServe, weCall); diff != "" {
				t.Errorf("the output differs (-our server +our client):\n%.2000s", diff)
			}
			for _, out := range weServe {
				if n := strings.Count(out, "ping data: rdma-ping-"); n != pings {
					t.Errorf("%d pings were printed, want %d", n, pings)
				}
			}
		})
	}
}

func TestPrintsWhatWasAgreed(t *testing.T) {
	rdmatest.NeedSoftRoCE(t)
	ours := rdmatest.Command(t, "ibrping")
	server := startServer(t, ours, "-d --initiator-depth 5 --responder-resources 3 --min-rnr-timer 1ms")
	start(t, ours, "-c -dV -C 2 -S 4000 -a 192.0.2.1 --initiator-depth 16 --ack-timeout 2s").exits(t, 0,
		"to 192.0.2.1:7174 through port 1 of rxe0, MTU 4096",
		"agreed initiator depth 3 (2 in effect), responder resources 5", "min RNR timer 640µs, ACK timeout 2.147483648s")
	server.exits(t, 0, "listening on 0.0.0.0:7174",
		"agreed initiator depth 5 (4 in effect), responder resources 3", "min RNR timer 1.28ms, ACK timeout 2.147483648s")
}

func TestPersistentServer(t *testing.T) {
	rdmatest.NeedSoftRoCE(t)
	ours, theirs := rdmatest.Command(t, "ibrping"), rdmatest.NeedProgram(t, "rping")
	const client = "-c -V -C 5 -a 192.0.2.1"
	start(t, ours, client).exits(t, 1, "nothing listens")

	server := startServer(t, ours, "-P -v")
	start(t, ours, client+" --responder-resources 0").exits(t, 1, "no reads can be agreed")
	for _, p := range []*process{start(t, theirs, client), start(t, ours, client), start(t, theirs, client)} {
		p.exits(t, 0)
	}
	if err := server.Process.Signal(os.Interrupt); err != nil {
		t.Fatal(err)
	}
	if n := strings.Count(server.exits(t, 0), "server ping data"); n != 15 {
		t.Errorf("the server printed %d pings, want 15", n)
	}
	if complaints := server.stderr.String(); strings.Count(complaints, "\n") != 1 || !strings.Contains(complaints, "--responder-resources") {
		t.Errorf("the server complained:\n%s", complaints)
	}
}
