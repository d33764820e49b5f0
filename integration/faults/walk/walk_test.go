//go:build linux

package walk

import (
	"fmt"
	"maps"
	"regexp"
	"slices"
	"testing"
	"time"

	. "github.com/goverbs/goverbs/internal/testutil/errtest"
	"github.com/goverbs/goverbs/internal/testutil/fakedev"
	"github.com/goverbs/goverbs/internal/testutil/fakedev/efatest"
	"github.com/goverbs/goverbs/internal/testutil/fakedev/mlx5test"
	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
	"github.com/goverbs/goverbs/mad"
	"github.com/goverbs/goverbs/uverbs"
)

// A seed fixes each goroutine's choices only until it first meets another's doings, so a round
// that is repeated is alike but not the same.

// often is how many times each call must have succeeded, and have been refused.
const often = 3

func TestWalkOnSoftRoCE(t *testing.T) {
	rdmatest.Slow(t)
	rdmatest.NeedRace(t)
	rdmatest.NeedSoftRoCE(t)
	ground := wholeMachine(t)
	ground.calls["uverbs.PD.RegisterDMABuf"] = onlyRefusal
	if rdmatest.OnKernel("6.1") {
		ground.calls["uverbs.MR.Reregister"] = onlyRefusal
	}
	ground.length, ground.rounds, ground.share = 150, 1, 6*time.Minute
	walk(t, ground)
}

// The race detector is left to the fake adapters, which give it more processors and far more calls.
func TestWalkOnAnAdapter(t *testing.T) {
	adapter := rdmatest.Control(t, rdmatest.NeedDevice(t))
	rdmatest.Slow(t)
	ground := wholeMachine(t)
	if onEFA {
		ground.steps = slices.Concat(verbsSteps, dataSteps, machineSteps, valueSteps)
		for name := range ground.calls {
			if needsManager.MatchString(name) {
				delete(ground.calls, name)
			} else if notOnEFA.MatchString(name) {
				ground.calls[name] = onlyRefusal
			}
		}
		ground.calls["uverbs.SRQ.Close"] = onlySuccess // There is none that a QP could hold.
	}
	dmabuf, _ := rdmatest.NewDMABuf(t, dmabufSize)
	ground.dmabuf, ground.adapter = int(dmabuf.Fd()), &adapter
	ground.length, ground.rounds, ground.share = 50, 2, 2*time.Minute
	walk(t, ground)
}

var (
	needsManager = regexp.MustCompile(`^(rdmacm|rsocket|mad)\.`)
	notOnEFA     = regexp.MustCompile(`\.(NewSRQ|NewMW|NextEvent|Resize|Reregister|Connect|Drain|Attach|Detach|ReplyAddress|SRQ\.PostRecv|Limit|SetLimit|Bind|Unbind)$`)
)

// wholeMachine is every call, on the guest's first device.
func wholeMachine(t *testing.T) terrain {
	dev := Must(uverbs.Open(own.Device))
	defer dev.Close()
	Must(Must(dev.NewPD()).Alloc(1, uverbs.MRConfig{})) // mlx5_ib keeps a CQ from its first registration on, which is no leak.
	ground := terrain{
		devices: []string{own.Device, ""}, real: true, calls: exports(t),
		steps: slices.Concat(verbsSteps, dataSteps, machineSteps, managerSteps, socketSteps, madSteps, valueSteps),
	}
	if onRoCE {
		ground.self = mad.Addr{GID: ownIPv6, GIDIndex: Must(dev.SelectGID(uverbs.GIDQuery{Addr: ownIPv6})).Index}
	} else {
		ground.self = mad.Addr{LID: Must(dev.Port(1)).LID, GID: Must(dev.GID(1, 0)).Addr}
	}
	return ground
}

func TestWalkOnAFakeMLX5(t *testing.T) {
	mlx5test.Install(t, "mlx5-fake", fakedev.MLX5{})
	walkOnFake(t, "mlx5-fake", "PD.RegisterDMABuf", "CQ.Resize", "MW.Bind", "SRQ.PostRecv", "QP.Connect", "QP.Drain")
}

func TestWalkOnAFakeEFA(t *testing.T) {
	adapter := efatest.New(efatest.Full, 1)
	defer adapter.Install("efa-fake")()
	walkOnFake(t, "efa-fake")
	if err := adapter.Check(); err != nil {
		t.Error(err)
	}
}

func walkOnFake(t *testing.T, device string, itsOwn ...string) {
	calls := map[string]outcomes{}
	for _, name := range append(itsOwn, "QP.Activate", "QP.Modify", "QP.Recover", "QP.PostSend", "QP.PostRecv", "CQ.Poll", "CQ.Wait") {
		calls["uverbs."+name] = either
	}
	walk(t, terrain{
		devices: []string{device}, length: 500, steps: slices.Concat(verbsSteps, dataSteps), rounds: 5, share: 30 * time.Second,
		calls: calls,
	})
}

// terrain is where a walk goes.
type terrain struct {
	devices []string
	// real is set if the machine's own devices and routes may be used.
	real bool
	// self is the port's own address for MADs, and dmabuf is a dma-buf's file descriptor.
	self   mad.Addr
	dmabuf int
	// adapter is set if the device is an emulated one. In every other round it works later than its doorbells.
	adapter *rdmatest.Adapter
	steps   []step
	// calls names those that must be walked, with the least of each outcome.
	calls map[string]outcomes
	// length is how many steps each goroutine takes in a round.
	length, rounds int
	share          time.Duration
}

func walk(t *testing.T, ground terrain) {
	counts := &tally{calls: map[string]outcomes{}, figures: map[string]int{}}
	for round, random := range rdmatest.Rounds(t, ground.rounds, ground.share) {
		if ground.adapter != nil {
			ground.adapter.Delay(time.Duration(round%2) * 3 * time.Millisecond)
		}
		playRound(t, &ground, counts, fmt.Sprintf("the round of %s=%d", rdmatest.SeedVariable, round), random.Uint64(), nil)
	}
	// Rare outcomes are left to chance no longer: these rounds favour the steps that can give them.
	const mostExtraRounds = 50
	for extra := uint64(0); !t.Failed(); extra++ {
		rare := counts.rare(ground.calls)
		if len(rare) == 0 {
			break
		}
		if extra == mostExtraRounds {
			t.Fatalf("these need a step, or one that more often succeeds and fails: %v", rare)
		}
		t.Logf("one more round, for %v", rare)
		playRound(t, &ground, counts, fmt.Sprint("an extra round, for ", rare), extra, rare)
	}
	var total outcomes
	for _, name := range slices.Sorted(maps.Keys(counts.calls)) {
		total.succeeded += counts.calls[name].succeeded
		total.refused += counts.calls[name].refused
	}
	t.Logf("count: %d functions and methods", len(counts.calls))
	t.Logf("count: %d calls that succeeded", total.succeeded)
	t.Logf("count: %d calls that were refused", total.refused)
	for _, name := range slices.Sorted(maps.Keys(counts.figures)) {
		t.Logf("count: %d %s", counts.figures[name], name)
	}
	for _, name := range []string{checkedMessages, checkedTransfers, failedRequests} {
		if !t.Failed() && counts.figures[name] < often {
			t.Errorf("there were only %d %s", counts.figures[name], name)
		}
	}
}
