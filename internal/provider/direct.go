package provider

import (
	"unsafe"

	"github.com/goverbs/goverbs/uverbs/work"
)

// These interfaces take one of the commonest requests with its arguments in registers, and ring the
// doorbell. They are worth having where the doorbell is a store, and not where it is a system call.
//
// uverbs has checked the request, and its data is not empty. The operation is a read, or a send or a
// write with or without immediate data. A method may do nothing and report false for any reason,
// such as a full queue. uverbs then calls PostSend or PostRecv.
type (
	// DirectSender is used if the QP is a connected one.
	DirectSender interface {
		PostOne(id uint64, op work.Op, flags work.Flags, sge work.SGE, remote work.Remote, imm uint32) bool
		PostInline(id uint64, op work.Op, flags work.Flags, data []byte, remote work.Remote, imm uint32) bool
	}
	// DirectDatagramSender is used if it is a datagram QP.
	DirectDatagramSender interface {
		PostOneTo(id uint64, op work.Op, flags work.Flags, sge work.SGE, remote work.Remote, to Dest) bool
		SendInlineTo(id uint64, op work.Op, flags work.Flags, data []byte, to Dest) bool
	}
	// DirectReceiver is used for any QP.
	DirectReceiver interface {
		RecvOne(id uint64, sge work.SGE) bool
	}
)

// Dest is a datagram's destination, with its address handle looked up, and the immediate data for it.
type Dest struct {
	AH   AH
	QP   work.QPN
	QKey work.QKey
	Imm  uint32
}

// Borrow returns s, hidden from the compiler's escape analysis. Without it, a call through an
// interface would move the caller's requests to the heap. The callee must not let s, or anything
// that s points to, escape: uverbs has a test that the compiler finds this true of every provider.
func Borrow[T any](s []T) []T {
	header := [3]uintptr{uintptr(unsafe.Pointer(unsafe.SliceData(s))), uintptr(len(s)), uintptr(len(s))}
	return *(*[]T)(unsafe.Pointer(&header))
}
