package sys

// Store32 is Store64 for four bytes.
func (r *Registers) Store32(at int, value uint32) {
	_ = r.mapping.Bytes[at : at+4]
	store32(r, at, value)
}

//go:noescape
func store32(r *Registers, at int, value uint32)
