//go:build linux

package walk

import (
	"fmt"
	"maps"
	"regexp"
	"slices"
	"testing"
	"time"

	"github.com/goverbs/goverbs/internal/testutil/cmtest"
	. "github.com/goverbs/goverbs/internal/testutil/errtest"
	"github.com/goverbs/goverbs/internal/testutil/fakedev"
	"github.com/goverbs/goverbs/internal/testutil/fakedev/efatest"
	"github.com/goverbs/goverbs/internal/testutil/fakedev/mlx5test"
	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
	"github.com/goverbs/goverbs/mad"
	"github.com/goverbs/goverbs/uverbs"
)

// The goroutines race with each other, so the same seed gives a similar round but not the same one.

// minOutcomes is how many times each call must have succeeded, and have been refused.
const minOutcomes = 3

func TestWalkOnSoftRoCE(t *testing.T) {
	rdmatest.Slow(t)
	rdmatest.NeedRace(t)
	rdmatest.NeedSoftRoCE(t)
	cfg := wholeMachine(t)
	cfg.calls["uverbs.PD.RegisterDMABuf"] = onlyRefusal
	if rdmatest.OnKernel("6.1") {
		cfg.calls["uverbs.MR.Reregister"] = onlyRefusal
	}
	cfg.length, cfg.rounds, cfg.share = 150, 1, 6*time.Minute
	walk(t, cfg)
}

// The race detector is left to the fake adapters, which give it more processors and far more calls.
func TestWalkOnAnAdapter(t *testing.T) {
	adapter := rdmatest.Control(t, rdmatest.NeedDevice(t))
	rdmatest.Slow(t)
	cfg := wholeMachine(t)
	if onEFA {
		cfg.steps = slices.Concat(verbsSteps, dataSteps, machineSteps, valueSteps)
		for name := range cfg.calls {
			if needsCMOrMADs.MatchString(name) {
				delete(cfg.calls, name)
			} else if notOnEFA.MatchString(name) {
				cfg.calls[name] = onlyRefusal
			}
		}
		cfg.calls["uverbs.SRQ.Close"] = onlySuccess // EFA has no SRQ, so no QP can keep one from closing.
	}
	dmabuf, _ := rdmatest.NewDMABuf(t, dmabufSize)
	cfg.dmabuf, cfg.adapter = int(dmabuf.Fd()), &adapter
	cfg.length, cfg.rounds, cfg.share = 50, 2, 2*time.Minute
	walk(t, cfg)
}

var (
	needsCMOrMADs = regexp.MustCompile(`^(rdmacm|rsocket|mad)\.`)
	notOnEFA      = regexp.MustCompile(`\.(NewSRQ|NewMW|NextEvent|Resize|Reregister|Connect|Drain|Attach|Detach|ReplyAddress|SRQ\.(PostRecv|RecvOne)|QP\.(Send|Write|Read)(One|Inline)|Limit|SetLimit|Bind|Unbind)$`)
)

// wholeMachine is every call, on the guest's first device.
func wholeMachine(t *testing.T) walkConfig {
	dev := Must(uverbs.Open(own.Device))
	defer dev.Close()
	cmtest.WarmUp(t, own.Device)
	cfg := walkConfig{
		devices: []string{own.Device, ""}, real: true, calls: exports(t),
		steps: slices.Concat(verbsSteps, dataSteps, machineSteps, cmSteps, socketSteps, madSteps, valueSteps),
	}
	if !onEFA { // Only SRD can read and write without a connection.
		cfg.calls["uverbs.Sender.WriteOne"], cfg.calls["uverbs.Sender.ReadOne"] = onlyRefusal, onlyRefusal
	}
	if onRoCE {
		cfg.self = mad.Addr{GID: ownIPv6, GIDIndex: Must(dev.SelectGID(uverbs.GIDQuery{Addr: ownIPv6})).Index}
	} else {
		cfg.self = mad.Addr{LID: Must(dev.Port(1)).LID, GID: Must(dev.GID(1, 0)).Addr}
	}
	return cfg
}

func TestWalkOnAFakeMLX5(t *testing.T) {
	mlx5test.Install(t, "mlx5-fake", fakedev.MLX5{})
	walkOnFake(t, "mlx5-fake", "PD.RegisterDMABuf", "CQ.Resize", "MW.Bind", "SRQ.PostRecv", "SRQ.RecvOne", "QP.Connect", "QP.Drain",
		"QP.SendOne", "QP.SendInline", "QP.WriteOne", "QP.WriteInline", "QP.ReadOne")
}

func TestWalkOnAFakeEFA(t *testing.T) {
	adapter := efatest.New(efatest.Full, 1)
	defer adapter.Install("efa-fake")()
	walkOnFake(t, "efa-fake", "Sender.WriteOne", "Sender.ReadOne")
	if err := adapter.Check(); err != nil {
		t.Error(err)
	}
}

func walkOnFake(t *testing.T, device string, itsOwn ...string) {
	calls := map[string]outcomes{}
	for _, name := range append(itsOwn, "QP.Activate", "QP.Modify", "QP.Recover", "QP.PostSend", "QP.PostRecv", "QP.RecvOne",
		"Sender.SendOne", "Sender.SendInline", "CQ.Poll", "CQ.Wait") {
		calls["uverbs."+name] = either
	}
	walk(t, walkConfig{
		devices: []string{device}, length: 500, steps: slices.Concat(verbsSteps, dataSteps), rounds: 5, share: 30 * time.Second,
		calls: calls,
	})
}

// A walkConfig says which devices a walk uses, and which calls it must make.
type walkConfig struct {
	devices []string
	// real is set if the machine's own devices and routes may be used.
	real bool
	// self is the port's own address for MADs, and dmabuf is a dma-buf's file descriptor.
	self   mad.Addr
	dmabuf int
	// adapter is set if the device is an emulated one. In every other round it delays the work after each doorbell.
	adapter *rdmatest.Adapter
	steps   []step
	// calls names those that must be walked, with the least of each outcome.
	calls map[string]outcomes
	// length is how many steps each goroutine takes in a round.
	length, rounds int
	share          time.Duration
}

func walk(t *testing.T, cfg walkConfig) {
	counts := &tally{calls: map[string]outcomes{}, figures: map[string]int{}}
	for round, random := range rdmatest.Rounds(t, cfg.rounds, cfg.share) {
		if cfg.adapter != nil {
			cfg.adapter.Delay(time.Duration(round%2) * 3 * time.Millisecond)
		}
		runRound(t, &cfg, counts, fmt.Sprintf("the round of %s=%d", rdmatest.SeedVariable, round), random.Uint64(), nil)
	}
	// Extra rounds favour the steps that can give the outcomes that are still too rare.
	const maxExtraRounds = 50
	for extra := uint64(0); !t.Failed(); extra++ {
		rare := counts.rare(cfg.calls)
		if len(rare) == 0 {
			break
		}
		if extra == maxExtraRounds {
			t.Fatalf("these need a step, or one that more often succeeds and fails: %v", rare)
		}
		t.Logf("one more round, for %v", rare)
		runRound(t, &cfg, counts, fmt.Sprint("an extra round, for ", rare), extra, rare)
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
		if !t.Failed() && counts.figures[name] < minOutcomes {
			t.Errorf("there were only %d %s", counts.figures[name], name)
		}
	}
}
