//go:build linux

package fakedev

import (
	"io"
	"os"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/goverbs/goverbs/internal/sys"
)

// Process is the program that a kernel serves.
type Process interface {
	// Memory returns the program's own memory at an address, or nil if it has none there.
	Memory(addr uint64, length int) []byte
	// NewEventFile gives the program an fd, from which it can read what is written to events.
	NewEventFile() (fd uint32, events io.WriteCloser, err error)
}

type self struct{}

func (self) Memory(addr uint64, length int) []byte {
	if addr < uint64(pageSize) {
		return nil
	}
	return unsafe.Slice(*(**byte)(unsafe.Pointer(&addr)), length)
}

func (self) NewEventFile() (uint32, io.WriteCloser, error) {
	var ends [2]int
	if err := syscall.Pipe2(ends[:], syscall.O_CLOEXEC|syscall.O_NONBLOCK); err != nil {
		return 0, nil, err
	}
	return uint32(ends[0]), os.NewFile(uintptr(ends[1]), "events"), nil
}

var pageSize = os.Getpagesize()

func pageAlign(n int) int { return (n + pageSize - 1) &^ (pageSize - 1) }

// pin returns memory that the program has given to the adapter.
func (k *Kernel) pin(what string, addr uint64, length int, alignment uint64) ([]byte, error) {
	if addr%alignment != 0 {
		return nil, refuse(syscall.EINVAL, "%s is at %#x, which is not a multiple of %d", what, addr, alignment)
	}
	b := k.process.Memory(addr, length)
	if b == nil {
		return nil, refuse(syscall.EFAULT, "%s is at %#x, where there is no memory", what, addr)
	}
	return b, nil
}

// Caching is how an area is mapped.
type Caching uint8

// The kinds of mapping. All but RAM are the adapter's own memory.
const (
	RAM Caching = iota
	Uncached
	WriteCombined
)

// area is memory of the kernel's or the adapter's that the program may map.
type area struct {
	name    string
	key     uint64
	at      int64 // in the kernel's file
	bytes   []byte
	caching Caching
	// stored decodes a store.
	stored func(s Store)
}

// File returns the file that holds every area. Another process maps them from it.
func (k *Kernel) File() (*os.File, error) {
	if k.memory == nil {
		fd, err := unix.MemfdCreate("fakedev", unix.MFD_CLOEXEC)
		if err != nil {
			return nil, err
		}
		k.memory = os.NewFile(uintptr(fd), "fakedev")
	}
	return k.memory, nil
}

// Offset returns where in File a ring of the kernel's begins, or -1 if the ring is the program's own.
func (k *Kernel) Offset(ring []byte) int64 {
	for _, a := range k.areas {
		if at := sys.Address(ring) - sys.Address(a.bytes); at < uint64(len(a.bytes)) {
			return a.at + int64(at)
		}
	}
	return -1
}

// firstKey is above the offsets to which mlx5 gives a fixed meaning.
const firstKey = 1 << 32

func (k *Kernel) newArea(owner *header, name string, length int, caching Caching, stored func(Store)) (*area, error) {
	file, err := k.File()
	if err != nil {
		return nil, err
	}
	length = pageAlign(length)
	a := &area{name: owner.String() + " " + name, key: firstKey + uint64(k.used), at: k.used, caching: caching, stored: stored}
	k.used += int64(length)
	if err := file.Truncate(k.used); err != nil {
		return nil, err
	}
	if a.bytes, err = syscall.Mmap(int(file.Fd()), a.at, length, syscall.PROT_READ|syscall.PROT_WRITE, syscall.MAP_SHARED); err != nil {
		return nil, err
	}
	k.areas[a.key] = a
	owner.areas = append(owner.areas, a)
	return a, nil
}

func (k *Kernel) free(a *area) {
	delete(k.areas, a.key)
	_ = syscall.Munmap(a.bytes) // It is a whole mapping.
}

// Placement says where in [Kernel.File] a mapping's memory is.
type Placement struct {
	Name    string
	Offset  int64
	Caching Caching
}

// Place checks a request for a mapping as Mmap does, but leaves the mapping to the caller.
func (k *Kernel) Place(key uint64, length int, access sys.Protection) (Placement, error) {
	if err := k.injected("mmap"); err != nil {
		return Placement{}, err
	}
	a := k.areas[key]
	switch {
	case a == nil:
		return Placement{}, refuse(syscall.EINVAL, "nothing can be mapped at %#x", key)
	case pageAlign(length) != len(a.bytes):
		return Placement{}, refuse(syscall.EINVAL, "%s has %d bytes, and must be mapped whole, not %d", a.name, len(a.bytes), length)
	case a.caching != RAM && access&sys.WriteOnly == 0:
		k.fault("%s is mapped without write access", a.name)
	}
	return Placement{a.name, a.at, a.caching}, nil
}

// Mmap implements [sys.Kernel].
func (k *Kernel) Mmap(key uint64, length int, access sys.Protection) ([]byte, error) {
	k.Lock()
	defer k.Unlock()
	p, err := k.Place(key, length, access)
	if err != nil {
		return nil, err
	}
	// The caller unmaps it behind package syscall's back, so that must keep no record of it.
	addr, err := unix.MmapPtr(int(k.memory.Fd()), p.Offset, nil, uintptr(length), int(access), unix.MAP_SHARED)
	if err != nil {
		return nil, err
	}
	return unsafe.Slice((*byte)(addr), length), nil
}

// Store is a run of stores to the adapter's memory, each of Width bytes, in rising order.
type Store struct {
	// Area names the memory, as in "UAR 2 page".
	Area      string
	Caching   Caching
	At, Width int
	// Data is valid only during the call.
	Data []byte
}

// Stored implements [sys.StoreWatcher].
func (k *Kernel) Stored(key uint64, at, width int, data []byte) {
	k.Lock()
	defer k.Unlock()
	a := k.areas[key]
	if a == nil || a.caching == RAM {
		k.fault("a store to the mapping at %#x, which is not, or no longer, the adapter's", key)
		return
	}
	s := Store{a.name, a.caching, at, width, data}
	if k.Store != nil {
		k.Store(s)
	}
	if width == 0 || at%width != 0 {
		k.fault("%s: a store of %d bytes at %#x is not aligned", a.name, width, at)
		return
	}
	a.stored(s)
}
