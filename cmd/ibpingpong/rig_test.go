package main

import (
	"context"
	"encoding/json"
	"io"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/goverbs/goverbs/cmd/internal/cmdtest"
	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
)

const defaultPort = 18515

// here returns the address of the guest's first device.
func here() string { return rdmatest.Device().Addr.String() }

// A tool is a program and the arguments that every run of it starts with.
type tool struct{ path, args string }

// ours has a time limit fit for a loaded machine, unless a later --timeout says otherwise.
func ours(t *testing.T) tool { return tool{rdmatest.Command(t, "ibpingpong"), "--timeout 1m"} }

func cTool(t *testing.T, kind string) tool {
	return tool{path: rdmatest.NeedProgram(t, "ibv_"+kind+"_pingpong")}
}

func (p tool) with(args string) tool { return tool{p.path, p.args + " " + args} }

func (p tool) start(t *testing.T, args string) *cmdtest.Process {
	t.Helper()
	return cmdtest.Start(t, p.path, strings.Fields(p.args+" "+args)...)
}

func (p tool) run(t *testing.T, args string) cmdtest.Result {
	t.Helper()
	return p.start(t, args).Wait()
}

// serve returns once the server listens.
func (p tool) serve(t *testing.T, args string) *cmdtest.Process {
	t.Helper()
	if strings.Contains(p.args+args, "-R") {
		return p.start(t, args).Until("it listened", cmdtest.ListeningCM(t))
	}
	return p.start(t, args).Until("it listened", cmdtest.Listening(defaultPort))
}

// pair runs a server and its client, which must both succeed, and returns what they printed.
func pair(t *testing.T, server, client tool, host, args string) (serverOut, clientOut string) {
	t.Helper()
	s := server.serve(t, args)
	c := client.run(t, args+" "+host)
	if c.Status != 0 {
		s.Signal(os.Interrupt)
		t.Fatalf("%s\n%s", c, s.Wait())
	}
	return s.Wait().Succeeds(), c.Succeeds()
}

// pairHere is pair for our command at both ends, with --json. It runs them in this process, which an
// emulated guest does much sooner.
func pairHere(t *testing.T, serverArgs, clientArgs string) (serverOut, clientOut string) {
	t.Helper()
	const always = "--timeout 1m --json -ec -n 5 "
	listening := cmdtest.Listening(defaultPort)
	if strings.Contains(serverArgs, "-R") {
		listening = cmdtest.ListeningCM(t)
	}
	ctx, cancel := context.WithTimeout(t.Context(), cmdtest.Timeout)
	defer cancel()
	var server, client strings.Builder
	served := make(chan error, 1)
	go func() { served <- run(ctx, strings.Fields(always+serverArgs), &server, io.Discard) }()
	for len(served) == 0 && !listening() {
		time.Sleep(10 * time.Millisecond)
	}
	clientErr := run(ctx, strings.Fields(always+clientArgs), &client, io.Discard)
	if clientErr != nil {
		cancel()
	}
	if serverErr := <-served; serverErr != nil || clientErr != nil {
		t.Fatalf("the server, with %q: %v\nthe client, with %q: %v", serverArgs, serverErr, clientArgs, clientErr)
	}
	return server.String(), client.String()
}

// loopback runs both ends in this process, with checked data.
func loopback(t *testing.T, args string) string {
	t.Helper()
	var out strings.Builder
	if err := run(t.Context(), strings.Fields("--timeout 1m --loopback -c "+args), &out, io.Discard); err != nil {
		t.Fatalf("%s: %v", args, err)
	}
	return out.String()
}

func wantRefusal(t *testing.T, args, want string) {
	t.Helper()
	if err := run(t.Context(), strings.Fields("--loopback "+args), io.Discard, io.Discard); err == nil || !strings.Contains(err.Error(), want) {
		t.Errorf("%s: got %v, want %q", args, err, want)
	}
}

func decodeReport(t *testing.T, out string) (r report) {
	t.Helper()
	if err := json.Unmarshal([]byte(out), &r); err != nil {
		t.Fatalf("%v in:\n%s", err, out)
	}
	return r
}
