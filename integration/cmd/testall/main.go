// Testall runs the project's tests on the host, and then those that skipped
// in each guest. A skip that no guest makes good is a failure.
//
//	testall [flags] [PACKAGE...]
//
// With no packages it tests all, and the nested modules under integration/.
// GOVERBS_SOAK and GOVERBS_SEED reach the tests wherever they run.
package main

import (
	"cmp"
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/signal"
	"runtime"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
)

const module = "github.com/goverbs/goverbs"

type driver struct {
	pattern, profile                     string
	timeout, soak                        time.Duration
	short, race, matrix, counts, verbose bool
	lanes                                int

	root, work string   // the main module's directory, and a temporary one
	env        []string // what every test gets
	machines   []machine
	ledger     ledger
}

func main() {
	var d driver
	kernels := flag.String("kernel", allKernels, "comma-separated kernel series or paths")
	guests := flag.String("guest", allGuests, "comma-separated `kinds` of guest; they run on the first kernel, and the first kind runs the quick tests on the others")
	flag.BoolVar(&d.matrix, "matrix", false, "run every test in every kind of guest on every kernel")
	flag.BoolVar(&d.short, "short", false, "leave out slow tests, and those that need the race detector")
	flag.BoolVar(&d.verbose, "v", false, "print every test's output")
	flag.StringVar(&d.pattern, "run", "", "run only the tests that match `regexp`, as go test does")
	flag.DurationVar(&d.timeout, "timeout", 15*time.Minute, "time limit for each test binary, beyond the length of a soak")
	flag.BoolVar(&d.race, "race", false, "repeat the library's host tests, and the random walks, under the race detector")
	flag.IntVar(&d.lanes, "jobs", runtime.NumCPU()+1, "how many guests and host packages run at once")
	flag.StringVar(&d.profile, "cover", "", "measure coverage, and write the merged profile to `file`")
	flag.BoolVar(&d.counts, "counts", false, `print the tests' "count: " lines as a table`)
	flag.Parse()
	start := time.Now()
	v, err := d.run(*kernels, *guests, flag.Args())
	if err != nil {
		fmt.Fprintln(os.Stderr, "testall:", err)
		os.Exit(2)
	}
	d.report(v, time.Since(start))
	if v.failed > 0 || v.passed == 0 {
		os.Exit(1)
	}
}

func (d *driver) checkOptions() (err error) {
	seedText, soakText := cmp.Or(os.Getenv(rdmatest.SeedVariable), "1"), cmp.Or(os.Getenv(rdmatest.SoakVariable), "0")
	if seed, err := strconv.Atoi(seedText); err != nil || seed < 0 {
		return fmt.Errorf("%s is %q, but must be a number that is not negative", rdmatest.SeedVariable, seedText)
	}
	switch d.soak, err = time.ParseDuration(soakText); {
	case err != nil || d.soak < 0:
		return fmt.Errorf("%s is %q, but must be a length of time, such as 30m", rdmatest.SoakVariable, soakText)
	case d.timeout < time.Second:
		return fmt.Errorf("-timeout is %v, but must be at least 1s", d.timeout)
	case d.lanes < 1:
		return fmt.Errorf("-jobs is %d, but must be at least 1", d.lanes)
	}
	d.timeout += d.soak
	return nil
}

func (d *driver) run(kernels, guests string, patterns []string) (v verdict, err error) {
	if err := d.checkOptions(); err != nil {
		return v, err
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	if d.root, err = goOutput(ctx, "", "list", "-m", "-f", "{{.Dir}}", module); err != nil {
		return v, err
	}
	goroot, err := goOutput(ctx, "", "env", "GOROOT")
	if err != nil {
		return v, err
	}
	// A test built with -trimpath cannot find GOROOT by itself.
	d.env = []string{"GOROOT=" + goroot, rdmatest.SeedVariable + "=" + os.Getenv(rdmatest.SeedVariable)}
	packages, err := d.findPackages(ctx, patterns)
	if err != nil {
		return v, err
	}
	if d.machines, err = findMachines(ctx, strings.Split(kernels, ","), strings.Split(guests, ","), d.matrix); err != nil {
		return v, err
	}
	if d.work, err = os.MkdirTemp("", "testall-"); err != nil {
		return v, err
	}
	defer func() { err = errors.Join(err, os.RemoveAll(d.work)) }()
	if err := d.testEverywhere(ctx, packages); err != nil {
		return v, err
	}
	complete := !d.short && meetEveryNeed(d.machines)
	if d.profile != "" {
		err = d.finishCoverage(ctx, complete && len(patterns) == 0 && d.pattern == "")
	}
	return d.ledger.judge(complete), err
}
