package sys

// Store32 is Store64 for four bytes. It needs no assembly: an aligned
// word is one store, and neither the compiler nor the processor moves it ahead of an earlier one.
func (r *Registers) Store32(at int, value uint32) {
	r.words[(at+3)>>2] = value
	if r.watcher != nil {
		report32(r, at, value)
	}
}

// ToDevice needs no instruction on amd64, since the processor and Go's compiler keep stores in order.
func ToDevice() {}

// FromDevice needs none either: both keep an atomic load ahead of whatever follows it.
func FromDevice() {}
