package pci

import (
	"errors"
	"fmt"
	"io"
	"os"
	"runtime/debug"
	"slices"
	"sync"
	"syscall"
	"time"
)

// mostComplaints bounds the list, since one mistake can repeat with every request.
const mostComplaints = 20

// A Bus joins functions to one QEMU process. One lock covers them all.
type Bus struct {
	trace io.Writer
	qtest socket
	args  []string
	ours  []*os.File
	files []*os.File
	tasks sync.WaitGroup

	mu         sync.Mutex
	functions  []*Function
	complaints []string
	closed     bool
}

// NewBus prepares for a guest with that much RAM, which must equal QEMU's -m.
// If trace is not nil, it gets a line for each command and request.
func NewBus(memoryMiB int, trace io.Writer) (*Bus, error) {
	b := &Bus{trace: trace}
	qtest, fd, err := b.connect()
	if err != nil {
		return nil, err
	}
	b.qtest = qtest
	b.args = []string{
		"-object", fmt.Sprintf("memory-backend-memfd,id=shared,size=%dM,share=on", memoryMiB),
		"-machine", "memory-backend=shared",
		"-chardev", fmt.Sprintf("socket,id=qtest,fd=%d", fd),
		"-qtest", "chardev:qtest", "-qtest-log", "none",
	}
	b.tasks.Go(func() { _, _ = io.Copy(io.Discard, qtest) }) // Each store is answered with OK.
	return b, nil
}

// Plug adds a function in a slot, and serves it until QEMU ends.
func (b *Bus) Plug(f *Function, slot int) error {
	proxy, fd, err := b.connect()
	if err != nil {
		return err
	}
	f.bus, b.functions = b, append(b.functions, f)
	b.args = append(b.args, "-device", fmt.Sprintf("x-pci-proxy-dev,id=proxy%d,fd=%d,addr=%#x", fd, fd, slot))
	b.tasks.Go(func() { f.serve(proxy) })
	return nil
}

// QEMU returns what to add to QEMU's command line, and the files that it must inherit as 3, 4 and so on.
func (b *Bus) QEMU() (args []string, files []*os.File) { return b.args, b.files }

// Close frees the bus once QEMU has ended, and returns the rules that the guest broke.
func (b *Bus) Close() (complaints []string, err error) {
	for _, file := range b.files {
		err = errors.Join(err, file.Close())
	}
	b.tasks.Wait()
	b.mu.Lock()
	defer b.mu.Unlock()
	b.closed = true
	for _, file := range b.ours {
		err = errors.Join(err, file.Close())
	}
	for _, f := range b.functions {
		err = errors.Join(err, f.unmap())
	}
	return b.complaints, err
}

// connect returns our end of a new socket, and the number that QEMU will have for the other.
func (b *Bus) connect() (socket, int, error) {
	ours, theirs, err := SocketPair()
	if err != nil {
		return 0, 0, err
	}
	b.ours, b.files = append(b.ours, ours), append(b.files, theirs)
	return socket(ours.Fd()), 2 + len(b.files), nil
}

// SocketPair returns the ends of a blocking stream socket.
func SocketPair() (a, b *os.File, err error) {
	syscall.ForkLock.RLock()
	defer syscall.ForkLock.RUnlock()
	fds, err := syscall.Socketpair(syscall.AF_UNIX, syscall.SOCK_STREAM, 0)
	if err != nil {
		return nil, nil, os.NewSyscallError("socketpair", err)
	}
	syscall.CloseOnExec(fds[0])
	syscall.CloseOnExec(fds[1])
	return os.NewFile(uintptr(fds[0]), "socket"), os.NewFile(uintptr(fds[1]), "socket"), nil
}

// locked runs a step of the device. A device indexes what the guest gave it without checks, so
// a panic is a complaint.
func (f *Function) locked(step func()) {
	f.bus.mu.Lock()
	defer f.bus.mu.Unlock()
	defer func() {
		switch cause := recover().(type) {
		case nil:
		case strayDMA:
			f.Complain("%s", cause)
		default:
			f.Complain("%v\n%s", cause, debug.Stack())
		}
	}()
	if !f.bus.closed {
		step()
	}
}

// After runs a step of the device later.
func (f *Function) After(d time.Duration, step func()) {
	time.AfterFunc(d, func() { f.locked(step) })
}

// Complain reports something that software should not have done, which fails the run.
func (f *Function) Complain(format string, args ...any) {
	f.Trace("COMPLAINT: "+format, args...)
	b, text := f.bus, f.name+": "+fmt.Sprintf(format, args...)
	if len(b.complaints) < mostComplaints && !slices.Contains(b.complaints, text) {
		b.complaints = append(b.complaints, text)
	}
}

// Trace logs a line, if the bus has a log.
func (f *Function) Trace(format string, args ...any) {
	if f.bus.trace != nil {
		_, _ = fmt.Fprintf(f.bus.trace, "%s %s: %s\n", time.Now().Format("15:04:05.000000"), f.name, fmt.Sprintf(format, args...))
	}
}

// store writes to the guest's address space, which is all that an MSI is. QEMU's proxy has no
// interrupts without KVM, but its qtest socket makes a store on request.
func (b *Bus) store(addr uint64, value uint32) {
	_, _ = fmt.Fprintf(b.qtest, "writel %#x %#x\n", addr, value) // It fails only once QEMU has ended.
}
