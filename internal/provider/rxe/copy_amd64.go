package rxe

import (
	"unsafe"

	"github.com/goverbs/goverbs/uverbs/work"
)

// copyCompletions is copyPortably in half the instructions. dst must not be empty.
//
//go:noescape
func copyCompletions(dst []work.Completion, slots unsafe.Pointer, stride uintptr) (statuses work.Status, flags work.CompletionFlags, kinds work.Kind)
