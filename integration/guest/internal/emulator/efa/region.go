package efa

import (
	"slices"

	"github.com/goverbs/goverbs/integration/guest/internal/emulator/pci"
)

const (
	firstKey  = 0x100
	localRead = 0 // every region allows it
)

type region struct {
	pd                      uint16
	rights                  byte
	start, length, pageSize uint64
	pages                   []byte // 8 bytes each
}

func (a *adapter) registerMR(in *registerMRCommand, out *registerMRAnswer) status {
	r := &region{pd: in.Pd, length: in.Mr_length, pageSize: 1 << (in.Flags & pageShift), rights: in.Permissions, start: in.Iova}
	switch list := as[controlBuffer](in.Pbl[:]); {
	case in.Aq_common_desc.Flags&listInPieces != 0:
		// A chunk names up to 510 pages of the list, and ends by naming the next chunk.
		for list.Length != 0 {
			chunk := a.At(list.Address.value(), int(list.Length))
			for page := range slices.Chunk(chunk[:len(chunk)-controlBufferSize], 8) {
				r.pages = append(r.pages, a.At(le.Uint64(page), pageSize)...)
			}
			list = as[controlBuffer](chunk[len(chunk)-controlBufferSize:])
		}
	case in.Aq_common_desc.Flags&listInMemory != 0:
		r.pages = slices.Clone(a.At(list.Address.value(), int(list.Length)))
	default:
		r.pages = slices.Clone(in.Pbl[:])
	}
	n, result := a.regions.add(r, maxRegions)
	out.L_key, out.R_key = firstKey+n, firstKey+n
	return result
}

// regionOf returns nil unless the key is of a region in the QP's PD.
func (q *qp) regionOf(key uint32) *region {
	if r := q.a.regions.get(key - firstKey); r != nil && r.pd == q.pd {
		return r
	}
	return nil
}

// translate checks a QP's right to n bytes, and finds them.
func (q *qp) translate(key uint32, addr, n uint64, right byte) (s pci.Span, allowed bool) {
	if n == 0 {
		return nil, true
	}
	r := q.regionOf(key)
	if r == nil || r.rights&right != right || addr-r.start > r.length || n > r.length-(addr-r.start) {
		return nil, false
	}
	for offset := addr - r.start + r.start%r.pageSize; n > 0; {
		piece := min(n, r.pageSize-offset%r.pageSize)
		s = append(s, q.a.At(le.Uint64(r.pages[offset/r.pageSize*8:])+offset%r.pageSize, int(piece)))
		offset, n = offset+piece, n-piece
	}
	return s, true
}
