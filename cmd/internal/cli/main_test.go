package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"
)

const childEnv = "CLI_TEST_CHILD"

func TestMain(m *testing.M) {
	if os.Getenv(childEnv) != "" {
		Main("demo", demo)
	}
	os.Exit(m.Run())
}

func demo(ctx context.Context, args []string, stdout, _ io.Writer) error {
	var sig syscall.Signal
	var fail, clean bool
	f := NewFlags("demo", "")
	f.Var("signal=N", Int(&sig, 1, 31), "")
	f.Bool("fail", &fail, "")
	f.Bool("clean", &clean, "")
	if _, err := f.Parse(args, stdout); err != nil {
		return err
	}
	if sig != 0 {
		if err := syscall.Kill(os.Getpid(), sig); err != nil {
			return err
		}
		<-ctx.Done()
	}
	switch {
	case fail:
		return errors.Join(errors.New("one"), errors.New("two"))
	case clean:
		_, _ = fmt.Fprintln(stdout, "done")
		return nil
	}
	return fmt.Errorf("wait: %w", ctx.Err())
}

func TestExitStatus(t *testing.T) {
	self, err := os.Executable()
	if err != nil {
		t.Fatal(err)
	}
	for _, c := range []struct {
		args, stderr string
		status       int
	}{
		{"--clean", "", 0},
		{"--help", "", 0},
		{"--fail", "demo: one; two\n", 1},
		{"-x", "demo: unknown flag \"-x\"; try --help\n", 2},
		{"--signal 2", "demo: stopped by signal: interrupt\n", 130},
		{"--signal 15", "demo: stopped by signal: terminated\n", 143},
		{"--signal 15 --clean", "", 0},
		{"--signal 15 --fail", "demo: one; two\n", 1},
	} {
		var stderr strings.Builder
		cmd := exec.Command(self, strings.Fields(c.args)...)
		cmd.Env, cmd.Stderr = append(os.Environ(), childEnv+"=1"), &stderr
		if err := cmd.Run(); cmd.ProcessState.ExitCode() != c.status || stderr.String() != c.stderr {
			t.Errorf("%s: got %v and %q, want status %d and %q", c.args, err, &stderr, c.status, c.stderr)
		}
	}
}

func TestLostOutputFails(t *testing.T) {
	self, err := os.Executable()
	if err != nil {
		t.Fatal(err)
	}
	unwritable, err := os.Open(os.DevNull)
	if err != nil {
		t.Fatal(err)
	}
	defer unwritable.Close()
	for _, arg := range []string{"--clean", "--help"} {
		var stderr strings.Builder
		cmd := exec.Command(self, arg)
		cmd.Env, cmd.Stdout, cmd.Stderr = append(os.Environ(), childEnv+"=1"), unwritable, &stderr
		if err := cmd.Run(); cmd.ProcessState.ExitCode() != 1 || !strings.Contains(stderr.String(), "write /dev/stdout") {
			t.Errorf("%s: got %v and %q, want status 1 and the failed write", arg, err, &stderr)
		}
	}
}
