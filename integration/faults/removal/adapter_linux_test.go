package removal

import (
	"context"
	"errors"
	"strings"
	"testing"
	"time"

	. "github.com/goverbs/goverbs/internal/testutil/errtest"
	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
	"github.com/goverbs/goverbs/rdmacm"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

// Only an adapter that is held keeps a flush waiting.
func TestDeviceGoesDuringDrainAndRecover(t *testing.T) {
	rdmatest.Slow(t)
	end := rdmatest.NeedDevice(t, rdmatest.MLX5RoCE)
	adapter := rdmatest.Control(t, end)
	adapter.Hold()
	calls, ended := []string{"Drain", "Recover"}, make(chan error, 2)
	for _, call := range calls {
		l, err := newQPState(end.Device, uverbs.QPConfig{})
		Check(t, err)
		defer l.close()
		self, err := l.qp.Endpoint()
		Check(t, errors.Join(err, l.qp.Connect(self, nil), ErrOf(l.qp.PostSend([]work.Send{{}}))))
		Check(t, l.qp.Modify(uverbs.QPAttr{State: uverbs.StateError}, uverbs.AttrState))
		go func() {
			if call == "Drain" {
				ended <- ErrOf(l.qp.Drain(t.Context()))
			} else {
				ended <- ErrOf(l.qp.Recover(t.Context()))
			}
		}()
	}
	eventually(t, "both are waiting", func() bool { return strings.Count(rdmatest.Stacks(), ").awaitFlush(") == len(calls) })
	adapter.Remove()
	for range calls {
		if err := await(t, "Drain or Recover", ended); err == nil || !removed.explains(err) {
			t.Errorf("the cause is not named: %v", err)
		}
	}
}

func TestAListenerWithShortWaitsLearnsOfAFatalError(t *testing.T) {
	rdmatest.Slow(t)
	end := rdmatest.NeedDevice(t, rdmatest.MLX5RoCE)
	adapter := rdmatest.Control(t, end)
	ln, err := rdmacm.ListenAddr(at(end.Addr, 0), nil)
	Check(t, err)
	defer ln.Close()
	adapter.Fatal()
	eventually(t, "Next fails", func() bool {
		ctx, cancel := context.WithTimeout(t.Context(), 100*time.Millisecond)
		defer cancel()
		_, err = ln.Next(ctx)
		return !errors.Is(err, context.DeadlineExceeded)
	})
	if !errors.Is(err, uverbs.ErrRemoved) {
		t.Errorf("got %v, want ErrRemoved", err)
	}
}

// The driver registers through a QP of its own, where the call waits until the fault is found.
func TestARegistrationThatMeetsAFatalErrorNamesIt(t *testing.T) {
	rdmatest.Slow(t)
	end := rdmatest.NeedDevice(t, rdmatest.MLX5)
	adapter := rdmatest.Control(t, end)
	dev, err := uverbs.Open(end.Device)
	Check(t, err)
	defer dev.Close()
	pd, err := dev.NewPD()
	Check(t, err)
	register := func() (*uverbs.MR, error) { return pd.Alloc(30000, uverbs.MRConfig{}) }
	mr, err := register()
	Check(t, err)
	Check(t, mr.Close()) // Its key is now in the driver's cache.
	adapter.Fatal()
	if _, err := register(); !errors.Is(err, uverbs.ErrRemoved) {
		t.Errorf("got %v, want ErrRemoved", err)
	}
}
