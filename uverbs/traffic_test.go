//go:build linux

package uverbs_test

import (
	"testing"
	"time"

	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
)

// traffic runs the main tests of the data path. Each skips where it does not apply.
func traffic(t *testing.T) {
	t.Run("Send", TestSend)
	t.Run("Write", TestWrite)
	t.Run("ScatterGather", TestScatterGather)
	t.Run("Read", TestRead)
	t.Run("Atomics", TestAtomics)
	t.Run("Fence", TestFenceHoldsASendUntilAReadHasLanded)
	t.Run("UnsignaledSends", TestUnsignaledSends)
	t.Run("RingsWrapWithBatches", TestRingsWrapWithBatches)
	t.Run("Datagrams", TestDatagramsAndReplies)
	t.Run("FailedCompletions", TestFailedCompletions)
	t.Run("WindowOfType1", TestWindowOfType1)
	t.Run("EachCompletionGoesToOneWaiter", TestEachCompletionGoesToOneWaiter)
	t.Run("SRDInAnyOrder", TestSRDInAnyOrder)
	t.Run("SRDFailures", TestSRDFailures)
}

func TestBetweenTwoDevices(t *testing.T) {
	rdmatest.NeedDevice(t, rdmatest.MLX5, rdmatest.MLX5RoCE, rdmatest.EFA)
	near, far := rdmatest.NeedPair(t)
	useSubjects(t, near, far)
	traffic(t)
}

// An emulated adapter usually works within the doorbell, so that a completion is there at once. Hardware never does.
func TestLateCompletions(t *testing.T) {
	adapter := rdmatest.Control(t, rdmatest.NeedDevice(t))
	rdmatest.Slow(t)
	adapter.Delay(time.Millisecond)
	traffic(t)
	t.Run("InlineLimit", TestInlineLimit)
	t.Run("WindowOfType2", TestWindowOfType2)
	t.Run("SRQ", TestSRQ)
	t.Run("DrainWithAnSRQ", TestDrainWithAnSRQAndASharedCQ)
	t.Run("DrainBesideAWaiter", TestDrainBesideAWaiter)
	t.Run("APollerCannotStrandAWaiter", TestAPollerCannotStrandAWaiter)
	t.Run("Resize", TestResizeKeepsCompletions)
	t.Run("Reconnect", TestReconnectAfterReset)
	t.Run("CloseOvertakesABinding", TestCloseOvertakesABinding)
}
