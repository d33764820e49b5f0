package removal

import (
	"strings"
	"testing"

	"github.com/goverbs/goverbs/internal/fakedev"
	"github.com/goverbs/goverbs/internal/rdmatest"
	"github.com/goverbs/goverbs/uverbs"
)

// Soft-RoCE flushes at once, so it takes a fake adapter, which never does, to keep Drain waiting.
func TestDeviceGoesDuringDrain(t *testing.T) {
	rdmatest.NoLeaks(t)
	kernel := fakedev.New(fakedev.MLX5{})
	defer kernel.Install("mlx5-fake")()
	l, err := newLane("mlx5-fake", uverbs.QPConfig{})
	check(t, err)
	defer l.close()
	ended := make(chan error, 1)
	go func() { ended <- errorOf(l.qp.Drain(t.Context())) }()
	eventually(t, "Drain is waiting", func() bool { return strings.Contains(rdmatest.Stacks(), ").awaitQuiet(") })
	kernel.Lock()
	err = kernel.Unplug()
	kernel.Unlock()
	check(t, err)
	if err := await(t, "Drain", ended); err == nil || !removed.explains(err) {
		t.Errorf("the cause is not named: %v", err)
	}
}
