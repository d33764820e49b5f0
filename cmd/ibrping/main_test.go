package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"os"
	"os/exec"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/goverbs/goverbs/cmd/internal/cli"
	"github.com/goverbs/goverbs/cmd/internal/cmdtest"
	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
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
	for deadline := time.Now().Add(time.Minute); !cmdtest.ListeningCM(t)(); time.Sleep(10 * time.Millisecond) {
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

// On mlx5, every request of ours must go by BlueFlame.
func TestAgainstRping(t *testing.T) {
	ours, theirs := cmdtest.RCEnds(t)
	runAgainstRping(t, ours, theirs, strings.NewReplacer())
}

// The EFAs sort before the mlx5, and the connection manager does not serve them.
func TestPassesOverEFA(t *testing.T) {
	rdmatest.NeedDevice(t, rdmatest.EFA)
	ours := rdmatest.Command(t, "ibrping")
	server := startServer(t, ours, "-d")
	start(t, ours, "-c -dV -C 2 -a 198.51.100.1").exits(t, 0, "through port 1 of mlx5_0")
	server.exits(t, 0, "through port 1 of mlx5_0")
}

func TestAgainstRpingOnIWARP(t *testing.T) {
	rdmatest.Slow(t)
	siw := rdmatest.NeedSIW(t)
	siw.Addr6 = netip.MustParseAddr(rdmatest.SIWAddr6)
	// On iWARP, IPv4 does not reach an rping that listens on ::, and its client never connects with -q.
	runAgainstRping(t, siw, siw, strings.NewReplacer("::0", "0.0.0.0", "-vVq", "-vV"))
}

// runAgainstRping takes each role against rping, with the arguments as the replacer changes them.
func runAgainstRping(t *testing.T, ourEnd, theirEnd rdmatest.End, adapt *strings.Replacer) {
	type side struct {
		rdmatest.End
		program string
	}
	ours, theirs := side{ourEnd, rdmatest.Command(t, "ibrping")}, side{theirEnd, rdmatest.NeedProgram(t, "rping")}
	blueFlames := cmdtest.BlueFlames(t, ourEnd)
	// IPv6 keeps to one device: the kernel refuses a request from another's local address (validate_ipv6_net_dev).
	for name, c := range map[string]struct {
		server, client string
		pings          int // The first character wraps around within 60.
	}{
		"IPv4":    {"-v", "-vV -a SERVER4", 60},
		"IPv6":    {"-v -a OUR6 -p 9000 -S 26", "-vV -a OUR6 -I OUR6 -p 9000 -S 26", 60},
		"largest": {"-vq -a ::0 -S 65535", "-vVq -a SERVER4 -I CLIENT4 -S 65535", 3},
	} {
		t.Run(name, func(t *testing.T) {
			if name != "IPv4" {
				rdmatest.Slow(t)
			} else if ourEnd != theirEnd { // The route to a local address would keep to the server's device.
				c.client += " -I CLIENT4"
			}
			runPair := func(server, client side) [2]string {
				fill := strings.NewReplacer("SERVER4", server.Addr.String(), "CLIENT4", client.Addr.String(), "OUR6", ourEnd.Addr6.String())
				s := startServer(t, server.program, fill.Replace(adapt.Replace(c.server)))
				said := start(t, client.program, fmt.Sprintf("-c -C %d %s", c.pings, fill.Replace(adapt.Replace(c.client)))).exits(t, 0)
				return [2]string{s.exits(t, 0), said}
			}
			weServe := runPair(ours, theirs)
			blueFlames(t, 4*c.pings) // a read, a write and two sends
			weCall := runPair(theirs, ours)
			blueFlames(t, 2*c.pings)
			// Each of our ends must print just what rping prints in its place.
			if diff := cmp.Diff(weServe, weCall); diff != "" {
				t.Errorf("the output differs (-our server +our client):\n%.2000s", diff)
			}
			for _, out := range weServe {
				if n := strings.Count(out, "ping data: rdma-ping-"); n != c.pings {
					t.Errorf("%d pings were printed, want %d", n, c.pings)
				}
			}
		})
	}
}

func TestPrintsWhatWasAgreed(t *testing.T) {
	rdmatest.Slow(t)
	end := rdmatest.NeedRC(t)
	ours := rdmatest.Command(t, "ibrping")
	server := startServer(t, ours, "-d --initiator-depth 5 --responder-resources 3 --min-rnr-timer 1ms")
	start(t, ours, "-c -dV -C 2 -S 4000 --initiator-depth 16 --ack-timeout 2s -a "+end.Addr.String()).exits(t, 0,
		fmt.Sprintf("to %s:7174 through port 1 of %s, MTU 4096", end.Addr, end.Device),
		"agreed initiator depth 3 (2 in effect), responder resources 5", "min RNR timer 640µs, ACK timeout 2.147483648s")
	timeout := "2.147483648s"
	if rdmatest.On(rdmatest.MLX5) { // On InfiniBand a request carries the path's, which the subnet administrator sets.
		timeout = "1.073741824s"
	}
	server.exits(t, 0, "listening on 0.0.0.0:7174",
		"agreed initiator depth 5 (4 in effect), responder resources 3", "min RNR timer 1.28ms, ACK timeout "+timeout)
}

func TestPersistentServer(t *testing.T) {
	rdmatest.SlowOn(t, rdmatest.MLX5RoCE)
	end := rdmatest.NeedRC(t)
	ours, theirs := rdmatest.Command(t, "ibrping"), rdmatest.NeedProgram(t, "rping")
	client := "-c -V -C 5 -a " + end.Addr.String()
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
	if errorLog := server.stderr.String(); strings.Count(errorLog, "\n") != 1 || !strings.Contains(errorLog, "--responder-resources") {
		t.Errorf("the server complained:\n%s", errorLog)
	}
}
