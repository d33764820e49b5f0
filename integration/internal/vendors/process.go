//go:build linux

package vendors

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/sys"
	"github.com/goverbs/goverbs/internal/testutil/fakedev"
)

// These are as in peer/peer.h.
const (
	arenaAddress = 0x200000000000
	arenaSize    = 1 << 30
	mailboxSize  = 4 << 20
	// firstEventFD follows the standard files, the arena, the kernel's memory and the two pipes.
	firstEventFD = 7
)

// What the peer can say.
const (
	saysDone = iota
	saysIoctl
	saysMmap
	saysStore
)

// eventFiles is how many channels a peer can make, with its file of asynchronous events.
const eventFiles = 32

var le = binary.LittleEndian

// Process is a running peer, and the kernel that serves it.
type Process struct {
	Kernel *fakedev.Kernel
	// Trace says which kinds of the adapter's memory have their stores reported. Nil means none.
	Trace func(fakedev.Caching) bool

	cmd      *exec.Cmd
	stderr   bytes.Buffer
	arena    []byte
	to, from *os.File
	// events holds the ends that the kernel has not yet taken.
	events []*os.File
}

// Start runs the peer on a new kernel.
func (l Library) Start(ctx context.Context, model fakedev.Model) (_ *Process, err error) {
	p := &Process{cmd: exec.CommandContext(ctx, l.command[0], l.command[1:]...)}
	p.Kernel = fakedev.NewFor(model, p)
	var theirs []*os.File
	defer func() {
		for _, f := range theirs {
			_ = f.Close()
		}
		if err != nil {
			p.Close()
		}
	}()
	fd, err := unix.MemfdCreate("arena", unix.MFD_CLOEXEC)
	if err != nil {
		return nil, err
	}
	arena := os.NewFile(uintptr(fd), "arena")
	theirs = append(theirs, arena)
	if err := arena.Truncate(arenaSize); err != nil {
		return nil, err
	}
	if p.arena, err = unix.Mmap(fd, 0, arenaSize, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED); err != nil {
		return nil, err
	}
	memory, err := p.Kernel.File()
	if err != nil {
		return nil, err
	}
	for i := range 2 + eventFiles {
		// The pipes block, since waking through the poller would double the cost of each store.
		var ends [2]int
		if err := unix.Pipe2(ends[:], unix.O_CLOEXEC); err != nil {
			return nil, err
		}
		r, w := os.NewFile(uintptr(ends[0]), "peer"), os.NewFile(uintptr(ends[1]), "peer")
		switch i {
		case 0:
			p.to, theirs = w, append(theirs, r)
		case 1:
			p.from, theirs = r, append(theirs, w)
		default:
			p.events, theirs = append(p.events, w), append(theirs, r)
		}
	}
	// The libraries keep their defaults, but for one that stalls polls on some processors.
	p.cmd.Env = append([]string{"SYSFS_PATH=" + filepath.Join(l.dir, driverName(model)), "MLX5_STALL_CQ_POLL=0"}, l.env...)
	p.cmd.ExtraFiles, p.cmd.Stderr = append([]*os.File{arena, memory}, theirs[1:]...), &p.stderr
	if err := p.cmd.Start(); err != nil {
		return nil, err
	}
	for _, f := range theirs { // Otherwise a peer that dies at once would be waited for for ever.
		_ = f.Close()
	}
	_, err = p.serve()
	return p, err
}

func driverName(model fakedev.Model) string {
	if model.Driver() == abi.RDMA_DRIVER_EFA {
		return "efa"
	}
	return "mlx5"
}

// Close ends the peer, which leaves when its pipe is closed.
func (p *Process) Close() {
	for _, f := range append(p.events, p.to, p.from) {
		_ = f.Close()
	}
	_, _ = p.cmd.Wait(), p.Kernel.Close()
	_ = unix.Munmap(p.arena)
}

// Memory implements [fakedev.Process].
func (p *Process) Memory(addr uint64, length int) []byte {
	at := addr - arenaAddress
	if at > arenaSize || uint64(length) > arenaSize-at {
		return nil
	}
	return p.arena[at:][:length:length]
}

// Address is the reverse of Memory.
func (p *Process) Address(b []byte) uint64 {
	return sys.Address(b) - sys.Address(p.arena) + arenaAddress
}

// NewEventFile implements [fakedev.Process].
func (p *Process) NewEventFile() (uint32, io.WriteCloser, error) {
	if len(p.events) == 0 {
		return 0, nil, syscall.EMFILE
	}
	fd, events := firstEventFD+eventFiles-len(p.events), p.events[0]
	p.events = p.events[1:]
	return uint32(fd), events, nil
}

// call has the peer carry out a request, and returns its results.
func (p *Process) call(request ...uint64) ([]uint64, error) {
	for i, word := range request {
		le.PutUint64(p.arena[:mailboxSize][8*i:], word)
	}
	p.answer(nil, 0, false)
	return p.serve()
}

// serve is the peer's kernel until it has finished a request.
func (p *Process) serve() ([]uint64, error) {
	for {
		var message [5]uint64
		if _, err := io.ReadFull(p.from, abi.Bytes(&message)); err != nil {
			err = p.cmd.Wait()
			said := p.stderr.Bytes()
			return nil, fmt.Errorf("the C program has ended (%w): %s", err, said[max(0, len(said)-500):])
		}
		switch a, b, c, d := message[1], message[2], message[3], message[4]; message[0] {
		case saysDone:
			results := make([]uint64, a)
			for i := range results {
				results[i] = le.Uint64(p.arena[mailboxSize+8*i:])
			}
			return results, nil
		case saysIoctl:
			p.answer(p.Kernel.Ioctl(p.Memory(a, int(b))), 0, false)
		case saysMmap:
			place, err := p.Kernel.Place(a, int(b), sys.Protection(c))
			p.answer(err, place.Offset, place.Caching != fakedev.RAM && p.Trace != nil && p.Trace(place.Caching))
		case saysStore:
			p.Kernel.Stored(a, int(b), int(c), p.Memory(d, int(c)))
			p.answer(nil, 0, false)
		}
	}
}

func (p *Process) answer(err error, offset int64, traced bool) {
	errno, ok := errors.AsType[syscall.Errno](err)
	if err != nil && !ok {
		errno = syscall.EIO
	}
	answer := [3]uint64{uint64(errno), uint64(offset), flag(traced)}
	_, _ = p.to.Write(abi.Bytes(&answer)) // If the peer has gone, serve says why.
}

func flag(b bool) uint64 {
	if b {
		return 1
	}
	return 0
}
