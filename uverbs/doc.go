// Package uverbs implements RDMA verbs directly on the kernel's interface, with no C library.
//
// [Open] a [Device], and create a [PD] and a [CQ] on it. In the PD, allocate an [MR] and create a
// [QP]. Post receives, then connect the QP, with [QP.Connect] or package rdmacm. Requests and
// completions are in package work.
//
// Everything is safe for concurrent use. Every object has a Close, which can be called twice or
// on nil, wakes whatever waits on the object, and fails with [ErrInUse] while another object needs it.
// Only [Device.Close] closes other objects too. An object that is never closed lives as long as its device. A nil or
// zero object refuses every call with [ErrInvalid].
//
// In a config, zero selects the default. If that default is not zero, [None] asks for zero. For a
// queue's sizes and the read depths, [Max] selects as much as the device allows. Any other value
// beyond a limit gives a [*LimitError].
//
// Structs here and in the other packages may gain fields, so name the fields in a literal.
//
// The package runs on Linux 6.1 or later, on amd64 and arm64. Elsewhere it compiles, and
// opening a device fails with [ErrNoRDMA] and [errors.ErrUnsupported].
package uverbs

import (
	"math"

	"github.com/goverbs/goverbs/negotiation"
)

const (
	// None asks for none of something, in a field where zero selects a default.
	None = negotiation.None
	// Max asks for as much as the device allows.
	Max = math.MaxInt
)
