//go:build linux

package uverbs_test

import (
	"encoding/binary"
	"strings"
	"testing"
	"time"

	. "github.com/goverbs/goverbs/internal/testutil/errtest"
	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

// With its first answers lost, Soft-RoCE acknowledges the repeated write under the atomic's number,
// and takes that for the atomic's answer. If a later kernel fixes that, this test can go.
func TestALostResultIsAFailure(t *testing.T) {
	rdmatest.NeedSoftRoCE(t)
	rdmatest.Slow(t)
	x, y := rdmatest.Wire(t)
	for name, flags := range map[string]work.Flags{"signalled": 0, "unsignalled": work.Unsignaled} {
		t.Run(name, func(t *testing.T) {
			gate := rdmatest.NewGate(t, y.Link)
			a, b := newSide(t, open(t, x.Device), uverbs.QPConfig{InitiatorDepth: 2}), newSide(t, open(t, y.Device), uverbs.QPConfig{})
			connect(t, a.qp, b.qp, &uverbs.ConnectConfig{ACKTimeout: 200 * time.Millisecond, Retries: 7})
			add := work.Send{Op: work.FetchAdd, SGL: a.sgl(0, 8), Remote: b.mr.Remote(0), Value: 1}
			write := work.Send{Op: work.Write, SGL: a.sgl(64, 8), Remote: b.mr.Remote(64)}
			const sound = 150 // twice round the ring
			for range sound {
				a.do(add, work.KindFetchAdd)
			}

			gate.Shut()
			add.Flags = flags
			Check(t, a.post(write, write, add))
			eventually(t, "the atomic has taken effect", func() bool { return binary.NativeEndian.Uint64(b.mr.Bytes()) == sound+1 })
			gate.Open()
			a.expect(0, work.KindWrite)
			a.expect(0, work.KindWrite)
			Check(t, a.post(write))

			if c, got := a.next(), binary.NativeEndian.Uint64(a.mr.Bytes()); c.Status != work.BadResponse || got != sound-1 {
				t.Fatalf("got %v with the result %d, want a bad response with the earlier result", c.Status, got)
			}
			if flags == 0 {
				if c := a.next(); c.Status != work.Flushed {
					t.Errorf("the next request gave %v", c.Status)
				}
			}
			eventually(t, "the QP has failed", func() bool { return Must(a.qp.Query()).State == uverbs.StateError })
		})
	}
}

// If Soft-RoCE cannot transmit a read's only answer, it sends it later as the last of several. The
// reader's driver warns, stores nothing, and reports success. If a later kernel fixes that, this test can go.
func TestAnEmptyReadIsAFailure(t *testing.T) {
	rdmatest.NeedSoftRoCE(t)
	rdmatest.Slow(t)
	x, y := rdmatest.Wire(t)
	a, b := newSide(t, open(t, x.Device), uverbs.QPConfig{InitiatorDepth: 1}), newSide(t, open(t, y.Device), uverbs.QPConfig{})
	connect(t, a.qp, b.qp, &uverbs.ConnectConfig{ACKTimeout: 200 * time.Millisecond, Retries: 7})
	read := work.Send{Op: work.Read, SGL: a.sgl(0, 100), Remote: b.mr.Remote(0)}
	earlier := b.fill(1, 0, 100)
	a.do(read, work.KindRead)
	b.fill(2, 0, 100)

	rdmatest.DivertWarnings(t)
	defer rdmatest.WantOnlyWarningsIn(t, "rxe_completer")
	rdmatest.Run(t, "tc", "qdisc", "add", "dev", y.Link, "root", "pfifo", "limit", "0")
	Check(t, a.post(read))
	eventually(t, "the answer has been refused", func() bool {
		return !strings.Contains(rdmatest.Run(t, "tc", "-s", "qdisc", "show", "dev", y.Link), "dropped 0,")
	})
	rdmatest.Run(t, "tc", "qdisc", "del", "dev", y.Link, "root")
	if c := a.next(); c.Status != work.BadResponse {
		t.Errorf("got %v, want a bad response", c.Status)
	}
	a.wantBytes(0, earlier)
}

// A flushed read lacks its result too, which says nothing against those before it.
func TestAFlushedReadSpoilsNoEarlierOne(t *testing.T) {
	rdmatest.NeedRC(t)
	a, b := pair(t, uverbs.QPConfig{InitiatorDepth: 1}, nil)
	want := b.fill(1, 0, 100)
	read := work.Send{Op: work.Read, SGL: a.sgl(0, 100), Remote: b.mr.Remote(0)}
	b.recv(1, 200, 8)
	Check(t, a.post(read, work.Send{Flags: work.Fence, Inline: []byte("read")}))
	b.expect(1, work.KindRecv)
	Check(t, a.qp.Modify(uverbs.QPAttr{State: uverbs.StateError}, uverbs.AttrState))
	Check(t, a.post(read))
	got := Must(a.qp.Drain(a.ctx))
	if len(got) != 3 || got[0].Status != work.Success || got[1].Status == work.BadResponse || got[2].Status != work.Flushed {
		t.Errorf("got %+v", got)
	}
	a.wantBytes(0, want)
}

// A reset wipes the ring that shows whether a read has its result.
func TestNoSuccessIsVouchedForDuringAReset(t *testing.T) {
	rdmatest.NeedSoftRoCE(t)
	a, b := pair(t, uverbs.QPConfig{InitiatorDepth: 1}, &uverbs.ConnectConfig{RNRRetries: 7})
	Check(t, a.post(work.Send{Inline: []byte("held by RNR")}))
	var got work.Completion
	Check(t, a.qp.ModifyAfter(func() {
		b.recv(1, 0, 64)
		b.expect(1, work.KindRecv)
		got = a.next()
	}, uverbs.QPAttr{State: uverbs.StateReset}, uverbs.AttrState))
	if got.Status != work.Flushed {
		t.Errorf("got %v, want a flush", got.Status)
	}

	Check(t, b.qp.Modify(uverbs.QPAttr{State: uverbs.StateReset}, uverbs.AttrState))
	for _, s := range []*side{a, b} {
		Check(t, s.qp.Modify(uverbs.QPAttr{State: uverbs.StateInit, Port: 1}, uverbs.AttrState|uverbs.AttrPort|uverbs.AttrPKeyIndex|uverbs.AttrAccess))
	}
	connect(t, a.qp, b.qp, nil)
	a.do(work.Send{Op: work.Read, SGL: a.sgl(0, 8), Remote: b.mr.Remote(0)}, work.KindRead)
}

// Soft-RoCE keeps a reference to a write's region if the write's completion overruns the CQ.
func TestARegionIsHeldAfterAnOverrun(t *testing.T) {
	rdmatest.NeedSoftRoCE(t)
	dev := openSubject(t)
	a, b := newSide(t, dev, uverbs.QPConfig{}), newSide(t, dev, uverbs.QPConfig{SendCQ: Must(dev.NewCQ(uverbs.CQConfig{Depth: 1}))})
	connect(t, a.qp, b.qp, nil)
	unwritable := Must(b.pd.Alloc(8, uverbs.MRConfig{Access: uverbs.RemoteRead}))
	for range b.cq.Depth() + 1 {
		b.recv(1, 0, 0)
		Check(t, a.post(work.Send{Op: work.WriteImm, SGL: a.sgl(0, 8), Remote: b.mr.Remote(0)}))
	}
	if e := Must(dev.NextEvent(a.ctx)); e.CQ != b.cq {
		t.Fatalf("got the event %v", e)
	}
	wantError(t, b.mr.Close(), uverbs.ErrInUse, b.qp.String(), "overrun")
	wantError(t, b.mr.Reregister(nil, nil, uverbs.MRConfig{}), uverbs.ErrInUse, b.qp.String())
	Check(t, unwritable.Close())
	Check(t, b.qp.Close())
	Check(t, b.mr.Close())
}
