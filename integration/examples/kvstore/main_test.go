package main

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
)

const roleEnv = "KVSTORE_TEST_ROLE"

// TestMain lets the test binary stand in for the command, and for a client that is to be killed.
func TestMain(m *testing.M) {
	switch os.Getenv(roleEnv) {
	case "command":
		main()
	case "busy":
		log.Fatal(with(context.Background(), os.Args[1], func(ctx context.Context, c *client) (err error) {
			for version := uint64(0); err == nil; version++ {
				if err = c.put(ctx, "a", valueOf("a", version)); err == nil {
					_, err = c.get(ctx, "a")
				}
				if version == 3 {
					log.Print("busy")
				}
			}
			return err
		}))
	default:
		os.Exit(m.Run())
	}
}

// spawn starts a process in a role, and returns the first line of its standard error.
func spawn(t *testing.T, role string, args ...string) (*exec.Cmd, string) {
	t.Helper()
	cmd := exec.CommandContext(t.Context(), "/proc/self/exe", args...)
	cmd.Env = append(os.Environ(), roleEnv+"="+role)
	stderr, err := cmd.StderrPipe()
	if err == nil {
		err = cmd.Start()
	}
	if err != nil {
		t.Fatal(err)
	}
	line, _ := bufio.NewReader(stderr).ReadString('\n')
	return cmd, line
}

func TestUsage(t *testing.T) {
	for _, line := range []string{"", "serve", "serve a b", "get a", "get a b c", "put a", "put a b c d", "delete a", "list a b"} {
		if err := run(t.Context(), strings.Fields(line), nil, io.Discard); !errors.Is(err, errUsage) {
			t.Errorf("%q: %v", line, err)
		}
	}
}

func TestTheCommand(t *testing.T) {
	rdmatest.NeedRC(t)
	server, line := spawn(t, "command", "serve", ":7472")
	if !strings.Contains(line, ":7472 on "+rdmatest.Device().Device) {
		t.Fatalf("the server said %q", line)
	}
	for _, step := range []struct {
		line    string
		in, out []byte
		err     error
	}{
		{line: "put %s a hello"},
		{line: "put %s b", in: valueOf("b", 1)},
		{line: "get %s a", out: []byte("hello")},
		{line: "get %s b", out: valueOf("b", 1)},
		{line: "delete %s a"},
		{line: "get %s a", err: errNotFound},
		{line: "delete %s a", err: errNotFound},
	} {
		var out bytes.Buffer
		err := run(t.Context(), strings.Fields(fmt.Sprintf(step.line, host+":7472")), bytes.NewReader(step.in), &out)
		if !errors.Is(err, step.err) || !bytes.Equal(out.Bytes(), step.out) {
			t.Errorf("%s: %d bytes, %v; want %d, %v", step.line, out.Len(), err, len(step.out), step.err)
		}
	}
	if err := errors.Join(server.Process.Signal(syscall.SIGTERM), server.Wait()); err != nil {
		t.Errorf("after SIGTERM: %v", err)
	}
}

func TestAKilledClientHarmsNobodyElse(t *testing.T) {
	rdmatest.Slow(t)
	rdmatest.NeedRC(t)
	r := start(t, anyPort, limits{keys: 1, clients: 2, timeout: time.Minute})
	good := r.dial()
	for version := range uint64(2) {
		victim, line := spawn(t, "busy", r.address)
		if !strings.Contains(line, "busy") {
			t.Fatalf("the client said %q", line)
		}
		for i := range 6 {
			if i == 3 {
				r.check(victim.Process.Kill())
			}
			if got, err := good.get(r.ctx, "a"); err != nil || !whole("a", got) {
				t.Fatalf("got %d bytes that were never put, %v", len(got), err)
			}
		}
		_ = victim.Wait() // It was killed.
		r.awaitSessions(1)
		r.check(good.put(r.ctx, "a", valueOf("a", version)))
		r.wantValue(good, "a", valueOf("a", version))
	}
	r.wantAllReceives()
}
