//go:build linux

package mlx5_test

import (
	"testing"

	"github.com/goverbs/goverbs/internal/abi"
	. "github.com/goverbs/goverbs/internal/testutil/errtest"
	"github.com/goverbs/goverbs/internal/testutil/fakedev/mlx5test"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

// The emulated adapter is slow to reuse a key, so here the kernel's answer is changed.
func TestAClosedWindowsKeyIsNotReusedUnderItsBinding(t *testing.T) {
	var reuse work.RKey
	r := newManual(t, func(cmd []byte) {
		if reuse != 0 {
			resp := mlx5test.Output[abi.AllocMWResp](cmd, abi.UVERBS_OBJECT_DEVICE, abi.UVERBS_METHOD_INVOKE_WRITE, abi.UVERBS_ATTR_CORE_OUT)
			resp.RKey, reuse = uint32(reuse), 0
		}
	})
	a, mw := r.newLoop(uverbs.QPConfig{}), Must(r.pd.NewMW(uverbs.MWType1))
	binding := Must(mw.Bind(r.mr, 0, 64, uverbs.RemoteWrite))
	a.send(work.Send{ID: 1, Op: work.Bind, Binding: binding})
	check(mw.Close())
	inherits := func() bool {
		reuse = binding.Remote.Key
		return Must(Must(r.pd.NewMW(uverbs.MWType1)).Unbind()).Remote.Key>>8 == binding.Remote.Key>>8
	}
	if inherits() {
		t.Error("a new window has the key that the binding names")
	}
	finishSends(a.adapter())
	a.expect(1, work.Success)
	if !inherits() {
		t.Error("the key is still avoided after the binding has completed")
	}
}
