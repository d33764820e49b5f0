package provider

import (
	"unsafe"

	"github.com/goverbs/goverbs/uverbs/work"
)

// Direct is a QP that takes one of the commonest requests with its arguments in registers, and rings
// the doorbell. It is worth having where the doorbell is a store, and not where it is a system call.
//
// uverbs has checked the request, and its data is not empty. A method may do nothing and report
// false for any reason, such as a full queue. uverbs then calls PostSend or PostRecv.
type Direct interface {
	// PostOne posts a read, or a send or a write with or without immediate data.
	PostOne(id uint64, op work.Op, flags work.Flags, sge work.SGE, remote work.Remote, x Extra) bool
	// PostInline does the same with inline data.
	PostInline(id uint64, op work.Op, flags work.Flags, data []byte, remote work.Remote, x Extra) bool
}

// DirectRecv is the same for a receive. It is worth having on any device.
type DirectRecv interface {
	RecvOne(id uint64, sge work.SGE) bool
}

// Extra holds the arguments for which there are no registers left. Only a datagram has an AH, a QP and a QKey.
type Extra struct {
	AH   AH
	QP   work.QPN
	QKey work.QKey
	Imm  uint32
}

// Borrow returns s, hidden from the compiler's escape analysis. Without it, a call through an
// interface would move the caller's requests to the heap. The callee must not let s, or anything
// that s points to, escape: uverbs has a test that the compiler finds this true of every provider.
//
// The stack must not move while the pointer is a uintptr, so Borrow may make no call, not even the race detector's.
//
//go:nocheckptr
func Borrow[T any](s []T) []T {
	header := [3]uintptr{uintptr(unsafe.Pointer(unsafe.SliceData(s))), uintptr(len(s)), uintptr(len(s))}
	return *(*[]T)(unsafe.Pointer(&header))
}

// CopyShort copies with no call, which for a little inline data is quicker than copy.
func CopyShort(to unsafe.Pointer, data []byte) {
	from := unsafe.Pointer(unsafe.SliceData(data))
	if len(data) >= 16 {
		for at := len(data) - 16; at > 0; at -= 16 {
			*(*[16]byte)(unsafe.Add(to, at)) = *(*[16]byte)(unsafe.Add(from, at))
		}
		*(*[16]byte)(to) = *(*[16]byte)(from)
		return
	}
	at := len(data)
	for ; at >= 4; at -= 4 {
		*(*[4]byte)(unsafe.Add(to, at-4)) = *(*[4]byte)(unsafe.Add(from, at-4))
	}
	for i := range at {
		*(*byte)(unsafe.Add(to, i)) = data[i]
	}
}

// Element is &s[i] with no check of bounds, for an index that is masked and did not come from a device.
func Element[T any](s []T, i uint32) *T {
	return (*T)(unsafe.Add(unsafe.Pointer(unsafe.SliceData(s)), uintptr(i)*unsafe.Sizeof(s[0])))
}
