package mlx5

import (
	"slices"

	"github.com/goverbs/goverbs/integration/guest/internal/emulator/pci"
)

const endOfList = 0x100 // the key that ends a receive's scatter list

// How a key finds its memory.
const (
	modePhysical = 0
	modePages    = 1
	modeIndirect = 2 // through other keys, as a window does
)

// The rights to a region, by the names of their bits.
const (
	localRead    = "mkc.lr"
	localWrite   = "mkc.lw"
	remoteRead   = "mkc.rr"
	remoteWrite  = "mkc.rw"
	remoteAtomic = "mkc.a"
)

const anyQP = 0xffffff

type mkey struct {
	context record
	table   []byte
}

func init() {
	handle(func(a *adapter, in, out record) status {
		k := &mkey{context: in.part("create_mkey_in.memory_key_mkey_entry")}
		k.table = slices.Clone(in.from("create_mkey_in.klm_pas_mtt[0]"))
		_, result := enter(a, "MKEY", a.mkeys, k, out)
		return result
	}, "CREATE_MKEY")
	handle(func(a *adapter, in, _ record) status { return remove(a, "MKEY", a.mkeys, in) }, "DESTROY_MKEY")
}

// translate checks a QP's right to n bytes, and finds them.
func (q *qp) translate(key uint32, addr, n uint64, right string) (s pci.Span, allowed bool) {
	if n == 0 {
		return nil, true
	}
	k := q.a.mkeys[key>>8]
	if k == nil {
		return nil, false
	}
	c := k.context
	start, length, owner := c.get64("mkc.start_addr"), c.get64("mkc.len"), c.get("mkc.qpn")
	offset := addr - start
	if c.has("mkc.free") || c.get("mkc.mkey_7_0") != key&0xff || !c.has(right) ||
		c.get("mkc.pd") != q.context.get("qpc.pd") || owner != anyQP && owner != q.number ||
		!c.has("mkc.length64") && (offset > length || n > length-offset) {
		return nil, false
	}

	switch c.get("mkc.access_mode_1_0") {
	case modePhysical:
		return pci.Span{q.a.At(addr, int(n))}, true
	case modePages:
		size := uint64(1) << c.get("mkc.log_page_size")
		for offset += start % size; n > 0; {
			piece := min(n, size-offset%size)
			page := be.Uint64(k.table[offset/size*8:]) &^ 7
			if page == 0 { // absent, and no transport here can wait for a page
				return nil, false
			}
			s = append(s, q.a.At(page+offset%size, int(piece)))
			offset, n = offset+piece, n-piece
		}
	case modeIndirect:
		inner := localWrite
		if right == localRead || right == remoteRead {
			inner = localRead
		}
		for entry := range slices.Chunk(k.table, 16) {
			size := uint64(be.Uint32(entry))
			if offset >= size {
				offset -= size
				continue
			}
			piece := min(n, size-offset)
			more, allowed := q.translate(be.Uint32(entry[4:]), be.Uint64(entry[8:])+offset, piece, inner)
			if !allowed {
				return nil, false
			}
			s, offset, n = append(s, more...), 0, n-piece
		}
	}
	return s, n == 0
}

// invalidate revokes a key at the peer's request.
func (q *qp) invalidate(key uint32) bool {
	k := q.a.mkeys[key>>8]
	if k == nil || !k.context.has("mkc.en_rinval") || k.context.get("mkc.mkey_7_0") != key&0xff ||
		k.context.get("mkc.pd") != q.context.get("qpc.pd") {
		return false
	}
	k.context.fill(values{"mkc.free": 1, "mkc.qpn": anyQP})
	return true
}
