package main

import (
	"context"
	"maps"
	"regexp"
	"slices"
	"sync"

	"github.com/goverbs/goverbs/integration/guest"
)

// slowOnHost lists, longest first, the packages that take long on the host and
// leave nothing for the guests, which therefore need not wait for them.
var slowOnHost = []string{
	"integration/faults/link", "integration/release", "integration/arm64", "integration/guest", "integration/internal/vendors",
	"integration/cmd/fuzz",
}

// notRaced matches the packages that -race leaves out. The tests of internal/abi only run the C compiler.
var notRaced = regexp.MustCompile(`^(cmd|integration|internal/abi)(/|$)`)

// racedOnHost reports whether -race repeats a package. The walks on the fake adapters need no
// guest, so nothing else would run them under the detector.
func racedOnHost(name string) bool {
	return !notRaced.MatchString(name) || name == "integration/faults/walk"
}

// A task is work that keeps about one CPU busy.
type task func(context.Context) error

// testEverywhere runs the quick packages on the host, whose skips tell what the
// guests must run, and then the guests beside the rest of the host's work.
func (d *driver) testEverywhere(ctx context.Context) error {
	if d.whole {
		if err := d.buildCommands(ctx); err != nil {
			return err
		}
	}
	var quick, library []pkg
	for _, path := range slices.Sorted(maps.Keys(d.packages)) {
		name := d.short(path)
		if !slices.Contains(slowOnHost, name) {
			quick = append(quick, d.packages[path])
		}
		if d.race && racedOnHost(name) {
			library = append(library, d.packages[path])
		}
	}
	if err := d.testOnHost(ctx, usual, d.pattern, quick...); err != nil {
		return err
	}

	var tasks []task
	for _, kernel := range d.kernels {
		tasks = append(tasks, func(ctx context.Context) error { return d.settleGuest(ctx, kernel) })
	}
	guests := slices.Clone(tasks)
	for _, name := range slowOnHost {
		if p, ok := d.packages[d.module+"/"+name]; ok {
			tasks = append(tasks, func(ctx context.Context) error {
				if err := d.testOnHost(ctx, usual, d.pattern, p); err != nil {
					return err
				}
				return d.settleHost(ctx)
			})
		}
	}
	tasks = append(tasks, func(ctx context.Context) error { return d.testOnHost(ctx, raced, d.pattern, library...) }, d.settleHost)
	if err := runTasks(ctx, d.lanes, tasks); err != nil {
		return err
	}
	// This boots nothing, unless a test skipped after its guest had ended.
	return runTasks(ctx, d.lanes, guests)
}

func (d *driver) plan(kernel string) (todo map[place][]testID) {
	d.update(func(l *ledger) { todo = l.plan(kernel) })
	return todo
}

// settleGuest boots the kernel until nothing is left to run on it.
func (d *driver) settleGuest(ctx context.Context, kernel *guest.Kernel) error {
	for todo := d.plan(kernel.Release()); len(todo) > 0; todo = d.plan(kernel.Release()) {
		if err := d.testInGuest(ctx, kernel, todo); err != nil {
			return err
		}
	}
	return nil
}

// settleHost runs the tests that must run again on the host.
func (d *driver) settleHost(ctx context.Context) error {
	for where, ids := range d.plan("") {
		groups := byPackage(ids)
		for _, path := range slices.Sorted(maps.Keys(groups)) {
			if err := d.testOnHost(ctx, where.build, runPattern(groups[path], d.pattern), d.packages[path]); err != nil {
				return err
			}
		}
	}
	return nil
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

// update gives f the ledger to itself.
func (d *driver) update(f func(*ledger)) {
	d.mu.Lock()
	defer d.mu.Unlock()
	f(d.ledger)
}

func (d *driver) fail(id testID, where place, output string) {
	d.update(func(l *ledger) { l.fail(id, where, output) })
}

// once calls create for the first task that wants the file. The others wait, and get the same result.
func (d *driver) once(file string, create func() error) error {
	d.mu.Lock()
	if d.made[file] == nil {
		d.made[file] = sync.OnceValue(create)
	}
	result := d.made[file]
	d.mu.Unlock()
	return result()
}
