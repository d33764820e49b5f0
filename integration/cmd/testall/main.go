// Testall runs the project's tests on the host, and then those that skipped
// in a guest for each kernel. A skip that no guest makes good is a failure.
//
//	testall [flags] [PACKAGE...]
//
// With no packages it tests all, and the nested modules under integration/.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"os/signal"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/goverbs/goverbs/integration/guest"
	"github.com/goverbs/goverbs/internal/rdmatest"
)

var supportedKernels = []string{"6.12", "6.1"}

type driver struct {
	pattern string
	timeout time.Duration
	race    bool
	echo    io.Writer

	module, root string // the main module's path and folder
	work         string // a temporary folder
	commands     string // where cmd/* is, once built
	packages     map[string]pkg
	ledger       *ledger
}

func main() {
	d := &driver{echo: io.Discard, packages: map[string]pkg{}}
	kernels := flag.String("kernel", strings.Join(supportedKernels, ","), "comma-separated kernel series or paths")
	verbose := flag.Bool("v", false, "print every test's output")
	flag.StringVar(&d.pattern, "run", "", "run only the tests that match `regexp`, as go test does")
	flag.DurationVar(&d.timeout, "timeout", 8*time.Minute, "time limit for each test binary")
	flag.BoolVar(&d.race, "race", false, "repeat the library's quick host tests under the race detector")
	flag.Parse()
	if *verbose {
		d.echo = os.Stdout
	}
	if err := d.run(strings.Split(*kernels, ","), flag.Args()); err != nil {
		fmt.Fprintln(os.Stderr, "testall:", err)
		os.Exit(2)
	}
	v := d.ledger.judge()
	d.report(v)
	if v.failed > 0 || v.passed == 0 {
		os.Exit(1)
	}
}

func (d *driver) run(kernelNames, patterns []string) (err error) {
	if d.timeout < time.Second {
		return fmt.Errorf("-timeout is %v, but must be at least 1s", d.timeout)
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	module, err := output(goCommand(ctx, "", false, "list", "-m", "-f", "{{.Path}} {{.Dir}}"))
	if err != nil {
		return err
	}
	d.module, d.root, _ = strings.Cut(module, " ")
	if err := d.findPackages(ctx, patterns); err != nil {
		return err
	}
	if d.work, err = os.MkdirTemp("", "testall-"); err != nil {
		return err
	}
	defer func() { err = errors.Join(err, os.RemoveAll(d.work)) }()

	var kernels []*guest.Kernel
	var releases []string
	absent := slices.Clone(supportedKernels)
	for _, name := range kernelNames {
		kernel, err := guest.FindKernel(ctx, name)
		if err != nil {
			return err
		}
		if slices.Contains(releases, kernel.Release()) {
			return fmt.Errorf("-kernel names %s twice", kernel.Release())
		}
		kernels, releases = append(kernels, kernel), append(releases, kernel.Release())
		absent = slices.DeleteFunc(absent, func(series string) bool { return rdmatest.InSeries(kernel.Release(), series) })
	}
	d.ledger = newLedger(releases, absent)

	if len(patterns) == 0 {
		if err := d.buildCommands(ctx); err != nil {
			return err
		}
	}
	if err := d.testOnHost(ctx, false, func(pkg) bool { return true }); err != nil {
		return err
	}
	if d.race {
		if err := d.testOnHost(ctx, true, d.cheapLibrary); err != nil {
			return err
		}
	}
	for todo := d.ledger.plan(); len(todo) > 0; todo = d.ledger.plan() {
		for _, kernel := range kernels {
			if err := d.testInGuest(ctx, kernel, todo); err != nil {
				return err
			}
		}
	}
	return ctx.Err()
}
