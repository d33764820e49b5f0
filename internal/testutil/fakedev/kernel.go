//go:build linux

package fakedev

import (
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"slices"
	"sync"
	"syscall"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/sys"
)

// Model is a kind of adapter: [MLX5] or [EFA].
type Model interface {
	// Driver returns the id that commands must carry.
	Driver() sys.DriverID

	port() abi.QueryPortResp
	gids() []abi.GIDEntry
	methods() map[sys.Method]*method

	getContext(k *Kernel, c *command) error
	queryDevice(c *command, resp *abi.ExQueryDeviceResp)
	allocPD(c *command, pd *PD)
	allocMW(c *command) error
	createAH(c *command, ah *AH) error
	createCQ(k *Kernel, c *command, cq *CQ, depth uint32) (granted uint32, err error)
	resizeCQ(k *Kernel, c *command, cq *CQ, depth uint32) (granted uint32, err error)
	createSRQ(k *Kernel, c *command, srq *SRQ, depth uint32) error
	createQP(k *Kernel, c *command, qp *QP) error

	nextSend(qp *QP) (Send, bool)
	nextRecv(qp *QP) (Recv, bool)
	completeSend(qp *QP, s Send, r Result)
	completeRecv(qp *QP, recv Recv, r Result)
}

// Hooks let a test watch a kernel, fail it, or act as its adapter. Each may be nil, and is called
// with the kernel locked.
type Hooks struct {
	// Fail is asked before each command and each mapping, and an error from it is the result. The
	// names are those of [Call], and "mmap".
	Fail func(name string) error
	// Called follows each command.
	Called func(Call)
	// Store precedes the decoding of each store to the adapter's memory.
	Store func(Store)
	// SendDoorbell follows a doorbell for a send queue. RecvDoorbell is for EFA only: mlx5 has none.
	SendDoorbell, RecvDoorbell func(*QP)
	// Modified follows each change to a QP's attributes.
	Modified func(qp *QP, from uint8)
}

// Kernel is one open device. It is a [sys.Kernel] and a [sys.StoreWatcher], and those methods lock
// it. All else, its objects' methods too, needs the lock held, unless only one goroutine is at work.
type Kernel struct {
	sync.Mutex
	Hooks
	Model Model

	// QPs, CQs, SRQs and AHs hold the live objects by number, and Regions by key.
	QPs     map[uint32]*QP
	CQs     map[uint32]*CQ
	SRQs    map[uint32]*SRQ
	AHs     map[uint32]*AH
	Regions map[uint32]*Region

	process  Process
	memory   *os.File
	used     int64
	areas    map[uint64]*area
	objects  map[uint32]object
	serials  map[kind]uint32
	channels map[uint32]io.WriteCloser
	async    io.WriteCloser
	// hasContext and userIndexes are set by the first command.
	hasContext, userIndexes bool
	uars                    map[uint32]*uar
	faults                  []error
}

// New returns a kernel for this process.
func New(model Model) *Kernel { return NewFor(model, self{}) }

// NewFor returns a kernel whose commands come from another process.
func NewFor(model Model, process Process) *Kernel {
	return &Kernel{
		Model: model, process: process,
		QPs: map[uint32]*QP{}, CQs: map[uint32]*CQ{}, SRQs: map[uint32]*SRQ{}, AHs: map[uint32]*AH{}, Regions: map[uint32]*Region{},
		areas: map[uint64]*area{}, objects: map[uint32]object{}, serials: map[kind]uint32{},
		channels: map[uint32]io.WriteCloser{}, uars: map[uint32]*uar{},
	}
}

// driverABI is the version that both drivers have.
const driverABI = 1

// Install lets uverbs.Open open the kernel, once, by this name until remove is called.
func (k *Kernel) Install(name string) (remove func()) { return k.install(name, k) }

// InstallUnwatched is Install for timing. The kernel sees no doorbell, so [QP.Ring] stands in for them.
func (k *Kernel) InstallUnwatched(name string) (remove func()) {
	return k.install(name, struct{ sys.Kernel }{k})
}

func (k *Kernel) install(name string, as sys.Kernel) func() {
	return sys.AddFake(name, sys.Fake{Driver: k.Model.Driver(), ABI: driverABI, Open: func() (sys.Kernel, error) { return as, nil }})
}

// FailAt returns a Fail hook that gives err to the nth command or mapping, counting from 1, and
// to no other. Commands that destroy something are not counted.
func FailAt(n int, err error) func(name string) error {
	return func(name string) error {
		if destroys(name) {
			return nil
		}
		if n--; n == 0 {
			return err
		}
		return nil
	}
}

// Live names the objects that have not been destroyed. Close leaves it as it was.
func (k *Kernel) Live() (names []string) {
	for _, handle := range slices.Sorted(maps.Keys(k.objects)) {
		names = append(names, k.objects[handle].base().String())
	}
	return names
}

// Faults returns what a real adapter would have choked on, such as a doorbell for no queue.
func (k *Kernel) Faults() error { return errors.Join(k.faults...) }

func (k *Kernel) fault(format string, args ...any) {
	const most = 8
	if len(k.faults) < most {
		k.faults = append(k.faults, fmt.Errorf(format, args...))
	}
}

// refuse returns the errno that the real kernel would, with its reason.
func refuse(errno syscall.Errno, format string, args ...any) error {
	return fmt.Errorf("%w (the fake kernel: %s)", errno, fmt.Sprintf(format, args...))
}

func (k *Kernel) injected(name string) error {
	if k.Fail == nil {
		return nil
	}
	return k.Fail(name)
}

// Raise sends an asynchronous event about the object with this user handle, or about a port.
func (k *Kernel) Raise(event uint32, element uint64) {
	if k.async != nil {
		_, _ = k.async.Write(abi.Bytes(&abi.AsyncEventDesc{Element: element, EventType: event})) // Its reader may have gone.
	}
}

// Unplug hangs up the file of asynchronous events, as the real kernel does when an adapter goes.
func (k *Kernel) Unplug() error {
	async := k.async
	k.async = nil
	return async.Close()
}

// Close implements [sys.Kernel]. No queue may be touched afterwards.
func (k *Kernel) Close() (err error) {
	k.Lock()
	defer k.Unlock()
	for _, a := range k.areas {
		k.free(a)
	}
	for _, channel := range k.channels {
		err = errors.Join(err, channel.Close())
	}
	if k.async != nil {
		err = errors.Join(err, k.async.Close())
	}
	if k.memory != nil {
		err = errors.Join(err, k.memory.Close())
	}
	clear(k.channels)
	clear(k.QPs)
	clear(k.CQs)
	clear(k.SRQs)
	k.async, k.memory = nil, nil
	return err
}
