// Testall runs the project's tests on the host, and then in each guest those that skipped.
// A test must fail nowhere, and pass somewhere unless -short, -guest or -kernel leaves it out.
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
	"os"
	"os/signal"
	"runtime"
	"sync"
	"syscall"
	"time"

	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
)

const module, allKernels, allGuests = "github.com/goverbs/goverbs", "6.12,6.1", "rxe,mlx5,mlx5-roce,efa"

var (
	kernels  = flag.String("kernel", allKernels, "comma-separated kernel series or paths")
	guests   = flag.String("guest", allGuests, "comma-separated `kinds` of guest; they run on the first kernel, and the first kind runs the quick tests on the others")
	matrix   = flag.Bool("matrix", false, "run every test in every kind of guest on every kernel")
	short    = flag.Bool("short", false, "leave out slow tests, and those that need the race detector")
	verbose  = flag.Bool("v", false, "print every test's output")
	pattern  = flag.String("run", "", "run only the tests that match `regexp`, as go test does")
	timeout  = flag.Duration("timeout", 15*time.Minute, "time limit for each test binary, beyond the length of a soak; it then dumps its goroutines")
	race     = flag.Bool("race", false, "repeat the library's host tests, and the random walks, under the race detector")
	parallel = flag.Int("jobs", runtime.NumCPU()+1, "how many guests and host packages run at once; a guest has 2 GiB")
	profile  = flag.String("cover", "", "measure coverage, and write the merged profile to `file`")
	counts   = flag.Bool("counts", false, `print a table of the lines that tests log as "count: N WHAT"`)
)

type driver struct {
	root, work string   // the main module's directory, and a temporary one
	env        []string // what every test gets
	soak       time.Duration
	machines   []machine
	mu         sync.Mutex // guards results
	results    []result
}

func (d *driver) add(results ...result) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.results = append(d.results, results...)
}

func main() {
	flag.Parse()
	var d driver
	start := time.Now()
	v, err := d.run(flag.Args())
	if err != nil {
		fmt.Fprintln(os.Stderr, "testall:", err)
		os.Exit(2)
	}
	report(d.results, v, time.Since(start))
	if v.failed > 0 || v.passed == 0 {
		os.Exit(1)
	}
}

func (d *driver) run(patterns []string) (v verdict, err error) {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	if _, d.soak, err = rdmatest.SoakSettings(); err != nil {
		return v, err
	} else if *timeout < time.Second || *parallel < 1 {
		return v, fmt.Errorf("-timeout is %v and -jobs is %d, but they must be at least 1s and 1", *timeout, *parallel)
	}
	if d.root, err = goOutput(ctx, "", "list", "-m", "-f", "{{.Dir}}", module); err != nil {
		return v, err
	}
	packages, err := d.findPackages(ctx, patterns)
	if err != nil {
		return v, err
	}
	if err = d.findMachines(ctx); err != nil {
		return v, err
	}
	if d.work, err = os.MkdirTemp("", "testall-"); err != nil {
		return v, err
	}
	defer func() { err = errors.Join(err, os.RemoveAll(d.work)) }()
	complete := !*short && meetEveryNeed(d.machines)
	if err = d.runPlan(ctx, packages); err == nil && *profile != "" {
		err = d.finishCoverage(ctx, complete && len(patterns) == 0 && *pattern == "")
	}
	return judge(d.results, complete), err
}
