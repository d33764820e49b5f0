package main

import (
	"context"
	"errors"
	"strings"
	"testing"
	"time"

	"github.com/goverbs/goverbs/internal/qpwatch"
	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

// send sends any bytes, with no receive posted for a reply. The server may refuse them.
func (r *rig) send(c *client, message []byte) {
	n := copy(c.value.Bytes(), message)
	_ = do(r.ctx, c.qp, work.Send{SGL: []work.SGE{c.value.Slice(0, n)}})
}

func TestNonsenseHarmsNobodyElse(t *testing.T) {
	rdmatest.NeedRC(t)
	r := start(t, anyPort, limits{keys: 1, clients: 2, timeout: time.Minute})
	good := r.dial()
	r.check(good.put(r.ctx, "a", valueOf("a", 1)))
	get := encode(header{Code: codeGet}, "a")
	tooLong := work.LocalLength.Error()
	if rdmatest.On(rdmatest.SoftRoCE) { // It has another status for that.
		tooLong = "too long for the receive"
	}
	for _, test := range []struct {
		name, logged string
		commit       func(c *client)
	}{
		{"an empty message", "only 0 bytes", func(c *client) { _ = do(r.ctx, c.qp, work.Send{}) }},
		{"a short message", "only 16 bytes", func(c *client) { r.send(c, get[:headerSize-1]) }},
		{"a long message", tooLong, func(c *client) { r.send(c, make([]byte, maxRequest+1)) }},
		{"a message of several packets", tooLong, func(c *client) { r.send(c, make([]byte, maxValue)) }},
		{"an unknown code", "code 4", func(c *client) { r.send(c, encode(header{Code: codeOK}, "a")) }},
		{"a long value", "16385 bytes", func(c *client) {
			r.send(c, encode(header{Code: codePut, Length: maxValue + 1, Value: c.value.Remote(0)}, "a"))
		}},
		{"a value that is not there", work.RemoteAccess.Error(), func(c *client) {
			r.send(c, encode(header{Code: codePut, Length: maxValue, Value: c.value.Remote(1)}, "a"))
		}},
		{"a write with an immediate", "a write in place", func(c *client) { _ = do(r.ctx, c.qp, work.Send{Op: work.WriteImm}) }},
		{"requests without a pause", "did not wait", func(c *client) {
			for range 3 {
				r.send(c, get)
			}
		}},
	} {
		bad := r.dial()
		test.commit(bad)
		if log := r.awaitLog(); !strings.Contains(log, test.logged) {
			t.Errorf("after %s the server logged %q, want %q", test.name, log, test.logged)
		}
		r.await("the client to be dropped", func() bool { return bad.conn.Err() != nil })
		r.wantValue(good, "a", valueOf("a", 1))
	}

	bad := r.dial()
	reply, err := bad.call(r.ctx, header{Code: codeGet}, "a")
	r.check(err)
	err = do(r.ctx, bad.qp, work.Send{Op: work.Write, SGL: []work.SGE{bad.value.Slice(0, 8)}, Remote: reply.Value})
	if !errors.Is(err, work.RemoteAccess) {
		t.Errorf("a write to a value: %v", err)
	}
	r.wantValue(good, "a", valueOf("a", 1))
	r.wantAllReceives()
}

// wantAllReceives checks that the SRQ has lost none, by finding each one's ID in a completion. It
// must come last, since it takes the SRQ from the server.
func (r *rig) wantAllReceives() {
	r.t.Helper()
	cq, err := r.dev.NewCQ(uverbs.CQConfig{})
	r.check(err)
	qp, err := r.pd.NewQP(uverbs.QPConfig{SendCQ: cq, SRQ: r.srq})
	r.check(err)
	self, err := qp.Endpoint()
	r.check(err)
	r.check(qp.Connect(self, nil))
	seen := map[uint64]bool{}
	for range receives {
		_, err := qp.PostSend([]work.Send{{Flags: work.Unsignaled}})
		r.check(err)
		received, err := next(r.ctx, cq)
		if err != nil || seen[received.ID] {
			r.t.Fatalf("after %d of the SRQ's %d receives: ID %d, %v", len(seen), receives, received.ID, err)
		}
		seen[received.ID] = true
	}
}

func TestAVanishedClientLosesItsPlace(t *testing.T) {
	rdmatest.SlowOn(t, rdmatest.MLX5RoCE)
	rdmatest.NeedRC(t)
	r := start(t, anyPort, limits{keys: 1, clients: 2, timeout: 3 * time.Second})
	idle, gone := r.dial(), r.dial()
	r.check(idle.put(r.ctx, "a", valueOf("a", 1)))
	r.wantValue(gone, "a", valueOf("a", 1))
	// Its device falls silent. With the watch taken from its connection, nothing tells the server.
	qpwatch.Start(gone.qp, func() {})
	r.check(gone.qp.Close())
	if log := r.awaitLog(); !strings.Contains(log, "dropped") {
		t.Errorf("the server logged %q", log)
	}
	r.wantValue(idle, "a", valueOf("a", 1)) // It was probed first, and passed.
	r.wantValue(r.dial(), "a", valueOf("a", 1))
}

// do posts any request, and waits for it.
func do(ctx context.Context, qp *uverbs.QP, request work.Send) error {
	_, err := qp.PostSend([]work.Send{request})
	return await(ctx, qp, err)
}
