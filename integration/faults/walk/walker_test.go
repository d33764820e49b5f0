//go:build linux

package walk

import (
	"context"
	"math"
	"math/rand/v2"
	"runtime/debug"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"
)

// A step makes a call or a few.
type step struct {
	weight int
	do     func(*walker)
	// calls lists the calls that the step exercises, by the suffixes of their names.
	calls string
}

func (s step) makes(call string) bool {
	return slices.ContainsFunc(strings.Fields(s.calls), func(end string) bool { return strings.HasSuffix(call, end) })
}

// A walker takes one step. A careful one means to use the API rightly, though others may close or
// break its objects under it. A careless one gives some bad arguments.
type walker struct {
	*world
	*rand.Rand
	// misuseRate is zero for a careful walker. Otherwise one in so many arguments is odd or bad.
	misuseRate int
	// mustFail is why the next call must be refused, if it must.
	mustFail string
}

func (w *walker) take(do func(*walker)) {
	defer func() {
		if r := recover(); r != nil {
			w.fail("panic: %v\n%s", r, debug.Stack())
		}
	}()
	do(w)
}

// did judges a call's outcome, and reports whether it succeeded.
func (w *walker) did(call string, err error) bool {
	w.counts.call(call, err)
	if err == nil && w.mustFail != "" {
		w.fail("%s succeeded with %s", call, w.mustFail)
	} else if err != nil {
		if flaw := whyUnclear(call, err); flaw != "" {
			w.fail("%s gave an error that %s: %v", call, flaw, err)
		}
	}
	w.mustFail = ""
	return err == nil
}

// tried is like did, for a call that may succeed even with bad arguments.
func (w *walker) tried(call string, err error) bool {
	w.mustFail = ""
	return w.did(call, err)
}

// careful returns a walker for making what this step needs.
func (w *walker) careful() *walker { return &walker{world: w.world, Rand: w.Rand} }

// inBackground makes a call that may block until another step, or the end of the round, releases it. It
// must create nothing that keeps another object from closing.
func (w *walker) inBackground(call func(*walker)) { w.inBackgroundCounted(&w.waiters, call) }

func (w *walker) inBackgroundCounted(group *atomic.Int32, call func(*walker)) {
	other := &walker{world: w.world, Rand: rand.New(rand.NewPCG(w.Uint64(), 0)), mustFail: w.mustFail}
	w.mustFail = ""
	done := make(chan struct{})
	group.Add(1)
	go func() {
		defer group.Add(-1)
		defer close(done)
		other.take(call)
	}()
	select {
	case <-done:
	case <-time.After(w.callTime()):
	}
}

// callTime is about how long a call takes if nothing holds it up.
func (w *world) callTime() time.Duration {
	if w.real {
		return 20 * time.Millisecond
	}
	return 200 * time.Microsecond
}

func (w *walker) chance(oneIn int) bool { return w.IntN(oneIn) == 0 }
func (w *walker) careless() bool        { return w.misuseRate > 0 }
func (w *walker) misuses() bool         { return w.careless() && w.chance(w.misuseRate) }

func oneOf[T any](w *walker, values ...T) T { return values[w.IntN(len(values))] }

// mayBe returns the usual value, or an odd one that might be accepted.
func mayBe[T any](w *walker, usual T, odd ...T) T {
	if w.misuses() {
		return oneOf(w, odd...)
	}
	return usual
}

// orBad returns the good value, or one that must be refused.
func orBad[T any](w *walker, field string, good T, bad ...T) T {
	if w.misuses() {
		w.mustFail = "a bad " + field
		return oneOf(w, bad...)
	}
	return good
}

// number's bad values include some that would be good if they were cut to 32 bits.
func (w *walker) number(field string, good int) int {
	return orBad(w, field, good, -2, math.MinInt, -1<<32+1, 1<<48, 1<<48+1, math.MaxInt-1)
}

func (w *walker) duration(field string, good time.Duration) time.Duration {
	return orBad(w, field, good, -2, -time.Hour, math.MinInt64)
}

// context returns one that lasts as long as the given one, or that ends soon, or has ended.
func (w *walker) context(lasting context.Context) context.Context {
	if !w.misuses() {
		return lasting
	}
	ctx, cancel := context.WithTimeout(lasting, oneOf(w, -1, time.Microsecond, w.callTime()/10, w.callTime()))
	if w.chance(3) {
		cancel()
	}
	context.AfterFunc(w.ctx, cancel)
	return ctx
}

// An item is an object, with what the walk knows of it.
type item[T any] struct {
	v *T
	facts
}

// A lifetime is set to closed only once a Close has returned, so that any later call must be refused.
type lifetime struct {
	closed atomic.Bool
	parent *lifetime
}

func (l *lifetime) isClosed() bool { return l != nil && (l.closed.Load() || l.parent.isClosed()) }

type pool[T any] struct {
	mu    sync.Mutex
	items []*item[T]
}

func (p *pool[T]) add(it *item[T]) *item[T] {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.items = append(p.items, it)
	return it
}

// all includes those that have been closed.
func (p *pool[T]) all() []*item[T] {
	p.mu.Lock()
	defer p.mu.Unlock()
	return slices.Clip(p.items)
}

// find returns an open object that suits, or nil. A nil suits takes any.
func (p *pool[T]) find(w *walker, suits func(*item[T]) bool) *item[T] {
	all := p.all()
	for i, first := 0, w.IntN(len(all)+1); i < len(all); i++ {
		if it := all[(first+i)%len(all)]; !it.isClosed() && (suits == nil || suits(it)) {
			return it
		}
	}
	return nil
}

// pick is find, but makes an object if there is none and create is not nil. Misuse gives a nil or a
// zero object, or any that there has ever been.
func (p *pool[T]) pick(w *walker, suits func(*item[T]) bool, create func(*walker) *item[T]) (it *item[T]) {
	switch all := p.all(); {
	case !w.misuses():
		if it = p.find(w, suits); it == nil && create != nil {
			it = create(w.careful())
		}
	case len(all) > 0 && !w.chance(3):
		it = oneOf(w, all...)
	case w.chance(2):
		w.mustFail = "a zero object"
		return nilOrZero(new(T))
	}
	if it == nil {
		w.mustFail = "a nil object"
		return nilOrZero[T](nil)
	}
	if it.isClosed() {
		w.mustFail = "a closed object"
	}
	return it
}

func nilOrZero[T any](v *T) *item[T] {
	it := &item[T]{v: v}
	it.closed.Store(true)
	return it
}

// closeOne closes an object, sometimes from two goroutines at once.
func closeOne[T any](w *walker, call string, p *pool[T], closeIt func(*T) error) {
	it := p.pick(w, nil, nil)
	do := func(w *walker) {
		if w.tried(call, closeIt(it.v)) {
			it.closed.Store(true)
		}
	}
	if w.chance(4) {
		var both sync.WaitGroup
		both.Go(func() { w.careful().take(do) })
		defer both.Wait()
	}
	do(w)
}
