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

	. "github.com/goverbs/goverbs/internal/testutil/errtest"
	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
	"github.com/goverbs/goverbs/uverbs"
)

const patience = 2 * time.Minute

// own is the guest's first device, and anyPort is where to listen on it.
var (
	own     = rdmatest.Device()
	anyPort = own.Addr.String() + ":0"
	onRoCE  = rdmatest.On(rdmatest.SoftRoCE, rdmatest.MLX5RoCE)
	onEFA   = rdmatest.On(rdmatest.EFA)
)

// A scene is one run of a scenario, each of whose steps is tried with no room, and then with one
// more at a time until it succeeds.
type scene struct {
	*testing.T
	*rand.Rand
	resource
	ctx             context.Context
	closers         []io.Closer
	steps, failures int
	// spare is what a failed attempt may seem to have left, since an open device or an earlier step owns it.
	spare rdmatest.Holdings
}

func sweepAll(t *testing.T, r resource, scenarios ...func(*scene)) {
	s := &scene{T: t, resource: r}
	for _, random := range rdmatest.Rounds(t, 1, 10*time.Second) {
		failures := s.failures
		for _, scenario := range scenarios {
			s.play(random, scenario)
		}
		if n := s.failures - failures; n < r.least {
			t.Errorf("only %d attempts failed, and %d should", n, r.least)
		}
	}
	t.Logf("count: %d steps swept", s.steps)
	t.Logf("count: %d clean failures", s.failures)
}

// registerOnce has mlx5_ib make the CQ that it keeps from its first registration on, which is no leak.
var registerOnce = sync.OnceValue(func() error {
	dev := Must(uverbs.Open(own.Device))
	Must(Must(dev.NewPD()).Alloc(1, uverbs.MRConfig{}))
	return dev.Close()
})

func (s *scene) play(random *rand.Rand, scenario func(*scene)) {
	Check(s.T, registerOnce())
	before := rdmatest.Held(s)
	ctx, cancel := context.WithTimeout(s.Context(), patience)
	defer cancel()
	s.Rand, s.ctx, s.spare = random, ctx, rdmatest.Holdings{}
	if rdmatest.On(rdmatest.MLX5, rdmatest.MLX5RoCE) { // An open device keeps a page of doorbells for its next QP.
		s.spare["mappings of a device"] = 1
	}
	defer s.closeAll()
	scenario(s)
	s.closeAll()
	before.WantRestored(s)
}

// closeAll closes what the steps made, with no room at all.
func (s *scene) closeAll() {
	defer s.squeeze(s.T, 0)()
	for _, c := range slices.Backward(s.closers) {
		if err := c.Close(); err != nil {
			s.Errorf("closing a %T: %v", c, err)
		}
	}
	s.closers = nil
}

// tight runs a function under the attempt's limit.
type tight func(func() error) error

// errWaited is from an attempt that waited, as it should, until the limit was lifted.
var errWaited = errors.New("it waited for room")

// sweep repeats an attempt until it succeeds. One that fails must have undone its own preparations.
func (s *scene) sweep(name string, attempt func(tight) error) {
	s.Helper()
	s.steps++
	const mostRoom = 64
	before := rdmatest.Held(s)
	for name, n := range s.spare {
		before[name] += n
	}
	for room := range mostRoom {
		err := attempt(func(f func() error) error {
			defer s.squeeze(s.T, room)()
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

func (s *scene) do(name string, f func() error) {
	s.Helper()
	s.sweep(name, func(tightly tight) error { return tightly(f) })
}

// create sweeps a call that makes something, which is closed at the end.
func create[T io.Closer](s *scene, name string, f func() (T, error)) (made T) {
	s.Helper()
	s.do(name, func() (err error) {
		if made, err = f(); err != nil && !reflect.ValueOf(made).IsNil() {
			s.Errorf("%s returned an object with its error, %v", name, err)
		}
		return err
	})
	return keep(s, made)
}

func keep[T io.Closer](s *scene, made T) T {
	s.closers = append(s.closers, made)
	return made
}

// ask sweeps a question, whose answer must be the one that it gets with no limit.
func ask[T any](s *scene, name string, f func() (T, error)) (answer T) {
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

func (s *scene) noise(size int) []byte {
	b := make([]byte, size)
	Must(rand.NewChaCha8([32]byte{byte(s.Int()), byte(s.Int())}).Read(b))
	return b
}

// background starts f, and returns a function that waits for its results.
func background[T any](f func() (T, error)) func() (T, error) {
	var v T
	var err error
	done := make(chan struct{})
	go func() {
		defer close(done)
		v, err = f()
	}()
	return func() (T, error) {
		<-done
		return v, err
	}
}
