//go:build linux

package mlx5_test

import (
	"encoding/binary"
	"errors"
	"sync"
	"testing"

	. "github.com/goverbs/goverbs/internal/testutil/errtest"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

// Each receiver reposts at once to an SRQ that has no slot to spare, while its CQ is resized.
func TestManyGoroutinesShareAnSRQ(t *testing.T) {
	const pairs, messages = 4, 1000
	r := newLoopback(t)
	srq := Must(r.pd.NewSRQ(uverbs.SRQConfig{Depth: 15}))
	post := func(slot uint64) { Must(srq.PostRecv([]work.Recv{{ID: slot, SGL: sgl(r.mr.Slice(int(slot)*8, 8))}})) }
	for slot := range srq.Config().Depth {
		post(uint64(slot))
	}
	var group sync.WaitGroup
	defer group.Wait()
	for range pairs {
		a, b := r.newEnd(uverbs.QPConfig{}), r.newEnd(uverbs.QPConfig{SRQ: srq})
		connect(a, b)
		room := make(chan struct{}, a.Config().SendDepth)
		group.Go(func() {
			for id := range uint64(messages) {
				room <- struct{}{}
				a.send(work.Send{ID: id, Inline: binary.BigEndian.AppendUint64(nil, id)})
			}
		})
		group.Go(func() {
			for id := range uint64(messages) {
				if c := wait(t, a.cq); c.ID != id || c.Status != work.Success {
					t.Errorf("send %d gave %+v", id, c)
				}
				<-room
			}
		})
		group.Go(func() {
			for id := range uint64(messages) {
				c := wait(t, b.cq)
				if got := binary.BigEndian.Uint64(r.mr.Bytes()[c.ID*8:]); got != id {
					t.Errorf("message %d arrived as %d", id, got)
				}
				post(c.ID)
			}
		})
		group.Go(func() {
			for round := range 50 {
				check(b.cq.Resize(32 << (round % 3)))
			}
		})
	}
}

func TestCloseRacesWithPostsAndPolls(t *testing.T) {
	r := newLoopback(t)
	for round := range uint64(50) {
		cq := r.newCQ(4096)
		var group sync.WaitGroup
		group.Go(func() {
			var batch [4]work.Completion
			for {
				n, err := cq.Wait(t.Context(), batch[:])
				if err != nil {
					return
				}
				for _, c := range batch[:n] {
					if c.ID != c.Tag || c.Status != work.Success {
						t.Errorf("got %+v", c)
					}
				}
			}
		})
		for tag := 3*round + 1; tag <= 3*round+3; tag++ { // Each takes the index of the one before.
			a, started := r.newLoop(uverbs.QPConfig{SendCQ: cq, Tag: tag}), make(chan struct{})
			group.Go(func() {
				for i := range 1000 {
					_, err := a.PostSend([]work.Send{{ID: tag, Op: work.Write, Remote: r.mr.Remote(0)}})
					if i == 0 {
						close(started)
					}
					if err != nil && !errors.Is(err, uverbs.ErrQueueFull) {
						return
					}
				}
			})
			<-started
			check(a.Close())
		}
		check(cq.Close())
		group.Wait()
	}
}
