package sys

// Store32 is Store64 for four bytes.
func (r *Registers) Store32(at int, value uint32) {
	_ = r.mapping.Bytes[at : at+4]
	store32(r, at, value)
}

//go:noescape
func store32(r *Registers, at int, value uint32)

// ToDevice makes a device see earlier stores to ordinary memory before later ones: a request
// before the record that announces it.
func ToDevice()

// FromDevice keeps later loads and stores behind earlier loads: an entry's body behind the bit that
// says it is valid, and the record that frees the entry behind its body.
func FromDevice()
