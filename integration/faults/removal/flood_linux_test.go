package removal

import (
	"context"
	"errors"
	"os"
	"runtime"
	"testing"

	. "github.com/goverbs/goverbs/internal/testutil/errtest"
	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
	"github.com/goverbs/goverbs/mad"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

// Nothing has the deleted device open, so this tests the guest: without its madfix module, the kernel
// warns from rxe_post_recv in about one round of five, as it rarely would in any test that deletes a device.
func TestDeletionWhileMADsArrive(t *testing.T) {
	rdmatest.Slow(t)
	rdmatest.NeedKernel(t, "6.12") // 6.1 has the race too, but says nothing.
	// An earlier test may have unloaded the module. Each device that it has amended holds a reference.
	if holders, err := os.ReadFile("/sys/module/madfix/refcnt"); err != nil || string(holders) == "0\n" {
		t.Fatalf("madfix has %q devices: %v", holders, err)
	}
	f := newFabric(t)
	// The kernel's handler of MADs must be interrupted half way, so it is made to yield to busy threads.
	const priority = "/sys/bus/workqueue/devices/ib-comp-unb-wq/nice"
	usual, err := os.ReadFile(priority)
	Check(t, err)
	Check(t, os.WriteFile(priority, []byte("19"), 0))
	defer func() { Check(t, os.WriteFile(priority, usual, 0)) }()

	ctx, stop := context.WithCancel(t.Context())
	defer stop()
	ended := f.flood(ctx, t)
	for range runtime.NumCPU() + 1 {
		go func() {
			for ctx.Err() == nil {
			}
		}()
	}
	for range rdmatest.Rounds(t, 10, 0) {
		eventually(t, "MADs arrive", func() bool { return messages(t, f.near, "cm_rx_msgs/rej") > 0 })
		f.delete(t, f.near)
		f.restore(t)
	}
	stop()
	if err := await(t, "the flood", ended); !errors.Is(err, context.Canceled) {
		t.Error(err)
	}
}

// flood sends rejections, which get no answer, to the near end's management QP as fast as it can, until ctx ends.
func (f fabric) flood(ctx context.Context, t *testing.T) <-chan error {
	const managementQP, managementKey, rejection = 1, 0x80010000, 0x12
	dev, gid, err := uverbs.OpenFor(f.far.Device, uverbs.GIDQuery{Addr: f.far.Addr})
	Check(t, err)
	t.Cleanup(func() { Check(t, dev.Close()) })
	pd, err := dev.NewPD()
	Check(t, err)
	cq, err := dev.NewCQ(uverbs.CQConfig{})
	Check(t, err)
	qp, err := pd.NewQP(uverbs.QPConfig{Transport: uverbs.UD, SendCQ: cq, QKey: managementKey, MaxInline: mad.Size})
	Check(t, err)
	Check(t, qp.Activate())
	ah, err := pd.NewAH(uverbs.Address{GID: f.near.Addr, Source: gid})
	Check(t, err)
	data := make([]byte, mad.Size)
	copy(data, []byte{0: 1, 1: 7, 2: 2, 3: 3, 17: rejection}) // Versions 1 and 2 of the base and of class 7, and a send.
	send := []work.Send{{Inline: data, To: ah.Dest(managementQP, managementKey)}}
	ended := make(chan error, 1)
	go func() {
		ended <- repeat(func() error {
			if _, err := qp.PostSend(send); err != nil {
				return err
			}
			var done [1]work.Completion
			_, err := cq.Wait(ctx, done[:])
			return errors.Join(err, ctx.Err())
		})
	}()
	return ended
}
