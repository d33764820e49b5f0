//go:build linux

package shortage

import (
	"context"
	"errors"
	"io"
	"math/rand/v2"
	"reflect"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/goverbs/goverbs/internal/testutil/cmtest"
	. "github.com/goverbs/goverbs/internal/testutil/errtest"
	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
	"github.com/goverbs/goverbs/uverbs"
)

const hangTimeout = 2 * time.Minute

// own is the guest's first device, and anyPort is where to listen on it.
var (
	own     = rdmatest.Device()
	anyPort = own.Addr.String() + ":0"
	onRoCE  = rdmatest.On(rdmatest.SoftRoCE, rdmatest.MLX5RoCE)
	onEFA   = rdmatest.On(rdmatest.EFA)
)

// A sweeper runs scenarios. It tries each step with none of a resource to spare, and then with one
// unit more at a time, until the step succeeds.
type sweeper struct {
	*testing.T
	*rand.Rand
	resource
	ctx             context.Context
	closers         []io.Closer
	steps, failures int
	// notLeaked is what a failed attempt may leave behind, because an open device or an earlier step owns it.
	notLeaked rdmatest.Holdings
}

func sweepAll(t *testing.T, r resource, scenarios ...func(*sweeper)) {
	s := &sweeper{T: t, resource: r}
	for _, random := range rdmatest.Rounds(t, 1, 10*time.Second) {
		failures := s.failures
		for _, scenario := range scenarios {
			s.runScenario(random, scenario)
		}
		if n := s.failures - failures; n < r.minFailures {
			t.Errorf("only %d attempts failed, and %d should", n, r.minFailures)
		}
	}
	t.Logf("count: %d steps swept", s.steps)
	t.Logf("count: %d clean failures", s.failures)
}

var warmUp sync.Once

func (s *sweeper) runScenario(random *rand.Rand, scenario func(*sweeper)) {
	warmUp.Do(func() { cmtest.WarmUp(s, own.Device) })
	before := rdmatest.Held(s)
	ctx, cancel := context.WithTimeout(s.Context(), hangTimeout)
	defer cancel()
	s.Rand, s.ctx, s.notLeaked = random, ctx, rdmatest.Holdings{}
	if rdmatest.On(rdmatest.MLX5, rdmatest.MLX5RoCE) { // An open device keeps a page of doorbells for its next QP.
		s.notLeaked["mappings of a device"] = 1
	}
	defer s.closeAll()
	scenario(s)
	s.closeAll()
	before.WantRestored(s)
}

// closeAll closes what the steps made, with no room at all.
func (s *sweeper) closeAll() {
	defer s.restrict(s.T, 0)()
	for _, c := range slices.Backward(s.closers) {
		if err := c.Close(); err != nil {
			s.Errorf("closing a %T: %v", c, err)
		}
	}
	s.closers = nil
}

// A limiter runs a function under the attempt's limit.
type limiter func(func() error) error

// errWaited is from an attempt that waited, as it should, until the limit was lifted.
var errWaited = errors.New("it waited for room")

// sweep repeats an attempt until it succeeds. One that fails must have undone its own preparations.
func (s *sweeper) sweep(name string, attempt func(limiter) error) {
	s.Helper()
	s.steps++
	const mostRoom = 64
	before := rdmatest.Held(s)
	for name, n := range s.notLeaked {
		before[name] += n
	}
	for room := range mostRoom {
		err := attempt(func(f func() error) error {
			defer s.restrict(s.T, room)()
			return f()
		})
		if err == nil {
			return
		}
		s.failures++
		if errors.Is(err, errWaited) {
			before.WantRestored(s)
			continue
		}
		if !slices.ContainsFunc(s.errnos, func(errno syscall.Errno) bool { return errors.Is(err, errno) }) || !strings.Contains(err.Error(), s.words) {
			s.Errorf("%s, with room for %d: %q should match %q and say %q", name, room, err, s.errnos, s.words)
		}
		for _, wrong := range []error{uverbs.ErrNoDevice, uverbs.ErrNoGID, uverbs.ErrRemoved, uverbs.ErrInvalid, errors.ErrUnsupported} {
			if errors.Is(err, wrong) {
				s.Errorf("%s, with room for %d: %q matches %q", name, room, err, wrong)
			}
		}
		before.WantRestored(s)
	}
	s.Fatalf("%s fails even with room for %d", name, mostRoom)
}

func (s *sweeper) do(name string, f func() error) {
	s.Helper()
	s.sweep(name, func(underLimit limiter) error { return underLimit(f) })
}

// create sweeps a call that makes something, which is closed at the end.
func create[T io.Closer](s *sweeper, name string, f func() (T, error)) (made T) {
	s.Helper()
	s.do(name, func() (err error) {
		if made, err = f(); err != nil && !reflect.ValueOf(made).IsNil() {
			s.Errorf("%s returned an object with its error, %v", name, err)
		}
		return err
	})
	return keep(s, made)
}

func keep[T io.Closer](s *sweeper, made T) T {
	s.closers = append(s.closers, made)
	return made
}

// query sweeps a call that only reads. Its result must be the same as with no limit.
func query[T any](s *sweeper, name string, f func() (T, error)) (answer T) {
	s.Helper()
	s.do(name, func() (err error) {
		answer, err = f()
		return err
	})
	right, err := f()
	Check(s.T, err)
	if !reflect.DeepEqual(answer, right) {
		s.Errorf("%s answered\n%+v\nand the right answer is\n%+v", name, answer, right)
	}
	return answer
}

func (s *sweeper) randomBytes(size int) []byte {
	b := make([]byte, size)
	Must(rand.NewChaCha8([32]byte{byte(s.Int()), byte(s.Int())}).Read(b))
	return b
}
