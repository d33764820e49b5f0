package pci

const (
	msixPending   = 0x1000 // where the pending bits are said to be; they read as zero
	msixEnabled   = 0x80
	msixAllMasked = 0x40
)

type msix struct {
	table   []byte // 16 bytes a vector: address, data, mask
	pending []bool
}

func (m *msix) init(vectors int) {
	m.table, m.pending = make([]byte, 16*vectors), make([]bool, vectors)
	for v := range vectors {
		m.table[16*v+12] = 1
	}
}

// Interrupt raises a vector, now or when it is unmasked.
func (f *Function) Interrupt(vector int) {
	f.msix.pending[vector] = true
	f.deliver()
}

func (f *Function) deliver() {
	if f.config[configMSIX+3]&(msixEnabled|msixAllMasked) != msixEnabled {
		return
	}
	for v, pending := range f.msix.pending {
		if entry := f.msix.table[16*v:]; pending && entry[12]&1 == 0 {
			f.msix.pending[v] = false
			f.bus.store(le.Uint64(entry), le.Uint32(entry[8:]))
		}
	}
}

func (f *Function) accessTable(offset uint64, b []byte, write bool) {
	switch {
	case offset >= uint64(len(f.msix.table)):
	case write:
		copy(f.msix.table[offset:], b)
		f.deliver()
	default:
		copy(b, f.msix.table[offset:])
	}
}
