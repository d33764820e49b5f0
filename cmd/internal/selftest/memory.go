package selftest

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"slices"

	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

const (
	// longest is the longest message. It takes many packets and pages, and ends within one.
	longest    = 64<<10 + 1
	regionSize = 80 << 10
)

// memory is a region, and a model of what all of it should hold. So a byte that lands in the wrong
// place is caught, as is one that does not land.
type memory struct {
	mr    *uverbs.MR
	model []byte
}

// A span is a stretch of a region.
type span struct{ offset, length int }

func (r *rig) newMemory(config uverbs.MRConfig) memory {
	mr := must(r.domain().Alloc(regionSize, config))
	r.scramble(mr.Bytes())
	return memory{mr, slices.Clone(mr.Bytes())}
}

// scramble fills b with bytes that the check has not used before.
func (r *rig) scramble(b []byte) []byte {
	var word [8]byte
	for rest := b; len(rest) > 0; rest = rest[copy(rest, word[:]):] {
		binary.LittleEndian.PutUint64(word[:], r.random.Uint64())
	}
	return b
}

func (r *rig) fresh(size int) []byte { return r.scramble(make([]byte, size)) }

func (m *memory) sgl(spans ...span) (sgl []work.SGE) {
	for _, s := range spans {
		sgl = append(sgl, m.mr.Slice(s.offset, s.length))
	}
	return sgl
}

func total(spans []span) (length int) {
	for _, s := range spans {
		length += s.length
	}
	return length
}

func scatter(into, data []byte, spans []span) {
	for _, s := range spans {
		data = data[copy(into[s.offset:][:s.length], data):]
	}
}

// expect records that the device is to place data in the spans.
func (m *memory) expect(data []byte, spans ...span) { scatter(m.model, data, spans) }

// store places data in the spans.
func (m *memory) store(data []byte, spans ...span) {
	scatter(m.mr.Bytes(), data, spans)
	m.expect(data, spans...)
}

// load returns what the spans hold.
func (m *memory) load(spans ...span) (data []byte) {
	for _, s := range spans {
		data = append(data, m.mr.Bytes()[s.offset:][:s.length]...)
	}
	return data
}

func byteCount(n int) string {
	if n == 1 {
		return "1 byte"
	}
	return fmt.Sprint(n, " bytes")
}

// verify compares both ends' memory with its model.
func (r *rig) verify() {
	for _, e := range r.ends {
		got := e.mr.Bytes()
		if bytes.Equal(got, e.model) {
			continue
		}
		first, last, wrong := -1, 0, 0
		for i := range got {
			if got[i] != e.model[i] {
				if last, wrong = i, wrong+1; first < 0 {
					first = i
				}
			}
		}
		stop := min(first+8, last+1)
		failf("the %s's memory differs in %s, from offset %d to %d: it has %x in place of %x",
			e.name, byteCount(wrong), first, last, got[first:stop], e.model[first:stop])
	}
}
