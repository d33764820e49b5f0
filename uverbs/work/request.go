// Package work holds what the data path passes: work requests and their completions.
//
// Numbers are in host order. A post copies what it needs from a request, so the request, its
// SGL and its inline data can be reused as soon as the post returns.
package work

import "fmt"

// QPN is the number of a queue pair.
type QPN uint32

// QKey is the key that a datagram must carry to be admitted by a QP.
type QKey uint32

// LKey grants the local device access to a memory region.
type LKey uint32

// RKey grants a peer access to a memory region or window.
type RKey uint32

// Handle names an address handle or a memory window in a request, without pointing to it.
// Its value means nothing outside the library. A stale one is refused at the post.
type Handle uint64

// SGE is a piece of a registered region, usually from MR.Slice. The memory belongs to the device
// from the post until the request's completion.
type SGE struct {
	Addr   uint64
	Length uint32
	Key    LKey
}

// Remote is a place in a peer's memory, from the peer's MR.Remote or MW.Bind.
type Remote struct {
	Addr uint64
	Key  RKey
}

// Add returns the place offset bytes further on.
func (r Remote) Add(offset int) Remote { return Remote{Addr: r.Addr + uint64(offset), Key: r.Key} }

// Dest is where a datagram goes, from AH.Dest.
type Dest struct {
	AH   Handle
	QP   QPN
	QKey QKey
}

// Binding is a change to a memory window that has been prepared by MW.Bind.
type Binding struct {
	Window Handle
	// Remote is how a peer reaches the window once it is bound.
	Remote Remote
}

// Recv asks for one incoming message to be placed in SGL.
type Recv struct {
	// ID comes back in the completion.
	ID  uint64
	SGL []SGE
}

// Send is a request on a send queue. With only SGL or Inline set, it is a signalled send.
type Send struct {
	// ID comes back in the completion.
	ID    uint64
	Op    Op
	Flags Flags
	// Imm is the immediate data of SendImm and WriteImm.
	Imm uint32
	// SGL is the data to send or write, or the place for the result of a read or an atomic.
	SGL []SGE
	// Inline replaces SGL in a send or a write. It is copied at the post and need not be registered.
	Inline []byte
	// Remote is the target of a write, a read, an atomic or a flush.
	Remote Remote
	// Compare is what CompareSwap expects to find.
	Compare uint64
	// Value is what CompareSwap and AtomicWrite store, and what FetchAdd adds.
	Value uint64
	// Invalidate is the key that SendInvalidate and LocalInvalidate revoke.
	Invalidate RKey
	// FlushLength is how many bytes a flush covers. Zero means the whole region.
	FlushLength uint32
	// To is a datagram's destination.
	To Dest
	// Binding is what Bind applies.
	Binding Binding
}

// Op is an operation. A device need not support them all, and more may be added.
type Op uint8

// The operations. Atomics work on eight aligned bytes, and those that return the old value need
// an SGL of one eight-byte piece.
//
// On Soft-RoCE over a network that loses or reorders packets, give reads and atomics a QP that
// carries no sends or writes. Otherwise the kernel may lose one's result, which gives [BadResponse].
const (
	SendMessage     Op = iota // a message for the peer's next receive
	SendImm                   // the same, with Imm
	SendInvalidate            // the same, revoking a window's key at the peer
	Write                     // copy to Remote
	WriteImm                  // the same, then complete one of the peer's receives with Imm
	Read                      // copy from Remote
	CompareSwap               // store Value at Remote if it holds Compare
	FetchAdd                  // add Value to Remote
	AtomicWrite               // store Value at Remote in one piece
	Flush                     // make earlier writes to Remote visible to the whole peer
	FlushPersistent           // make them durable in persistent memory
	Bind                      // apply Binding
	LocalInvalidate           // revoke a local window's key
)

var opNames = [...]string{
	"send", "send with immediate", "send with invalidate", "write", "write with immediate", "read",
	"compare-and-swap", "fetch-and-add", "atomic write", "flush", "persistent flush", "bind", "local invalidate",
}

func (op Op) String() string {
	if int(op) < len(opNames) {
		return opNames[op]
	}
	return fmt.Sprintf("operation %d", uint8(op))
}

// Flags change how a request is carried out.
type Flags uint8

const (
	// Unsignaled asks for no completion unless the request fails. Its memory and its place in the
	// queue are free once a later, signalled request has completed; but on Soft-iWARP, a read has
	// landed only once a later read or a fenced request has. On Soft-RoCE, a read or an atomic can
	// fail with no completion, so only a later request's success shows that it has its result.
	Unsignaled Flags = 1 << iota
	// Fence holds the request back until earlier reads and atomics have finished. Soft-RoCE also
	// lets it go after one that has lost its result, so there poll a result before forwarding it.
	Fence
	// Solicited wakes a receiver whose CQ waits only for solicited messages.
	Solicited
)
