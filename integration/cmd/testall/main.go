// Testall runs the project's tests on the host, and then those that skipped
// in a guest for each kernel. A skip that no guest makes good is a failure.
//
//	testall [flags] [PACKAGE...]
//
// With no packages it tests all, and the nested modules under integration/.
// GOVERBS_SOAK and GOVERBS_SEED reach the tests wherever they run.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"os/signal"
	"path/filepath"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/goverbs/goverbs/integration/guest"
	"github.com/goverbs/goverbs/internal/rdmatest"
)

var supportedKernels = []string{"6.12", "6.1"}

type driver struct {
	pattern    string
	timeout    time.Duration
	race       bool
	lanes      int
	profile    string // where the merged coverage goes; empty for no coverage
	showCounts bool
	echo       io.Writer

	module, root string // the main module's path and folder
	goroot       string // which a test built with -trimpath cannot find by itself
	work         string // a temporary folder
	packages     map[string]pkg
	whole        bool // no packages were named
	kernels      []*guest.Kernel
	kernelNames  []string // by which a test finds them, from any folder

	mu       sync.Mutex // guards these three while tests run
	ledger   *ledger
	coverage coverage
	made     map[string]func() error
}

func main() {
	d := &driver{echo: io.Discard, packages: map[string]pkg{}, made: map[string]func() error{}}
	kernels := flag.String("kernel", strings.Join(supportedKernels, ","), "comma-separated kernel series or paths")
	verbose := flag.Bool("v", false, "print every test's output")
	flag.StringVar(&d.pattern, "run", "", "run only the tests that match `regexp`, as go test does")
	flag.DurationVar(&d.timeout, "timeout", 15*time.Minute, "time limit for each test binary, beyond the length of a soak")
	flag.BoolVar(&d.race, "race", false, "repeat the library's host tests, and the random walks, under the race detector")
	flag.IntVar(&d.lanes, "jobs", runtime.NumCPU()+1, "how many guests and slow packages run at once")
	flag.StringVar(&d.profile, "cover", "", "measure coverage, and write the merged profile to `file`")
	flag.BoolVar(&d.showCounts, "counts", false, `print the tests' "count: " lines as a table`)
	flag.Parse()
	if *verbose {
		d.echo = os.Stdout
	}
	start := time.Now()
	if err := d.run(strings.Split(*kernels, ","), flag.Args()); err != nil {
		fmt.Fprintln(os.Stderr, "testall:", err)
		os.Exit(2)
	}
	v := d.ledger.judge()
	d.report(v, time.Since(start))
	if v.failed > 0 || v.passed == 0 {
		os.Exit(1)
	}
}

// checkOptions also lengthens the time limit for a soak.
func (d *driver) checkOptions() error {
	if d.timeout < time.Second {
		return fmt.Errorf("-timeout is %v, but must be at least 1s", d.timeout)
	}
	if d.lanes < 1 {
		return fmt.Errorf("-jobs is %d, but must be at least 1", d.lanes)
	}
	if text := os.Getenv(rdmatest.SeedVariable); text != "" {
		if seed, err := strconv.Atoi(text); err != nil || seed < 0 {
			return fmt.Errorf("%s is %q, but must be a number that is not negative", rdmatest.SeedVariable, text)
		}
	}
	if text := os.Getenv(rdmatest.SoakVariable); text != "" {
		length, err := time.ParseDuration(text)
		if err != nil || length < 0 {
			return fmt.Errorf("%s is %q, but must be a length of time, such as 30m", rdmatest.SoakVariable, text)
		}
		d.timeout += length
	}
	return nil
}

func (d *driver) run(kernelNames, patterns []string) (err error) {
	if err := d.checkOptions(); err != nil {
		return err
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	module, err := output(goCommand(ctx, "", "list", "-m", "-f", "{{.Path}} {{.Dir}}"))
	if err != nil {
		return err
	}
	d.module, d.root, _ = strings.Cut(module, " ")
	if d.goroot, err = output(goCommand(ctx, "", "env", "GOROOT")); err != nil {
		return err
	}
	d.whole = len(patterns) == 0
	if err := d.findPackages(ctx, patterns); err != nil {
		return err
	}
	if d.work, err = os.MkdirTemp("", "testall-"); err != nil {
		return err
	}
	defer func() { err = errors.Join(err, os.RemoveAll(d.work)) }()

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
		d.kernels, releases = append(d.kernels, kernel), append(releases, kernel.Release())
		if isPath := strings.Trim(name, "0123456789.") != ""; isPath {
			if name, err = filepath.Abs(name); err != nil {
				return err
			}
		}
		d.kernelNames = append(d.kernelNames, name)
		absent = slices.DeleteFunc(absent, func(series string) bool { return rdmatest.InSeries(kernel.Release(), series) })
	}
	d.ledger = newLedger(releases, absent)
	d.ledger.covered = d.counts(usual)

	if err := d.testEverywhere(ctx); err != nil || !d.counts(usual) {
		return err
	}
	// Less than every test, or no kernel with siw, cannot be held to the floor.
	return d.finishCoverage(ctx, d.whole && d.pattern == "" && !slices.Contains(absent, rdmatest.SIWKernel))
}
