package sys

// Store32 is Store64 for four bytes, which must lie in the mapping.
func (r *Registers) Store32(at int, value uint32) { store32(r, at, value) }

//go:noescape
func store32(r *Registers, at int, value uint32)
