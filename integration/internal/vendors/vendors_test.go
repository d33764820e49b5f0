//go:build linux

package vendors

import (
	"context"
	"errors"
	goflag "flag"
	"fmt"
	"hash/fnv"
	"io/fs"
	"maps"
	"math/rand/v2"
	"os"
	"strings"
	"sync"
	"testing"

	"github.com/goverbs/goverbs/internal/testutil/fakedev"
	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
)

var seed = goflag.Uint64("seed", 1, "the seed of the scenarios")

// peerDir holds the C program, which is built once.
var peerDir string

var build = sync.OnceValues(func() (_ Library, err error) {
	if peerDir, err = os.MkdirTemp("", "peer"); err != nil {
		return Library{}, err
	}
	return Build(context.Background(), peerDir)
})

func TestMain(m *testing.M) {
	m.Run()
	_ = os.RemoveAll(peerDir)
}

func installed(t *testing.T) Library {
	rdmatest.NeedProgram(t, "cc")
	rdmatest.NeedProgram(t, "ibv_devinfo")
	l, err := build()
	if err != nil {
		t.Fatal(err)
	}
	return l
}

func newer(t *testing.T) Library {
	l, err := installed(t).Newer(t.Context(), os.Getenv(rdmatest.DownloadEnv) != "")
	if errors.Is(err, fs.ErrNotExist) {
		t.Skip("needs Debian 13's rdma-core, which make test-all downloads")
	} else if err != nil {
		t.Fatal(err)
	}
	return l
}

func newBareGenerator(model fakedev.Model) *generator {
	g := &generator{recording: &recording{model: model, cases: map[string]bool{}, readLengths: map[uint64]uint32{}}}
	switch m := model.(type) {
	case fakedev.MLX5:
		g.mlx5 = &m
	case fakedev.EFA:
		g.efa = &m
	}
	return g
}

// runInC has the C library run a scenario, whose seed depends on the test's name.
func runInC(t *testing.T, l Library, model fakedev.Model, s scenario) *recording {
	p, err := l.Start(t.Context(), model)
	if err != nil {
		t.Fatal(err)
	}
	defer p.Close()
	name := fnv.New64()
	_, _ = name.Write([]byte(t.Name()))
	g := newBareGenerator(model)
	g.t, g.Rand, g.version, g.quiet = t, rand.New(rand.NewPCG(*seed, name.Sum64())), l.Version, s.quiet
	// mlx5 has few stores even in a long run, and its doorbells are in write-combined pages.
	hide := s.quiet && g.efa != nil
	p.Trace = func(c fakedev.Caching) bool { return !hide || c != fakedev.WriteCombined }
	g.reference = newSide(&libraryVerbs{Process: p}, p.Kernel, hide)
	g.hidden = hide
	g.open()
	s.generate(g)
	g.closeAll()
	if err := g.pollBeforeClosing(t.Context(), l); err != nil {
		t.Fatal(err)
	}
	return g.recording
}

// pollBeforeClosing learns what the C library has purged. A second copy of it takes the same steps,
// but polls before it closes a QP. No store is traced, so it takes little time.
func (r *recording) pollBeforeClosing(ctx context.Context, l Library) error {
	steps := r.steps
	for len(steps) > 0 && steps[len(steps)-1].name != closeBeforePoll {
		steps = steps[:len(steps)-1]
	}
	if len(steps) == 0 {
		return nil
	}
	p, err := l.Start(ctx, r.model)
	if err != nil {
		return err
	}
	defer p.Close()
	s := newSide(&libraryVerbs{Process: p}, p.Kernel, false)
	s.pollsFirst = true
	for i, st := range steps {
		if strings.HasPrefix(st.name, "arm") { // An adapter that sees no doorbell raises no event.
			continue
		}
		events, err := s.take(st)
		if err != nil {
			return fmt.Errorf("under the C library, polling before each close, step %d, %s: %w", i, st.name, err)
		}
		if st.name == closeBeforePoll {
			st.unpurged = only(events, func(e event) bool { return e.class == completion })
		} else if st.qp != nil && !s.qps[st.qp.index].closed {
			qp := s.qps[st.qp.index].QP
			qp.Ring()
			s.fetchSends(qp)
		}
	}
	return nil
}

// A trial is some scenarios on one model.
type trial struct {
	name      string
	model     fakedev.Model
	scenarios []scenario
}

var mlx5Trials = []trial{
	{"InfiniBand", fakedev.MLX5{}, []scenario{shapes, sizes, failures, resizes, scatter, mixed, mixed, mixed, longRun}},
	{"RoCE", fakedev.MLX5{RoCE: true}, []scenario{noLabel, mixed, mixed, mixed}},
	{"InfiniBand-no-BlueFlame", fakedev.MLX5{NoBlueFlame: true}, []scenario{sizes, mixed}},
	{"RoCE-no-BlueFlame", fakedev.MLX5{RoCE: true, NoBlueFlame: true}, []scenario{mixed}},
}

// efaTrials has a model with writes only for a libefa that has them.
func efaTrials(l Library) []trial {
	return []trial{
		{"full", fakedev.EFA{Read: true, Write: releaseOf(l.Version) == debian13, Events: true}, []scenario{shapes, sizes, failures, oddRecvs, mixed, mixed, longRun}},
		{"reads", fakedev.EFA{Read: true}, []scenario{mixed}},
		{"plain", fakedev.EFA{}, []scenario{mixed}},
	}
}

// The providers do as the vendors' libraries do, but for the intended differences.
func TestMLX5(t *testing.T) {
	rdmatest.Slow(t)
	hold(t, installed(t), mlx5Trials)
}

func TestMLX5Newer(t *testing.T) {
	rdmatest.Slow(t)
	hold(t, newer(t), mlx5Trials)
}

func TestEFA(t *testing.T) {
	rdmatest.Slow(t)
	l := installed(t)
	hold(t, l, efaTrials(l))
}

func TestEFANewer(t *testing.T) {
	rdmatest.Slow(t)
	l := newer(t)
	hold(t, l, efaTrials(l))
}

// This is the quick tier's share of those.
func TestASample(t *testing.T) {
	l := installed(t)
	for _, trial := range []trial{mlx5Trials[0], efaTrials(l)[0]} {
		t.Run(trial.name, func(t *testing.T) {
			if err := runInC(t, l, trial.model, mixed).replay(map[string]int{}); err != nil {
				t.Fatalf("%s, -seed %d, %v", l, *seed, err)
			}
		})
	}
}

// The calls that post one request are the hottest, so each is compared a thousand times. So are
// PostSend and PostRecv with the same requests.
func TestLonePosts(t *testing.T) {
	l := installed(t)
	for name, model := range map[string]fakedev.MLX5{"mlx5": {}, "mlx5-no-BlueFlame": {NoBlueFlame: true}} {
		t.Run(name, func(t *testing.T) {
			postAlone(t, l, model, lonePosts, "SendOne", "SendInline", "WriteOne", "WriteInline", "ReadOne", "RecvOne")
		})
	}
	t.Run("mlx5-UD", func(t *testing.T) { postAlone(t, l, fakedev.MLX5{}, loneUD, "To.SendOne", "To.SendInline") })
	t.Run("EFA", func(t *testing.T) {
		postAlone(t, l, fakedev.EFA{Read: true}, lonePosts, "To.SendOne", "To.SendInline", "To.ReadOne", "RecvOne")
	})
}

func TestLonePostsNewer(t *testing.T) {
	rdmatest.Slow(t)
	postAlone(t, newer(t), fakedev.EFA{Write: true}, lonePosts, "To.WriteOne")
}

func postAlone(t *testing.T, l Library, model fakedev.Model, s scenario, calls ...string) {
	r := runInC(t, l, model, s)
	if err := r.replay(map[string]int{}); err != nil {
		t.Fatalf("%s, -seed %d, %v", l, *seed, err)
	}
	for _, call := range calls {
		if r.lonePosts[call] < lonePostsEach {
			t.Errorf("%d requests were compared on the fast path of %s, and want %d", r.lonePosts[call], call, lonePostsEach)
		}
	}
}

// hold compares the two libraries in each trial. If all ran, it checks that the scenarios reached
// every case, and that every intended difference is still one.
func hold(t *testing.T, l Library, trials []trial) {
	cases, used, counts, left := map[string]bool{}, map[string]int{}, map[class]int{}, 0
	for _, trial := range trials {
		for _, s := range trial.scenarios {
			left++
			t.Run(trial.name+"/"+s.name, func(t *testing.T) {
				r := runInC(t, l, trial.model, s)
				if err := r.replay(used); err != nil {
					t.Fatalf("%s, -seed %d, %v", l, *seed, err)
				}
				maps.Copy(cases, r.cases)
				for _, st := range r.steps {
					for _, e := range st.theirs {
						counts[e.class]++
					}
				}
				left--
			})
		}
	}
	if left > 0 {
		return
	}
	t.Logf("%s: compared %v", l, counts)
	model := trials[0].model
	t.Run("cases", func(t *testing.T) {
		required := requiredCases(model)
		for _, name := range required {
			if !cases[name] {
				t.Errorf("no scenario reached this case: %s", name)
			}
		}
		t.Logf("%d cases", len(required))
	})
	t.Run("differences", func(t *testing.T) {
		for _, d := range differences {
			if !d.concerns(&recording{model: model, version: l.Version}) {
				continue
			}
			report := fmt.Sprintf("%s, in %d steps: %s", d.name, used[d.name], d.reason)
			if t.Log(report); used[d.name] == 0 {
				t.Errorf("%s is no longer a difference, so take it out of the table", d.name)
			}
		}
	})
}
