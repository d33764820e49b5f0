// Package cmdtest is what the commands' tests share: running programs, and taking the guest's RDMA apart.
package cmdtest

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"testing"
	"time"
)

// Timeout is how long anything may take on a heavily loaded machine.
const Timeout = 2 * time.Minute

// A Process is a program that a test started.
type Process struct {
	t              testing.TB
	cmd            *exec.Cmd
	stdout, stderr bytes.Buffer
	ended          chan struct{}
}

// A Result is how a process ended.
type Result struct {
	Command, Stdout, Stderr string
	Status                  int

	t testing.TB
}

func (r Result) String() string {
	return fmt.Sprintf("%s: status %d\n%s%s", r.Command, r.Status, r.Stdout, r.Stderr)
}

// Start starts a program, which is killed at clean-up or after Timeout.
func Start(t testing.TB, program string, args ...string) *Process {
	t.Helper()
	ctx, cancel := context.WithTimeout(context.Background(), Timeout)
	p := &Process{t: t, cmd: exec.CommandContext(ctx, program, args...), ended: make(chan struct{})}
	p.cmd.Stdout, p.cmd.Stderr = &p.stdout, &p.stderr
	if err := p.cmd.Start(); err != nil {
		cancel()
		t.Fatal(err)
	}
	go func() {
		_ = p.cmd.Wait() // The status tells.
		close(p.ended)
	}()
	t.Cleanup(func() {
		cancel()
		<-p.ended
	})
	return p
}

// Run runs a program to its end.
func Run(t testing.TB, program string, args ...string) Result {
	t.Helper()
	return Start(t, program, args...).Wait()
}

// Wait waits for the process to end.
func (p *Process) Wait() Result {
	<-p.ended
	return Result{p.cmd.String(), p.stdout.String(), p.stderr.String(), p.cmd.ProcessState.ExitCode(), p.t}
}

// Signal sends the process a signal, unless it has ended.
func (p *Process) Signal(signal os.Signal) {
	p.t.Helper()
	if err := p.cmd.Process.Signal(signal); err != nil && !errors.Is(err, os.ErrProcessDone) {
		p.t.Fatal(err)
	}
}

// Until waits for a condition, and fails the test if the process ends first.
func (p *Process) Until(what string, condition func() bool) *Process {
	p.t.Helper()
	for !condition() {
		select {
		case <-p.ended:
			p.t.Fatalf("ended before %s: %s", what, p.Wait())
		case <-time.After(10 * time.Millisecond):
		}
	}
	return p
}

// Listening returns a test of whether anything listens on a TCP port, on all addresses. It does not
// connect, since a server takes only one client.
func Listening(port uint16) func() bool {
	socket := regexp.MustCompile(fmt.Sprintf(`:%04X 0+:0000 0A `, port))
	return func() bool {
		v4, _ := os.ReadFile("/proc/net/tcp")
		v6, _ := os.ReadFile("/proc/net/tcp6") // There is none without IPv6.
		return socket.Match(v4) || socket.Match(v6)
	}
}

// Succeeds fails the test unless the status is 0 and there was no complaint, and returns the output.
func (r Result) Succeeds() string {
	r.t.Helper()
	if r.Status != 0 || r.Stderr != "" {
		r.t.Fatal(r)
	}
	return r.Stdout
}

// Fails checks for this status, and for one line on standard error that has all the phrases.
func (r Result) Fails(status int, phrases ...string) {
	r.t.Helper()
	if r.Status != status || strings.Count(r.Stderr, "\n") != 1 || !strings.HasSuffix(r.Stderr, "\n") {
		r.t.Errorf("want status %d and one line of error from %s", status, r)
	}
	for _, phrase := range phrases {
		if !strings.Contains(r.Stderr, phrase) {
			r.t.Errorf("want %q in the error of %s", phrase, r)
		}
	}
}
