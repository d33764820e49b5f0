package efa

import (
	"slices"

	"github.com/goverbs/goverbs/integration/guest/internal/emulator/pci"
)

const firstKey = 0x100

const (
	localRead   = 0
	localWrite  = 1 << 0
	remoteWrite = 1 << 1
	remoteRead  = 1 << 2
)

type region struct {
	pd                      uint16
	rights                  byte
	start, length, pageSize uint64
	pages                   []byte // 8 bytes each
}

func (a *adapter) registerMR(in, out []byte) status {
	const listInMemory, listInPieces = 1 << 1, 1 << 2
	r := &region{pd: le.Uint16(in[4:]), length: le.Uint64(in[40:]), pageSize: 1 << (in[48] & 0x1f), rights: in[49], start: le.Uint64(in[56:])}
	switch {
	case in[3]&listInPieces != 0:
		// A chunk names up to 510 pages of the list, and ends by naming the next chunk.
		for link := in[8:20]; le.Uint32(link) != 0; {
			chunk := a.At(le.Uint64(link[4:]), int(le.Uint32(link)))
			for page := range slices.Chunk(chunk[:len(chunk)-12], 8) {
				r.pages = append(r.pages, a.At(le.Uint64(page), pageSize)...)
			}
			link = chunk[len(chunk)-12:]
		}
	case in[3]&listInMemory != 0:
		r.pages = slices.Clone(a.At(le.Uint64(in[12:]), int(le.Uint32(in[8:]))))
	default:
		r.pages = slices.Clone(in[8:40])
	}
	n, result := a.regions.add(r, maxRegions, out)
	le.PutUint32(out[8:], firstKey+n)
	le.PutUint32(out[12:], firstKey+n)
	return result
}

// translate checks a QP's right to n bytes, and finds them.
func (q *qp) translate(key uint32, addr, n uint64, right byte) (s pci.Span, allowed bool) {
	if n == 0 {
		return nil, true
	}
	r := q.a.regions.get(key - firstKey)
	if r == nil || r.pd != q.pd || r.rights&right != right || addr-r.start > r.length || n > r.length-(addr-r.start) {
		return nil, false
	}
	for offset := addr - r.start + r.start%r.pageSize; n > 0; {
		piece := min(n, r.pageSize-offset%r.pageSize)
		s = append(s, q.a.At(le.Uint64(r.pages[offset/r.pageSize*8:])+offset%r.pageSize, int(piece)))
		offset, n = offset+piece, n-piece
	}
	return s, true
}
