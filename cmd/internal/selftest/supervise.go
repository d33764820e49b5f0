package selftest

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"runtime"
	"runtime/debug"
	"strings"
	"time"

	"github.com/goverbs/goverbs/uverbs"
)

type outcome string

const (
	passed     outcome = "pass"
	failed     outcome = "fail"
	notOffered outcome = "not offered"
	// notTested is for what the device offers, but this machine cannot show.
	notTested outcome = "not tested"
)

// A verdict is how a check ended. Checks end early by panicking with one, which keeps them short.
type verdict struct {
	outcome outcome
	detail  string
	// stalled means that the check ran out of time.
	stalled bool
}

func end(o outcome, format string, args ...any) {
	panic(verdict{outcome: o, detail: fmt.Sprintf(format, args...)})
}

func failf(format string, args ...any) { end(failed, format, args...) }

func stallf(format string, args ...any) {
	panic(verdict{outcome: failed, detail: fmt.Sprintf(format, args...), stalled: true})
}

func ok(err error) {
	if err != nil {
		failf("%v", err)
	}
}

func must[T any](value T, err error) T {
	ok(err)
	return value
}

// offered is ok for a feature of which a device makes no claim until it is asked.
func offered(err error) {
	if errors.Is(err, errors.ErrUnsupported) {
		end(notOffered, "")
	}
	ok(err)
}

// supervise runs a check in a goroutine, which it abandons if that hangs in a call. Each check has
// the device open for itself, so one that is stuck holds no lock that the next will need.
func supervise(ctx context.Context, r *rig, check func(*rig)) verdict {
	r.ctx, r.watchdog = ctx, time.NewTimer(r.hangTimeout())
	defer r.watchdog.Stop()
	// The first verdict is the check's own, and the second adds the evidence gathered and any failure to close.
	verdicts := make(chan verdict, 2)
	go func() {
		defer close(verdicts)
		debug.SetPanicOnFault(true) // A provider that strays from its mappings ends only this check.
		v := r.attempt(func() {
			r.open()
			check(r)
		})
		verdicts <- v
		verdicts <- r.finish(v)
	}()
	for v := (verdict{}); ; {
		select {
		case next, more := <-verdicts:
			if !more {
				return v
			}
			v = next
		case <-ctx.Done():
			return verdict{outcome: notTested, detail: "interrupted"}
		case <-r.watchdog.C:
			return v.and(verdict{outcome: failed, detail: r.step() + ": a call has not returned", stalled: true})
		}
	}
}

// hangTimeout is longer than any wait that ends by itself, and leaves a driver time for its slow commands.
func (r *rig) hangTimeout() time.Duration { return r.timeout + max(r.timeout, time.Second) }

// and adds a later verdict, which counts only if it is a failure.
func (v verdict) and(later verdict) verdict {
	switch {
	case later.outcome != failed:
		return v
	case v.outcome != failed:
		return later
	}
	return verdict{outcome: failed, detail: v.detail + "; then, " + later.detail, stalled: v.stalled || later.stalled}
}

func (r *rig) attempt(f func()) (v verdict) {
	defer func() {
		switch p := recover().(type) {
		case nil:
		case verdict:
			v = p
		default:
			v = verdict{outcome: failed, detail: fmt.Sprintf("panic: %v, in %s", p, origin())}
		}
		if v.outcome == failed {
			v.detail = r.step() + ": " + v.detail
		}
	}()
	f()
	return verdict{outcome: passed, detail: r.note}
}

// origin names the innermost callers of a panic.
func origin() string {
	pcs := make([]uintptr, 16)
	frames := runtime.CallersFrames(pcs[:runtime.Callers(3, pcs)])
	var places []string
	for more := true; more && len(places) < 3; {
		var f runtime.Frame
		if f, more = frames.Next(); !strings.HasPrefix(f.Function, "runtime.") {
			places = append(places, fmt.Sprintf("%s (%s:%d)", filepath.Base(f.Function), filepath.Base(f.File), f.Line))
		}
	}
	return strings.Join(places, " from ")
}

func (r *rig) open() {
	r.startStep("opening the device")
	var err error
	if r.dev, err = uverbs.Open(r.info.Name); err != nil && !r.info.HasProvider {
		end(notTested, "%v", err)
	}
	ok(err)
	r.startStep("setting up")
}

// finish gathers what else bears on a failure, and closes everything.
func (r *rig) finish(v verdict) verdict {
	if r.dev == nil {
		return v
	}
	if v.outcome == failed {
		looked := r.attempt(func() {
			r.startStep("looking for the cause")
			v.detail += r.evidence()
		})
		v = v.and(looked)
	}
	return v.and(r.attempt(func() {
		r.startStep("closing")
		var errs []error
		for _, c := range r.closers {
			errs = append(errs, c.Close())
		}
		ok(errors.Join(append(errs, r.dev.Close())...))
	}))
}

// evidence describes the QPs' states, failures that have not been polled, and the device's events.
func (r *rig) evidence() (text string) {
	for _, e := range r.ends {
		if attr, err := e.qp.Query(); err == nil && attr.State != uverbs.StateRTS {
			text += fmt.Sprintf("; the %s's QP is in %s", e.name, attr.State)
		}
		if c := e.firstFailure(); c != nil {
			text += fmt.Sprintf("; the %s has %s", e.name, describe(c))
		}
	}
	ctx, cancel := context.WithTimeout(r.ctx, 10*time.Millisecond)
	defer cancel()
	for range 4 {
		event, err := r.dev.NextEvent(ctx)
		if err != nil {
			break
		}
		text += "; event: " + event.String()
	}
	return text
}
