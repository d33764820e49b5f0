//go:build linux

package efa_test

import (
	"encoding/binary"
	"errors"
	"math/rand/v2"
	"os"
	"strings"
	"syscall"
	"testing"

	"github.com/goverbs/goverbs/internal/abi"
	. "github.com/goverbs/goverbs/internal/testutil/errtest"
	"github.com/goverbs/goverbs/internal/testutil/fakedev"
	"github.com/goverbs/goverbs/internal/testutil/fakedev/efatest"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

// buildAll makes one object of each kind, or as many as it can. Then it closes the device, and
// checks that neither this process nor the kernel holds anything more than before.
func buildAll(t *testing.T, a *efatest.Adapter) error {
	t.Helper()
	held := func() [2]int {
		return [2]int{len(Must(os.ReadDir("/proc/self/fd"))), strings.Count(string(Must(os.ReadFile("/proc/self/maps"))), "fakedev")}
	}
	before := held()
	defer a.Install(t.Name())()
	dev, err := uverbs.Open(t.Name())
	if err == nil {
		err = buildOn(dev)
	}
	if left := errors.Join(dev.Close(), a.Check()); left != nil || held() != before {
		t.Errorf("after %v: %v; files and mappings went from %v to %v", err, left, before, held())
	}
	return err
}

func buildOn(dev *uverbs.Device) error {
	pd, err := dev.NewPD()
	if err != nil {
		return err
	}
	if _, err := pd.Alloc(1, uverbs.MRConfig{}); err != nil {
		return err
	}
	cq, err := dev.NewCQ(uverbs.CQConfig{})
	if err != nil {
		return err
	}
	config := uverbs.QPConfig{Transport: uverbs.UD, SendCQ: cq}
	if _, err := pd.NewQP(config); err != nil {
		return err
	}
	config.Transport, config.MaxInline = uverbs.SRD, uverbs.Max
	qp, err := pd.NewQP(config)
	if err != nil {
		return err
	}
	self, err := qp.Endpoint()
	if err != nil {
		return err
	}
	return errors.Join(qp.Activate(), ErrOf(pd.NewAH(self.Address())))
}

func TestAFailureAtAnyStepLeavesNothingBehind(t *testing.T) {
	r := newRig(t, efatest.Full) // The runtime opens its poller's files once.
	r.ok(r.dev.Close())
	for step := 1; ; step++ {
		a, failed := efatest.New(efatest.Full, 1), ""
		a.Opened = func(k *fakedev.Kernel) {
			fail := fakedev.FailAt(step, syscall.ENOMEM)
			k.Fail = func(name string) error {
				err := fail(name)
				if err != nil {
					failed = name
				}
				return err
			}
		}
		err := buildAll(t, a)
		if failed == "" {
			if err != nil || step < 30 {
				t.Errorf("there were %d steps, which gave %v", step-1, err)
			}
			return
		}
		if !errors.Is(err, syscall.ENOMEM) {
			t.Errorf("failing step %d, %s, gave %v", step, failed, err)
		}
	}
}

type spoiler func(command string, reply efatest.Reply)

func spoil[T any](command string, id uint16, change func(*T)) spoiler {
	return func(name string, reply efatest.Reply) {
		if name == command {
			change(efatest.Output[T](reply, id))
		}
	}
}

func TestAMalformedAnswerIsRefused(t *testing.T) {
	const driver = abi.UVERBS_ATTR_UHW_OUT
	type (
		context = abi.EFAAllocContextResp
		device  = abi.EFAQueryDeviceResp
		cq      = abi.EFACreateCQResp
		qp      = abi.EFACreateQPResp
	)
	r := newRig(t, efatest.Full) // The runtime opens its poller's files once.
	r.ok(r.dev.Close())
	for _, test := range []struct {
		words string
		spoil spoiler
	}{
		{"does not report its limits", spoil("get context", driver, func(r *context) { r.CmdsSuppUdataMask = 1 })},
		{"no queue can meet", spoil("get context", driver, func(r *context) { r.SubCQsPerCQ = 0 })},
		{"no queue can meet", spoil("get context", driver, func(r *context) { r.MaxLLQSize = 63 })},
		{"no queue can meet", spoil("get context", driver, func(r *context) { r.MinSQWR = 513 })},
		{"no queue can meet", spoil("query device", driver, func(r *device) { r.MaxRQWR = 0 })},
		{"no queue can meet", spoil("query device", driver, func(r *device) { r.MaxSQSGE = 0 })},
		{"CQ of 8192 entries in room for 4096", spoil("create CQ", abi.UVERBS_ATTR_CREATE_CQ_RESP_CQE, func(n *uint32) { *n *= 2 })},
		{"CQ of 0 entries", spoil("create CQ", abi.UVERBS_ATTR_CREATE_CQ_RESP_CQE, func(n *uint32) { *n = 0 })},
		{"bytes for a CQ", spoil("create CQ", driver, func(r *cq) { r.QMmapSize /= 2 })},
		{"bytes for a CQ", spoil("create CQ", driver, func(r *cq) { r.QMmapSize = 1 << 63 })},
		{"no doorbell", spoil("create CQ", driver, func(r *cq) { r.CompMask = 0 })},
		{"doorbell at offset", spoil("create CQ", driver, func(r *cq) { r.DBOff = uint32(os.Getpagesize()) })},
		{"nothing can be mapped", spoil("create CQ", driver, func(r *cq) { r.DBMmapKey = 0 })},
		{"bytes for a receive queue", spoil("create QP", driver, func(r *qp) { r.RQMmapSize = 0 })},
		{"doorbell at offset", spoil("create QP", driver, func(r *qp) { r.RQDBOffset++ })},
		{"doorbell at offset", spoil("create QP", driver, func(r *qp) { r.SQDBOffset = 1<<32 - 4 })},
		{"send queue at offset", spoil("create QP", driver, func(r *qp) { r.LLQDescOffset = 4 })},
		{"send queue at offset", spoil("create QP", driver, func(r *qp) { r.LLQDescOffset = 1 << 31 })},
		{"no completion can name", spoil("create QP", abi.UVERBS_ATTR_CREATE_QP_RESP_QP_NUM, func(n *uint32) { *n = 1 << 16 })},
		{"which is in use", spoil("create QP", abi.UVERBS_ATTR_CREATE_QP_RESP_QP_NUM, func(n *uint32) { *n = 7 })},
	} {
		a := efatest.New(efatest.Full, 1)
		a.Answered = test.spoil
		refused(t, buildAll(t, a), nil, test.words)
	}
}

func TestAFailedDestroyLeavesTheQPWorking(t *testing.T) {
	r := newRig(t, efatest.Full)
	qp := r.qp(uverbs.UD, uverbs.QPConfig{})
	r.adapter.Do(func(k *fakedev.Kernel) { k.Fail = func(string) error { return syscall.EBUSY } })
	refused(t, qp.Close(), syscall.EBUSY, "")
	r.adapter.Do(func(k *fakedev.Kernel) { k.Fail = nil })
	r.send(qp, work.Send{ID: 1, To: r.to(qp)})
	r.expect(work.Completion{ID: 1, QP: qp.Number()})
}

// inject has the adapter write an entry to a QP's send CQ, with every bit as given but its phase.
func (r *rig) inject(qp *uverbs.QP, entry [32]byte) {
	r.adapter.Do(func(k *fakedev.Kernel) {
		device := k.QPs[uint32(qp.Number())]
		device.SendCQ.Written = func(slot []byte) {
			entry[3] = entry[3]&^1 | slot[3]&1
			copy(slot, entry[:])
		}
		device.CompleteSend(fakedev.Send{WQE: make([]byte, 64)}, fakedev.Result{})
		device.SendCQ.Written = nil
	})
}

const fromSend, fromRecv = 1 << 1, 2 << 1

func entry(qp work.QPN, request uint16, code, flags uint8) (e [32]byte) {
	binary.LittleEndian.PutUint16(e[0:], request)
	binary.LittleEndian.PutUint16(e[4:], uint16(qp))
	e[2], e[3] = code, flags
	return e
}

func TestAnEntryForNoRequestIsSkipped(t *testing.T) {
	r := newRig(t, fakedev.EFA{})
	qp, elsewhere := r.srd(), r.qp(uverbs.SRD, uverbs.QPConfig{SendCQ: Must(r.dev.NewCQ(uverbs.CQConfig{}))})
	r.adapter.Hold(true)
	for _, qp := range []*uverbs.QP{qp, elsewhere} {
		r.send(qp, work.Send{ID: 1, To: r.to(qp)})
		r.recv(qp, 2, 0, 1)
	}
	n := qp.Number()
	for _, e := range [][32]byte{
		entry(77, 0, 0, fromSend), entry(0xffff, 0, 0, fromSend), // no such QP
		entry(elsewhere.Number(), 0, 0, fromSend), entry(elsewhere.Number(), 0, 0, fromRecv), // another CQ's
		entry(n, 1, 0, fromSend), entry(n, 64, 0, fromSend), entry(n, 0xffff, 0, fromRecv), // no such request
		entry(n, 0, 0, 0), entry(n, 0, 0, fromSend|fromRecv), // no such queue
		entry(n, 0, 0, fromRecv|0x80), // unsolicited
	} {
		r.inject(qp, e)
	}
	r.inject(qp, entry(n, 0, 200, fromSend))
	r.inject(qp, entry(n, 0, 0, fromSend)) // a second time
	r.expect(work.Completion{ID: 1, QP: n, Status: work.General, VendorError: 200})

	// A narrow entry has no high half of a length. Where it would be is the next entry.
	r.inject(qp, entry(n, 0, 0, fromRecv|2<<4))
	r.inject(qp, entry(n, 0xffff, 0, 0))
	r.expect(work.Completion{ID: 2, QP: n, Kind: work.KindRecvWrite})
}

func TestRandomEntriesCompleteEachRequestAtMostOnce(t *testing.T) {
	r := newRig(t, efatest.Full)
	qp := r.qp(uverbs.SRD, uverbs.QPConfig{SendDepth: 32, RecvDepth: 32})
	r.adapter.Hold(true)
	r.adapter.Do(func(k *fakedev.Kernel) {
		k.RecvDoorbell = func(qp *fakedev.QP) { qp.NextRecv() }
	})
	random := rand.NewChaCha8([32]byte{3})
	outstanding, id := map[uint64]bool{}, uint64(0)
	var got [4]work.Completion
	for range 20000 {
		if id++; id%2 == 0 {
			outstanding[id] = ErrOf(qp.PostSend([]work.Send{{ID: id, To: r.to(qp)}})) == nil
		} else {
			outstanding[id] = ErrOf(qp.PostRecv([]work.Recv{{ID: id}})) == nil
		}
		var e [32]byte
		if Must(random.Read(e[:])); e[31] > 32 { // Most are near enough to be looked up.
			e[0], e[1], e[4], e[5] = e[0]%40, 0, byte(qp.Number()), 0
		}
		r.inject(qp, e)
		for _, c := range got[:Must(r.cq.Poll(got[:]))] {
			if !outstanding[c.ID] || (c.Kind == work.KindSend) != (c.ID%2 == 0) {
				t.Fatalf("%+v is for no outstanding request", c)
			}
			delete(outstanding, c.ID)
		}
	}
	if completed := int(id) - len(outstanding); completed < 1000 {
		t.Errorf("only %d entries matched a request", completed)
	}
}
