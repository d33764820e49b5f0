package main

import (
	"context"
	"errors"
	"regexp"
	"slices"
	"sync"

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

// testEverywhere runs the quick packages on the host, whose skips tell what the
// guests must run, and then the guests beside the rest of the host's work.
func (d *driver) testEverywhere(ctx context.Context, packages []pkg) error {
	if err := d.buildPrograms(ctx, packages); err != nil {
		return err
	}
	var quick, builds, long []task
	for _, p := range packages {
		if !slices.Contains(slowOnHost, p.name) {
			quick = append(quick, d.onHost(p))
		}
	}
	if err := runTasks(ctx, d.lanes, quick); err != nil {
		return err
	}

	var jobs []job
	for _, p := range packages {
		jobs = append(jobs, d.ledger.forGuests(p, !d.short)...)
	}
	for _, j := range jobs {
		builds = append(builds, func(ctx context.Context) error { return d.compile(ctx, j) })
	}
	if err := runTasks(ctx, d.lanes, builds); err != nil {
		return err
	}

	for _, m := range d.machines {
		long = append(long, func(ctx context.Context) error { return d.runInGuest(ctx, m, jobs) })
	}
	for _, name := range slowOnHost {
		if i := slices.IndexFunc(packages, func(p pkg) bool { return p.name == name }); i >= 0 {
			long = append(long, d.onHost(packages[i]))
		}
	}
	for _, p := range packages {
		// The walks on the fake adapters need no guest, so nothing else would run them under the detector.
		if d.race && (!notRaced.MatchString(p.name) || p.name == "integration/faults/walk") {
			long = append(long, func(ctx context.Context) error { return d.runOnHost(ctx, job{pkg: p, build: raced}) })
		}
	}
	return runTasks(ctx, d.lanes, long)
}

// onHost tests a package, and then without counters those of its tests that ask for that.
func (d *driver) onHost(p pkg) task {
	return func(ctx context.Context) error {
		err := d.runOnHost(ctx, job{pkg: p, build: usual})
		for _, j := range d.ledger.choose(p, plain, func(skips map[build]string) bool { return says(skips[usual], rdmatest.SkipCover) }) {
			err = errors.Join(err, d.runOnHost(ctx, j))
		}
		return err
	}
}

// runTasks starts tasks in order, with at most lanes running. The first error ends them all.
func runTasks(ctx context.Context, lanes int, tasks []task) error {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	var running sync.WaitGroup
	busy := make(chan struct{}, lanes)
	for _, run := range tasks {
		if busy <- struct{}{}; ctx.Err() != nil {
			break
		}
		running.Go(func() {
			if err := run(ctx); err != nil {
				cancel(err)
			}
			<-busy
		})
	}
	running.Wait()
	return context.Cause(ctx)
}
