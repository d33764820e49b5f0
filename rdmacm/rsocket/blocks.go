package rsocket

// The send buffer is a few blocks rather than a ring, so that ReadFrom can keep one for as long as
// its reader blocks, while writes go on through the others.
const blockCount = 4

// A block is filled from its start, and is empty again once its last send has completed.
type block struct {
	// start is its place in the send buffer.
	start int
	bytes []byte
	used  int
	last  uint64
	// held is set while a call is filling the block, or sending from it.
	held bool
}

func (b *block) free() []byte { return b.bytes[b.used:] }

type blockPool struct {
	blocks [blockCount]block
	// readingFrom is set while a ReadFrom may hold a block. Only one may, so that writes never starve.
	readingFrom bool
}

func newBlockPool(buffer []byte) (p blockPool) {
	size := len(buffer) / blockCount
	for i := range p.blocks {
		start := i * size
		p.blocks[i] = block{start: start, bytes: buffer[start : start+size : start+size]}
	}
	return p
}

// hold returns a block that has room for n bytes or is at least half empty, or else nil.
func (p *blockPool) hold(n int, completed uint64) *block {
	for i := range p.blocks {
		b := &p.blocks[i]
		if b.held {
			continue
		}
		if b.last <= completed {
			b.used = 0
		}
		if len(b.free()) >= min(n, len(b.bytes)/2) {
			b.held = true
			return b
		}
	}
	return nil
}
