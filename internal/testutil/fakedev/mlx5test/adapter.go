//go:build linux

package mlx5test

import (
	"errors"
	"fmt"
	"sync"
	"testing"
	"time"
	"unsafe"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/sys"
	"github.com/goverbs/goverbs/internal/testutil/fakedev"
)

// adapter has one port, and may be opened any number of times. All its QPs can reach each other.
type adapter struct {
	model fakedev.MLX5

	// mu is held for every call into any of the kernels, so their own locks are not needed.
	mu       sync.Mutex
	qps      map[uint32]*queuePair
	lastQP   uint32
	problems []error
}

// Install makes a device of this name for the length of a test, which fails if the adapter was
// driven wrongly or the device was closed with objects left.
func Install(t testing.TB, name string, model fakedev.MLX5) {
	remove := start(name, model)
	t.Cleanup(func() {
		if err := remove(); err != nil {
			t.Error(err)
		}
	})
}

// start returns a function that reports what went wrong on devices that have been closed.
func start(name string, model fakedev.MLX5) (remove func() error) {
	a := &adapter{model: model, qps: map[uint32]*queuePair{}, lastQP: 0x100}
	removeStandIn := sys.AddFake(name, sys.Fake{Driver: model.Driver(), ABI: abi.MLX5_IB_UVERBS_ABI_VERSION, Open: a.open})
	stop := make(chan struct{})
	var retrier sync.WaitGroup
	retrier.Go(func() { a.retry(stop) })
	return func() error {
		removeStandIn()
		close(stop)
		retrier.Wait()
		a.mu.Lock()
		defer a.mu.Unlock()
		return errors.Join(a.problems...)
	}
}

// retry finds receives, which have no doorbell: one that a send is waiting for, or one to be flushed.
func (a *adapter) retry(stop <-chan struct{}) {
	ticker := time.NewTicker(time.Millisecond)
	defer ticker.Stop()
	for {
		select {
		case <-stop:
			return
		case <-ticker.C:
			a.mu.Lock()
			for _, qp := range a.qps {
				qp.run()
			}
			a.mu.Unlock()
		}
	}
}

// context is one opening of the adapter.
type context struct {
	adapter *adapter
	kernel  *fakedev.Kernel
	windows map[*fakedev.Region]*window
}

func (a *adapter) open() (sys.Kernel, error) {
	c := &context{adapter: a, kernel: fakedev.New(a.model), windows: map[*fakedev.Region]*window{}}
	c.kernel.SendDoorbell = func(qp *fakedev.QP) { a.qps[qp.Number].run() }
	c.kernel.Modified = func(qp *fakedev.QP, _ uint8) { a.qps[qp.Number].modified() }
	return c, nil
}

func (c *context) Ioctl(cmd []byte) error {
	a := c.adapter
	a.mu.Lock()
	defer a.mu.Unlock()
	if err := c.kernel.Ioctl(cmd); err != nil {
		return err
	}
	if number := Output[uint32](cmd, abi.UVERBS_OBJECT_QP, abi.UVERBS_METHOD_QP_CREATE, abi.UVERBS_ATTR_CREATE_QP_RESP_QP_NUM); number != nil {
		// Each kernel numbers its QPs alike, so this one gets a number that is the adapter's own.
		qp := c.kernel.QPs[*number]
		delete(c.kernel.QPs, *number)
		a.lastQP++
		qp.Number, *number = a.lastQP, a.lastQP
		c.kernel.QPs[qp.Number], a.qps[qp.Number] = qp, &queuePair{QP: qp, context: c}
	}
	c.forgetDestroyed()
	return nil
}

func (c *context) forgetDestroyed() {
	for number, qp := range c.adapter.qps {
		if qp.context == c && c.kernel.QPs[number] == nil {
			delete(c.adapter.qps, number)
		}
	}
}

// Output returns where a command's answer is, or nil if it is another method or lacks the attribute.
func Output[T any](cmd []byte, object, method, attr uint16) *T {
	hdr := (*abi.IoctlHdr)(unsafe.Pointer(&cmd[0]))
	if hdr.ObjectID != object || hdr.MethodID != method {
		return nil
	}
	attrs := unsafe.Slice((*abi.IoctlAttr)(unsafe.Pointer(&cmd[unsafe.Sizeof(*hdr)])), hdr.NumAttrs)
	for i := range attrs {
		if attrs[i].AttrID == attr {
			return *(**T)(unsafe.Pointer(&attrs[i].Data))
		}
	}
	return nil
}

func (c *context) Mmap(offset uint64, length int, access sys.Protection) ([]byte, error) {
	c.adapter.mu.Lock()
	defer c.adapter.mu.Unlock()
	return c.kernel.Mmap(offset, length, access)
}

func (c *context) Stored(offset uint64, at, width int, data []byte) {
	c.adapter.mu.Lock()
	defer c.adapter.mu.Unlock()
	c.kernel.Stored(offset, at, width, data)
}

func (c *context) Close() error {
	a := c.adapter
	a.mu.Lock()
	defer a.mu.Unlock()
	a.problems = append(a.problems, c.kernel.Faults())
	if live := c.kernel.Live(); len(live) > 0 {
		a.problems = append(a.problems, fmt.Errorf("the device was closed with %v left", live))
	}
	err := c.kernel.Close()
	c.forgetDestroyed()
	return err
}
