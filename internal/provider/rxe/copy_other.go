//go:build !amd64

package rxe

import (
	"unsafe"

	"github.com/goverbs/goverbs/uverbs/work"
)

func copyCompletions(dst []work.Completion, slots unsafe.Pointer, stride uintptr) (work.Status, work.CompletionFlags, work.Kind) {
	return copyPortably(dst, slots, stride)
}
