//go:build linux

package sys

import (
	"bytes"
	"fmt"
	"os"
	"runtime/debug"
	"slices"
	"syscall"
	"testing"

	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
)

const untouched = 0xa5

// page is an adapter with one page of registers, between two that cannot be touched.
type page struct {
	Kernel
	bytes  []byte
	stores []string
}

func (p *page) Mmap(uint64, int, Protection) ([]byte, error) { return p.bytes, nil }

func (p *page) Stored(offset uint64, at, width int, data []byte) {
	p.stores = append(p.stores, describeStore(offset, at, width, data))
}

func describeStore(offset uint64, at, width int, data []byte) string {
	return fmt.Sprintf("%#x+%#x, %d at a time: %x", offset, at, width, data)
}

// guarded returns a page whose neighbours fault.
func guarded(t *testing.T) []byte {
	size := os.Getpagesize()
	all, err := syscall.Mmap(-1, 0, 3*size, syscall.PROT_NONE, syscall.MAP_PRIVATE|syscall.MAP_ANON)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = syscall.Munmap(all) })
	middle := all[size : 2*size : 2*size]
	if err := syscall.Mprotect(middle, syscall.PROT_READ|syscall.PROT_WRITE); err != nil {
		t.Fatal(err)
	}
	return middle
}

const pageOffset = 0x7000

func newPage(t *testing.T) (*page, *Registers) {
	debug.SetPanicOnFault(true)
	p := &page{bytes: guarded(t)}
	r, err := NewDevice(p, 0).MapRegisters(pageOffset, len(p.bytes))
	if err != nil {
		t.Fatal(err)
	}
	return p, r
}

func (p *page) wipe() {
	copy(p.bytes, bytes.Repeat([]byte{untouched}, len(p.bytes)))
	p.stores = nil
}

// expect checks that the page holds data at this place and nothing else, and that the watcher was told so.
func (p *page) expect(t *testing.T, at, width int, data []byte) {
	t.Helper()
	want := bytes.Repeat([]byte{untouched}, len(p.bytes))
	copy(want[at:], data)
	for i := range want {
		if p.bytes[i] != want[i] {
			t.Fatalf("after %d bytes at %#x, byte %#x is %#x, want %#x", len(data), at, i, p.bytes[i], want[i])
		}
	}
	if told := []string{describeStore(pageOffset, at, width, data)}; !slices.Equal(p.stores, told) {
		t.Fatalf("the watcher saw %q, want %q", p.stores, told)
	}
}

func TestRegisterStores(t *testing.T) {
	p, r := newPage(t)
	const value = 0xf8e7d6c5b4a39281
	want := []byte{0x81, 0x92, 0xa3, 0xb4, 0xc5, 0xd6, 0xe7, 0xf8}
	for _, kind := range []struct {
		width int
		store func(at int)
	}{
		{4, func(at int) { r.Store32(at, value&(1<<32-1)) }},
		{8, func(at int) { r.Store64(at, value) }},
		{8, func(at int) { r.Flush64(at, value) }},
	} {
		for _, at := range []int{0, kind.width, 0x800, len(p.bytes) - kind.width} {
			p.wipe()
			kind.store(at)
			p.expect(t, at, kind.width, want[:kind.width])
		}
	}
}

// The source is a ring against its guards, so a burst that read past either part would fault.
func TestBurst(t *testing.T) {
	p, r := newPage(t)
	ring := guarded(t)
	for i := range ring {
		ring[i] = byte(i%163 + 1)
	}
	const most = 5
	for head := range most {
		for tail := range most {
			first, second := ring[len(ring)-head*BlockSize:], ring[:tail*BlockSize]
			if head+tail == 0 {
				continue
			} else if tail == 0 {
				second = nil
			}
			want := slices.Concat(first, second)
			for _, at := range []int{0, 0x900, len(p.bytes) - len(want)} {
				p.wipe()
				r.Burst(at, first, second)
				p.expect(t, at, 8, want)
			}
		}
	}
}

func TestBurstBlock(t *testing.T) {
	p, r := newPage(t)
	ring := guarded(t)
	for i := range ring {
		ring[i] = byte(i%163 + 1)
	}
	for _, block := range [][]byte{ring[:BlockSize], ring[len(ring)-BlockSize:]} {
		for _, at := range []int{0, 0x900, len(p.bytes) - BlockSize} {
			p.wipe()
			r.BurstBlock(at, (*[BlockSize]byte)(block))
			p.expect(t, at, 8, block)
		}
	}
}

func TestRegistersRefuseToStoreOutside(t *testing.T) {
	p, r := newPage(t)
	block, end := make([]byte, BlockSize), len(p.bytes)
	for name, store := range map[string]func(){
		"Store32 across the end":     func() { r.Store32(end-3, 0) },
		"Store32 at the end":         func() { r.Store32(end, 0) },
		"Store32 before the start":   func() { r.Store32(-4, 0) },
		"Store64 across the end":     func() { r.Store64(end-4, 0) },
		"Flush64 across the end":     func() { r.Flush64(end-4, 0) },
		"Burst across the end":       func() { r.Burst(end-8, block, nil) },
		"Burst whose wrap is beyond": func() { r.Burst(end-BlockSize, block, block) },
		"BurstBlock across the end":  func() { r.BurstBlock(end-8, (*[BlockSize]byte)(block)) },
		"Burst before the start":     func() { r.Burst(-BlockSize, block, block) },
	} {
		p.wipe()
		func() {
			defer func() {
				// A fault has an address, and means that the store was tried.
				caught := recover()
				if _, faulted := caught.(interface{ Addr() uintptr }); caught == nil || faulted {
					t.Errorf("%s: got %v, want a failed check of bounds", name, caught)
				}
			}()
			store()
		}()
		if len(p.stores) > 0 || bytes.Count(p.bytes, []byte{untouched}) != end {
			t.Errorf("%s stored something: %q", name, p.stores)
		}
	}
}

func TestUnwatchedStoresAllocateNothing(t *testing.T) {
	rdmatest.NeedNoCover(t)
	p := &page{bytes: guarded(t)}
	r, err := NewDevice(struct{ Kernel }{p}, 0).MapRegisters(0, len(p.bytes))
	if err != nil {
		t.Fatal(err)
	}
	allocs := testing.AllocsPerRun(10, func() {
		block := [BlockSize]byte{4}
		ToDevice()
		r.Store32(0, 1)
		r.Store64(8, 2)
		r.Flush64(16, 3)
		r.Burst(64, block[:], nil)
		FromDevice()
	})
	if got := []byte{p.bytes[0], p.bytes[8], p.bytes[16], p.bytes[64]}; allocs != 0 || !bytes.Equal(got, []byte{1, 2, 3, 4}) || p.stores != nil {
		t.Errorf("%v allocations left %v, and a kernel that is no watcher saw %q", allocs, got, p.stores)
	}
}
