package main

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"os"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/goverbs/goverbs/cmd/internal/cmdtest"
	. "github.com/goverbs/goverbs/internal/testutil/errtest"
	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
)

// here returns the address of the guest's first device.
func here() string { return rdmatest.Device().Addr.String() }

func start(t *testing.T, args string) *cmdtest.Process {
	t.Helper()
	return cmdtest.Start(t, rdmatest.Command(t, "ibperf"), strings.Fields(args)...)
}

// serve starts a server, and waits until it listens.
func serve(t *testing.T, args string) *cmdtest.Process {
	t.Helper()
	return start(t, args).Until("listening", cmdtest.Listening(parse(t, args).service))
}

// bothHere runs a server and its client in this process, which an emulated guest does much sooner,
// and returns their output. Both must succeed.
func bothHere(t *testing.T, serverArgs, clientArgs string) (server, client string) {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), cmdtest.Timeout)
	defer cancel()
	var serverOut, clientOut strings.Builder
	served := make(chan error, 1)
	go func() { served <- run(ctx, strings.Fields(serverArgs), &serverOut, io.Discard) }()
	for up := cmdtest.Listening(parse(t, serverArgs).service); len(served) == 0 && !up(); {
		time.Sleep(10 * time.Millisecond)
	}
	clientErr := run(ctx, strings.Fields(clientArgs), &clientOut, io.Discard)
	if clientErr != nil {
		cancel()
	}
	Check(t, errors.Join(clientErr, <-served))
	return serverOut.String(), clientOut.String()
}

// both runs a server and its client to their ends.
func both(t *testing.T, serverArgs, clientArgs string) (server, client cmdtest.Result) {
	t.Helper()
	s := serve(t, serverArgs)
	client = start(t, clientArgs).Wait()
	return s.Wait(), client
}

func records(t *testing.T, output string) (all []record) {
	t.Helper()
	for line := range strings.Lines(output) {
		var r record
		Check(t, json.Unmarshal([]byte(line), &r))
		all = append(all, r)
	}
	return all
}

// counters reads the kernel's counters for a Soft-RoCE device, as they have grown since it was made.
type counters struct {
	t    *testing.T
	dir  string
	base map[string]int64
}

// countersOf returns nil for an adapter, which counts other things.
func countersOf(t *testing.T, device string) *counters {
	t.Helper()
	if !rdmatest.On(rdmatest.SoftRoCE) {
		return nil
	}
	c := &counters{t: t, dir: "/sys/class/infiniband/" + device + "/ports/1/hw_counters/", base: map[string]int64{}}
	// The kernel otherwise answers from a cache.
	lifespan, err := os.ReadFile(c.dir + "lifespan")
	Check(t, err)
	Check(t, os.WriteFile(c.dir+"lifespan", []byte("0"), 0))
	t.Cleanup(func() { Check(t, os.WriteFile(c.dir+"lifespan", lifespan, 0)) })
	for _, name := range []string{"sent_pkts", "rdma_recvs", "duplicate_request", "send_rnr_err"} {
		c.base[name] = c.get(name)
	}
	return c
}

func (c *counters) get(name string) int64 {
	c.t.Helper()
	text, err := os.ReadFile(c.dir + name)
	Check(c.t, err)
	n, err := strconv.ParseInt(strings.TrimSpace(string(text)), 10, 64)
	Check(c.t, err)
	return n - c.base[name]
}
