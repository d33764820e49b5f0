package rxe

import (
	"unsafe"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/uverbs/work"
)

// copyPortably fills dst from consecutive slots, which are stride bytes apart. It returns all their
// statuses and all their flags, each ORed together, and their kinds ANDed, so that the caller can
// skip work that none of them needs.
func copyPortably(dst []work.Completion, slots unsafe.Pointer, stride uintptr) (statuses work.Status, flags work.CompletionFlags, kinds work.Kind) {
	type words = [unsafe.Sizeof(abi.WC{}) / 8]uint64
	kinds = ^kinds
	for i := range dst {
		c := &dst[i]
		to, from := (*words)(unsafe.Pointer(c)), (*words)(unsafe.Add(slots, uintptr(i)*stride))
		// Word by word, because assigning the whole would call memmove.
		to[0], to[1], to[2], to[3], to[4], to[5] = from[0], from[1], from[2], from[3], from[4], from[5]
		c.Tag, c.Timestamp = 0, 0
		statuses |= c.Status
		flags |= c.Flags
		kinds &= c.Kind
	}
	return statuses, flags, kinds
}
