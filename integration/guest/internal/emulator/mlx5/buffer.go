package mlx5

// buffer is a queue's memory, given as a list of equal pages.
type buffer struct {
	a     *adapter
	pages []uint64
	shift uint32
	start uint64
}

// newBuffer reads a page list. A page is 4 KiB << logPage, and the queue
// starts offset sixty-fourths into the first. It fails if size does not fit.
func (a *adapter) newBuffer(list record, logPage, offset uint32, size int) (buffer, bool) {
	b := buffer{a: a, shift: 12 + logPage}
	b.start = uint64(offset) << (b.shift - 6)
	for ; len(list) >= 8; list = list[8:] {
		b.pages = append(b.pages, be.Uint64(list)&^(pageSize-1))
	}
	return b, b.start+uint64(size) <= uint64(len(b.pages))<<b.shift
}

// at returns n bytes, which must lie in one page, in place.
func (b buffer) at(offset uint32, n int) []byte {
	o := b.start + uint64(offset)
	return b.a.At(b.pages[o>>b.shift]+o&(1<<b.shift-1), n)
}

// read copies n bytes, a multiple of 16.
func (b buffer) read(offset, n uint32) (out []byte) {
	for i := uint32(0); i < n; i += 16 {
		out = append(out, b.at(offset+i, 16)...)
	}
	return out
}

// request copies the request that starts at a block of a send queue, round the ring's end.
func (b buffer) request(offset, blocks uint32, index uint16) []byte {
	block := func(i int) []byte { return b.read(offset+(uint32(index)+uint32(i))&(blocks-1)*64, 64) }
	w := block(0)
	size := max(16, 16*int(w[wqeSize]&0x3f))
	for len(w) < size {
		w = append(w, block(len(w)/64)...)
	}
	return w[:size]
}
