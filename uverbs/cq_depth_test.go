package uverbs_test

import (
	"errors"
	"sync"
	"syscall"
	"testing"

	. "github.com/goverbs/goverbs/internal/testutil/errtest"
	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

// crowd is QPs whose completions all go to a CQ with no depth, and are not polled until the end.
type crowd struct {
	*side
	// due holds the IDs of the requests that were accepted.
	due  map[uint64]bool
	last uint64
}

func newCrowd(t *testing.T) *crowd {
	dev := openSubject(t)
	s := &side{t: t, ctx: deadline(t), dev: dev, pd: Must(dev.NewPD()), cq: Must(dev.NewCQ(uverbs.CQConfig{}))}
	s.mr = Must(s.pd.Alloc(4096, uverbs.MRConfig{Access: accessOf(dev)}))
	return &crowd{side: s, due: map[uint64]bool{}}
}

func (c *crowd) add(config uverbs.QPConfig) *side {
	s := *c.side
	config.Transport, config.SendCQ = reliable(c.dev), c.cq
	s.qp = Must(c.pd.NewQP(config))
	return &s
}

func (c *crowd) addPair(config uverbs.QPConfig) (a, b *side) {
	a, b = c.add(config), c.add(config)
	meet(a, b, nil)
	return a, b
}

// accept posts requests with IDs from first on, and returns how many fitted.
func (c *crowd) accept(post func(first uint64) (int, error)) int {
	n, err := post(c.last + 1)
	if !errors.Is(err, uverbs.ErrQueueFull) {
		Check(c.t, err)
	}
	for range n {
		c.last++
		c.due[c.last] = true
	}
	return n
}

func (c *crowd) recvs(n int, post func([]work.Recv) (int, error)) int {
	return c.accept(func(first uint64) (int, error) {
		batch := make([]work.Recv, n)
		for i := range batch {
			batch[i] = work.Recv{ID: first + uint64(i), SGL: c.sgl(0, 8)}
		}
		return post(batch)
	})
}

// sends posts exactly n messages, waiting for room if need be.
func (c *crowd) sends(from *side, n int) {
	eventually(c.t, "the sends fit", func() bool {
		n -= c.accept(func(first uint64) (int, error) {
			batch := make([]work.Send, n)
			for i := range batch {
				batch[i] = work.Send{ID: first + uint64(i), SGL: c.sgl(8, 8), To: from.to}
			}
			return from.qp.PostSend(batch)
		})
		return n == 0
	})
}

// collect wants one completion for each request that was accepted.
func (c *crowd) collect(statuses ...work.Status) {
	c.t.Helper()
	for batch := make([]work.Completion, 200); len(c.due) > 0; {
		n, err := c.cq.Wait(c.ctx, batch)
		if err != nil {
			c.t.Fatalf("with %d of %d completions to come: %v", len(c.due), c.last, err)
		}
		for _, done := range batch[:n] {
			if !c.due[done.ID] || done.Status != work.Success && (len(statuses) == 0 || done.Status != statuses[0]) {
				c.t.Fatalf("got %+v", done)
			}
			delete(c.due, done.ID)
		}
	}
	c.wantEmpty()
}

func TestADefaultCQLosesNothing(t *testing.T) {
	const each = 63
	t.Run("as QPs join it under traffic", func(t *testing.T) {
		c := newCrowd(t)
		for range 5 {
			a, b := c.addPair(uverbs.QPConfig{})
			c.recvs(each, a.qp.PostRecv)
			c.recvs(each, b.qp.PostRecv)
			c.sends(a, each)
			c.sends(b, each)
		}
		c.collect()
	})
	t.Run("with one deep QP, and a waiter that came before it", func(t *testing.T) {
		c := newCrowd(t)
		first, before := make(chan error, 1), c.cq.Depth()
		go func() { first <- ErrOf(c.cq.Wait(c.ctx, make([]work.Completion, 1))) }()
		if !onEFA() { // That may have no events.
			eventually(t, "the waiter is parked", func() bool { return rdmatest.Parked("(*CQ).park") > 0 })
		}
		a, b := c.add(uverbs.QPConfig{RecvDepth: before}), newSide(t, c.dev, uverbs.QPConfig{})
		if c.cq.Depth() < before+a.qp.Config().SendDepth {
			t.Errorf("the depth went from %d to %d", before, c.cq.Depth())
		}
		meet(b, a, nil)
		a.recv(1, 0, 8)
		b.do(work.Send{}, work.KindSend)
		Check(t, <-first)
	})
	t.Run("with an SRQ", func(t *testing.T) {
		c := newCrowd(t)
		if c.dev.Attr().MaxSRQs == 0 {
			return
		}
		srq, depth := Must(c.pd.NewSRQ(uverbs.SRQConfig{Depth: 1000})), 0
		c.recvs(10*each, srq.PostRecv)
		for i := range 5 {
			a, b := c.addPair(uverbs.QPConfig{SRQ: srq})
			if i == 0 {
				depth = c.cq.Depth()
			}
			c.sends(a, each)
			c.sends(b, each)
		}
		c.collect()
		if c.cq.Depth() > 2*depth+1 {
			t.Errorf("the depth went from %d to %d, as if each QP had an SRQ of its own", depth, c.cq.Depth())
		}
	})
	t.Run("as QPs are flushed and closed", func(t *testing.T) {
		c, depth := newCrowd(t), 0
		for i := range 10 {
			s := c.add(uverbs.QPConfig{})
			c.recvs(each, s.qp.PostRecv)
			Check(t, s.qp.Modify(uverbs.QPAttr{State: uverbs.StateError}, uverbs.AttrState))
			if onEFA() {
				Must(s.qp.Recover(c.ctx))
			}
			eventually(t, "the receives are flushed", func() bool { return s.qp.Unpolled() == len(c.due) })
			Check(t, s.qp.Close())
			if i == 0 {
				depth = c.cq.Depth()
			}
		}
		c.collect(work.Flushed)
		if c.cq.Depth() != depth {
			t.Errorf("the depth went from %d to %d, with never more than one QP", depth, c.cq.Depth())
		}
	})
	t.Run("after a Resize", func(t *testing.T) {
		c := newCrowd(t)
		a, b := c.addPair(uverbs.QPConfig{})
		if err := c.cq.Resize(1); !errors.Is(err, errors.ErrUnsupported) {
			Check(t, err)
		}
		c.recvs(each, b.qp.PostRecv)
		c.sends(a, each)
		c.collect()
	})
}

// A software device takes request after request though nothing is polled.
func TestADefaultCQLosesNothingThatIsPostedWithoutPolling(t *testing.T) {
	if !onSIW(t) {
		rdmatest.NeedSoftRoCE(t)
	}
	for _, shared := range []bool{false, true} {
		c := newCrowd(t)
		var config uverbs.QPConfig
		if shared {
			config.SRQ = Must(c.pd.NewSRQ(uverbs.SRQConfig{}))
		}
		a, b := c.addPair(config)
		post := b.qp.PostRecv
		if shared {
			post = config.SRQ.PostRecv
		}
		eventually(t, "the CQ has had more than it holds", func() bool {
			for n := 1; n > 0 && len(c.due) < c.cq.Depth()+500; {
				n = c.recvs(100, post)
				c.sends(a, n)
			}
			return len(c.due) >= c.cq.Depth()+500
		})
		c.collect()
	}
}

func TestADefaultCQRefusesAQPThatItCannotHold(t *testing.T) {
	if !onSIW(t) { // On mlx5 the limit is millions, and locked memory ends first.
		rdmatest.NeedDevice(t, rdmatest.SoftRoCE, rdmatest.EFA)
	}
	c := newCrowd(t)
	config := uverbs.QPConfig{Transport: reliable(c.dev), SendCQ: c.cq, RecvDepth: 1<<13 - 1}
	var qps []*uverbs.QP
	for {
		qp, err := c.pd.NewQP(config)
		if err != nil {
			wantError(t, err, uverbs.ErrInvalid, c.cq.String(), "another CQ")
			if limit, ok := errors.AsType[*uverbs.LimitError](err); !ok || limit.Limit != c.cq.Depth() {
				t.Errorf("got %v, with a depth of %d", err, c.cq.Depth())
			}
			break
		}
		if qps = append(qps, qp); len(qps)*config.RecvDepth > c.cq.Depth() {
			t.Fatalf("a CQ of %d took %d QPs", c.cq.Depth(), len(qps))
		}
	}
	Check(t, qps[0].Close())
	Must(c.pd.NewQP(config))
}

func TestADefaultCQGrowsUnderAPoller(t *testing.T) {
	c := newCrowd(t)
	a, b := c.addPair(uverbs.QPConfig{})
	var adding sync.WaitGroup
	added := make(chan struct{})
	for range 2 {
		adding.Go(func() {
			for range 10 {
				c.add(uverbs.QPConfig{})
			}
		})
	}
	go func() { adding.Wait(); close(added) }()
	for more := true; more; {
		select {
		case <-added:
			more = false
		default:
		}
		c.sends(a, c.recvs(20, b.qp.PostRecv))
		c.collect()
	}
}

func TestADefaultCQGrowsAsFarAsLockedMemoryAllows(t *testing.T) {
	rdmatest.NeedDevice(t, rdmatest.MLX5, rdmatest.MLX5RoCE)
	// The limit leaves room for the CQ's second ring, and for more QPs than that serves, but not for its third.
	if !inChild(t, "prlimit", "--memlock=307200", "setpriv", "--bounding-set=-ipc_lock", "--inh-caps=-ipc_lock") {
		return
	}
	c := newCrowd(t)
	a, b := c.addPair(uverbs.QPConfig{})
	c.sends(a, c.recvs(10, b.qp.PostRecv))
	var err error
	for range 20 {
		if _, err = c.pd.NewQP(uverbs.QPConfig{SendCQ: c.cq}); err != nil {
			break
		}
	}
	wantError(t, err, syscall.ENOMEM, "make room in "+c.cq.String(), "RLIMIT_MEMLOCK")
	c.sends(a, c.recvs(10, b.qp.PostRecv))
	c.collect()
}
