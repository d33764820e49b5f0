//go:build linux

package efatest

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"unsafe"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/sys"
	"github.com/goverbs/goverbs/internal/testutil/fakedev"
)

// Full is an adapter with every option.
var Full = fakedev.EFA{Read: true, Write: true, Events: true}

// Adapter is one device. It can be opened many times, and the QPs of each open reach the others'.
type Adapter struct {
	// Opened, if set, is given each open's kernel before its first command, and may change its hooks.
	Opened func(*fakedev.Kernel)
	// Answered, if set, may change what a command that succeeded returns.
	Answered func(command string, reply Reply)

	// mu is held around every call to any of the kernels, so an engine's hook can reach them all.
	mu      sync.Mutex
	model   fakedev.EFA
	random  *rand.Rand
	kernels []*fakedev.Kernel
	// waiting holds the requests that have been announced and not completed.
	waiting []request
	held    bool
}

// New returns an adapter. The seed decides the order in which it carries out requests.
func New(model fakedev.EFA, seed uint64) *Adapter {
	return &Adapter{model: model, random: rand.New(rand.NewPCG(seed, 0))}
}

// Install lets uverbs.Open open the adapter by this name, until remove is called.
func (a *Adapter) Install(name string) (remove func()) {
	return sys.AddFake(name, sys.Fake{Driver: a.model.Driver(), ABI: abi.EFA_UVERBS_ABI_VERSION, Open: a.Open})
}

// Open returns the kernel's side of one more open.
func (a *Adapter) Open() (sys.Kernel, error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	k := fakedev.New(a.model)
	n := &node{adapter: a, kernel: k}
	k.Called = func(c fakedev.Call) { n.command = c.Name }
	k.RecvDoorbell = func(*fakedev.QP) { a.run() }
	k.SendDoorbell = func(qp *fakedev.QP) {
		for s, ok := qp.NextSend(); ok; s, ok = qp.NextSend() {
			a.waiting = append(a.waiting, request{endpoint{k, qp}, s})
		}
		a.run()
	}
	k.Modified = func(qp *fakedev.QP, _ uint8) {
		if state := qp.Attr.QPState; state == abi.IB_QPS_RESET || state == abi.IB_QPS_ERR {
			a.waiting = slices.DeleteFunc(a.waiting, func(r request) bool { return r.qp == qp })
		}
		a.run()
	}
	if a.Opened != nil {
		a.Opened(k)
	}
	a.kernels = append(a.kernels, k)
	return n, nil
}

// Check returns whatever a real adapter would have choked on, and names every object that is still live.
func (a *Adapter) Check() (err error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	for _, k := range a.kernels {
		if err = errors.Join(err, k.Faults()); len(k.Live()) > 0 {
			err = errors.Join(err, fmt.Errorf("still live: %v", k.Live()))
		}
	}
	return err
}

// Do calls f with the kernel of the latest open, while nothing else uses the adapter.
func (a *Adapter) Do(f func(*fakedev.Kernel)) {
	a.mu.Lock()
	defer a.mu.Unlock()
	f(a.kernels[len(a.kernels)-1])
}

// Hold stops the engine, or starts it again.
func (a *Adapter) Hold(held bool) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.held = held
	a.run()
}

// Step carries out one request of a held engine: the ith of those that wait, counting from the oldest.
func (a *Adapter) Step(i int) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.attempt(a.waiting[i]) {
		a.waiting = slices.Delete(a.waiting, i, i+1)
	}
}

func (a *Adapter) run() {
	if !a.held {
		a.random.Shuffle(len(a.waiting), func(i, j int) { a.waiting[i], a.waiting[j] = a.waiting[j], a.waiting[i] })
		a.waiting = slices.DeleteFunc(a.waiting, a.attempt)
	}
}

// endpoint is a QP, with the kernel that holds its regions and address handles.
type endpoint struct {
	kernel *fakedev.Kernel
	qp     *fakedev.QP
}

// find returns an endpoint with no QP if none has this number.
func (a *Adapter) find(number uint32) endpoint {
	for _, k := range a.kernels {
		if qp := k.QPs[number]; qp != nil {
			return endpoint{k, qp}
		}
	}
	return endpoint{}
}

// node is one open of the adapter.
type node struct {
	adapter *Adapter
	kernel  *fakedev.Kernel
	// command names the latest.
	command string
}

func (n *node) Ioctl(raw []byte) error {
	a := n.adapter
	a.mu.Lock()
	defer a.mu.Unlock()
	if err := n.kernel.Ioctl(raw); err != nil {
		return err
	}
	switch n.command {
	case "create QP":
		n.renumber(Output[uint32](raw, abi.UVERBS_ATTR_CREATE_QP_RESP_QP_NUM))
	case "destroy QP":
		a.run()
	}
	if a.Answered != nil {
		a.Answered(n.command, raw)
	}
	return nil
}

// renumber gives a new QP the lowest number that no open has, so numbers are reused at once.
func (n *node) renumber(number *uint32) {
	qp := n.kernel.QPs[*number]
	delete(n.kernel.QPs, *number)
	for qp.Number = 0; n.adapter.find(qp.Number).qp != nil; {
		qp.Number++
	}
	n.kernel.QPs[qp.Number], *number = qp, qp.Number
}

func (n *node) Mmap(key uint64, length int, access sys.Protection) ([]byte, error) {
	n.adapter.mu.Lock()
	defer n.adapter.mu.Unlock()
	return n.kernel.Mmap(key, length, access)
}

func (n *node) Stored(key uint64, at, width int, data []byte) {
	n.adapter.mu.Lock()
	defer n.adapter.mu.Unlock()
	n.kernel.Stored(key, at, width, data)
}

func (n *node) Close() error {
	n.adapter.mu.Lock()
	defer n.adapter.mu.Unlock()
	return n.kernel.Close()
}

// Reply is a command that the kernel has answered.
type Reply []byte

// Output returns one of a reply's outputs, which it must have.
func Output[T any](reply Reply, id uint16) *T {
	hdr := (*abi.IoctlHdr)(unsafe.Pointer(&reply[0]))
	attrs := unsafe.Slice((*abi.IoctlAttr)(unsafe.Pointer(&reply[unsafe.Sizeof(*hdr)])), hdr.NumAttrs)
	i := slices.IndexFunc(attrs, func(a abi.IoctlAttr) bool { return a.AttrID == id })
	return *(**T)(unsafe.Pointer(&attrs[i].Data))
}
