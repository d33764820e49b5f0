package main

import (
	"cmp"
	"context"
	"fmt"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"

	"github.com/goverbs/goverbs/integration/guest"
	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
)

// slowOnHost lists, longest first, the packages that take long on the host and
// leave nothing for the guests, which therefore need not wait for them.
var slowOnHost = []string{
	"integration/faults/link", "integration/pyverbs", "integration/release", "integration/arm64", "integration/guest",
	"integration/internal/vendors", "integration/cmd/fuzz",
}

// notRaced matches the packages that -race leaves out. The tests of internal/abi only run the C compiler.
var notRaced = regexp.MustCompile(`^(cmd|integration|internal/abi)(/|$)`)

// A task is work that keeps about one CPU busy.
type task func(context.Context) error

// runPlan builds the programs, runs the host's tests, and boots each guest once for the tests that skipped.
func (d *driver) runPlan(ctx context.Context, packages []string) error {
	var first, second []task
	forGuests := make([][]job, len(packages))
	test := func(i int) task {
		return func(ctx context.Context) (err error) {
			jobs, err := hostThenGuests(packages[i], !*short, func(j job) ([]result, error) { return d.runOnHost(ctx, j) })
			if !slices.Contains(slowOnHost, packages[i]) {
				forGuests[i] = jobs
				for _, j := range jobs {
					err = cmp.Or(err, d.compile(ctx, j))
				}
			}
			return err
		}
	}
	for _, m := range d.machines {
		second = append(second, func(ctx context.Context) error { return d.runInGuest(ctx, m, slices.Concat(forGuests...)) })
	}
	for _, pkg := range slowOnHost {
		if i := slices.Index(packages, pkg); i >= 0 {
			second = append(second, test(i))
		}
	}
	for i, pkg := range packages {
		if !slices.Contains(slowOnHost, pkg) {
			first = append(first, test(i))
		}
		// The walks on the fake adapters need no guest, so nothing else would run them under the detector.
		if *race && (!notRaced.MatchString(pkg) || pkg == "integration/faults/walk") {
			second = append(second, func(ctx context.Context) error { _, err := d.runOnHost(ctx, job{pkg, raced, nil}); return err })
		}
	}
	if err := d.buildPrograms(ctx, packages); err != nil {
		return err
	}
	return runTasks(ctx, *parallel, first, second)
}

// hostThenGuests runs a package's tests on the host, and then without counters those that ask for that.
// It returns the jobs that run the rest in a guest.
func hostThenGuests(pkg string, withRace bool, runOnHost func(job) ([]result, error)) (jobs []job, err error) {
	all := job{pkg: pkg}
	results, err := runOnHost(all)
	jobs = slices.Concat(
		all.retry(results, usual, func(why string) bool { return !says(why, rdmatest.SkipRace) && !says(why, rdmatest.SkipCover) }),
		all.retry(results, raced, func(why string) bool { return withRace && says(why, rdmatest.SkipRace) }))
	for _, j := range all.retry(results, plain, func(why string) bool { return says(why, rdmatest.SkipCover) }) {
		results, err = runOnHost(j)
		jobs = append(jobs, j.retry(results, plain, func(string) bool { return true })...)
	}
	return jobs, err
}

// runTasks runs one stage after another, and a stage's tasks in order, up to limit at once. The first error ends them all.
func runTasks(ctx context.Context, limit int, stages ...[]task) error {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	var running sync.WaitGroup
	busy := make(chan struct{}, limit)
	for _, tasks := range stages {
		for _, run := range tasks {
			busy <- struct{}{}
			running.Go(func() {
				if ctx.Err() == nil {
					if err := run(ctx); err != nil {
						cancel(err)
					}
				}
				<-busy
			})
		}
		running.Wait()
	}
	return context.Cause(ctx)
}

var adapters = map[rdmatest.Kind][]guest.Adapter{
	rdmatest.SoftRoCE: nil,
	rdmatest.MLX5:     {guest.MLX5, guest.MLX5},
	rdmatest.MLX5RoCE: {guest.MLX5RoCE, guest.MLX5RoCE},
	rdmatest.EFA:      {guest.EFA, guest.EFA, guest.MLX5RoCE},
}

// A machine is a guest to boot.
type machine struct {
	name   string
	kind   rdmatest.Kind
	kernel *guest.Kernel
	short  bool // it runs only the quick tests
}

func (d *driver) findMachines(ctx context.Context) error {
	names := strings.Split(*kernels, ",")
	for i, name := range names {
		kernel, err := guest.FindKernel(ctx, name)
		if err == nil && strings.Trim(name, "0123456789.") != "" {
			names[i], err = filepath.Abs(name) // Tests run in other directories.
		}
		if err != nil {
			return err
		}
		for j, kind := range strings.Split(*guests, ",") {
			m := machine{kind + " " + filepath.Base(names[i]), rdmatest.Kind(kind), kernel, i > 0 && !*matrix}
			if _, ok := adapters[m.kind]; !ok {
				return fmt.Errorf("-guest names %q, which is not one of %s", kind, allGuests)
			} else if slices.ContainsFunc(d.machines, func(other machine) bool { return other.name == m.name }) {
				return fmt.Errorf("-guest and -kernel name %s twice", m.name)
			} else if j == 0 || !m.short {
				d.machines = append(d.machines, m)
			}
		}
	}
	d.env = append(d.env, rdmatest.KernelsEnv+"="+strings.Join(names, ","))
	return nil
}

// meetEveryNeed reports whether there is each kind of guest, and Soft-RoCE on each kernel.
func meetEveryNeed(machines []machine) bool {
	unmet := strings.Split(allGuests+","+allKernels, ",")
	for _, m := range machines {
		unmet = slices.DeleteFunc(unmet, func(need string) bool {
			return need == string(m.kind) || m.kind == rdmatest.SoftRoCE && rdmatest.InSeries(m.kernel.Release(), need)
		})
	}
	return len(unmet) == 0
}
