package pci

import (
	"encoding/binary"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"syscall"
	"unsafe"
)

// Memory is the guest's RAM as a bus master sees it. There is no IOMMU, so a
// DMA address is a guest-physical address.
type Memory struct{ regions []region }

type region struct {
	base  uint64
	bytes []byte
}

// At returns the n bytes at addr, in place. It panics if they are not RAM.
func (m *Memory) At(addr uint64, n int) []byte {
	for _, r := range m.regions {
		if off := addr - r.base; addr >= r.base && off <= uint64(len(r.bytes)) && uint64(n) <= uint64(len(r.bytes))-off {
			return r.bytes[off : off+uint64(n) : off+uint64(n)]
		}
	}
	panic(strayDMA(fmt.Sprintf("DMA of %d bytes at %#x is outside RAM", n, addr)))
}

type strayDMA string

// A Span is a run of guest memory, in pieces.
type Span [][]byte

// Bytes returns a copy of the memory.
func (s Span) Bytes() []byte { return slices.Concat(s...) }

// Store fills the memory with as much of data as fits.
func (s Span) Store(data []byte) {
	for _, piece := range s {
		data = data[copy(piece, data):]
	}
}

// Publish copies a queue entry so that the guest sees the aligned word at
// offset flag, which holds the ownership bit, only after all the rest.
func Publish(dst, entry []byte, flag int) {
	copy(dst[:flag], entry)
	copy(dst[flag+4:], entry[flag+4:])
	atomic.StoreUint32((*uint32)(unsafe.Pointer(&dst[flag])), binary.NativeEndian.Uint32(entry[flag:]))
}

// remap replaces the map of RAM. The message holds three arrays of eight
// numbers: addresses, sizes, and offsets into the files that came with it.
func (m *Memory) remap(msg []byte, files []int) error {
	if err := m.unmap(); err != nil {
		return err
	}
	for i, fd := range files {
		column := func(c int) uint64 { return le.Uint64(msg[64*c+8*i:]) }
		b, err := syscall.Mmap(fd, int64(column(2)), int(column(1)), syscall.PROT_READ|syscall.PROT_WRITE, syscall.MAP_SHARED)
		if err != nil {
			return fmt.Errorf("mapping guest RAM: %w", err)
		}
		m.regions = append(m.regions, region{column(0), b})
	}
	return nil
}

func (m *Memory) unmap() (err error) {
	for _, r := range m.regions {
		err = errors.Join(err, syscall.Munmap(r.bytes))
	}
	m.regions = nil
	return err
}
