// Package cli is what the commands share: getopt_long-style flags, help, and
// the handling of signals, errors and the exit status.
//
//	func main() { cli.Main("ibexample", run) }
//
//	func run(ctx context.Context, args []string, stdout, stderr io.Writer) error {
//		size, events := 4096, false
//		flags := cli.NewFlags("ibexample [OPTION]... [HOST]", "Show how a command is written.")
//		flags.Var("s,size=BYTES", cli.Int(&size, 1, 1<<30), "size of each message")
//		flags.Bool("e,events", &events, "sleep on completion events")
//		operands, err := flags.Parse(args, stdout)
//		if err != nil {
//			return err
//		}
//		...
//	}
package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"strings"
	"sync/atomic"
	"syscall"
)

// A Func is the body of a command. args does not include the command's name.
type Func func(ctx context.Context, args []string, stdout, stderr io.Writer) error

// ErrHelp is what [Flags.Parse] returns once it has printed the help or the version.
var ErrHelp = errors.New("help requested")

// A UsageError is a mistake on the command line.
type UsageError struct{ msg string }

func (e *UsageError) Error() string { return e.msg }

// Usagef returns a [UsageError].
func Usagef(format string, args ...any) error {
	return &UsageError{fmt.Sprintf(format, args...)}
}

// interrupt is the cause of a context that a signal cancelled.
type interrupt struct{ signal syscall.Signal }

func (i interrupt) Error() string { return "stopped by signal: " + i.signal.String() }
func (interrupt) Unwrap() error   { return context.Canceled }

// Main runs a command and exits. The first SIGINT or SIGTERM cancels the
// context, and a second kills the process.
//
// An error is printed on one line, as "NAME: error". The exit status is 0 for
// nil and [ErrHelp], 2 for a [UsageError], 128 plus the signal's number for
// the context's own error, and 1 for any other. So a command for which a
// signal is the usual way to stop returns nil. One whose output was lost fails
// even so.
func Main(name string, run Func) {
	ctx, cancel := context.WithCancelCause(context.Background())
	signals := make(chan os.Signal, 1)
	signal.Notify(signals, syscall.SIGINT, syscall.SIGTERM)
	go func() {
		sig, _ := (<-signals).(syscall.Signal)
		signal.Stop(signals)
		cancel(interrupt{sig})
	}()
	var stdout output
	err := run(ctx, os.Args[1:], &stdout, os.Stderr)
	if lost := stdout.err.Load(); lost != nil && (err == nil || errors.Is(err, ErrHelp)) {
		err = *lost
	}
	os.Exit(report(ctx, name, err, os.Stderr))
}

// output is standard output, and keeps its first error.
type output struct{ err atomic.Pointer[error] }

func (o *output) Write(p []byte) (int, error) {
	n, err := os.Stdout.Write(p)
	if err != nil {
		o.err.CompareAndSwap(nil, new(err))
	}
	return n, err
}

// report prints err and returns the exit status.
func report(ctx context.Context, name string, err error, stderr io.Writer) int {
	if err == nil || errors.Is(err, ErrHelp) {
		return 0
	}
	status := 1
	if _, ok := errors.AsType[*UsageError](err); ok {
		status = 2
	} else if i, ok := errors.AsType[interrupt](context.Cause(ctx)); ok && errors.Is(err, context.Canceled) {
		err, status = i, 128+int(i.signal)
	}
	_, _ = fmt.Fprintf(stderr, "%s: %s\n", name, strings.ReplaceAll(strings.TrimSpace(err.Error()), "\n", "; "))
	return status
}
