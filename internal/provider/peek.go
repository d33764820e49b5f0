package provider

import (
	"runtime"
	"sync/atomic"
	"unsafe"
)

// Peek lets a poll find a CQ empty with no lock and no call. It watches one word that the device writes,
// such as a ring's producer index or a word of the next entry. The ring is empty until that word changes.
// The word must stay readable, even after Release, for as long as the Peek is reachable.
//
// See, Watch and Hold are called under the CQ's lock. Their stores are plain, because an atomic one would
// cost a locked instruction, and a reader that races with a poll may be wrong anyway.
type Peek struct {
	// shown is word, or neverSeen while the Peek is held.
	shown unsafe.Pointer
	seen  uint32
	held  bool
	word  *uint32
	// Next is the Peek of the CQ's next ring, if it has several. It never changes.
	Next *Peek
}

// neverSeen is a value that no empty queue's word may have.
var neverSeen = ^uint32(0)

// See records the value that the word has while the CQ is empty, which is never all ones.
//
//go:norace
func (p *Peek) See(value uint32) { p.seen = value }

// Watch is like See, and also changes which word is watched.
//
//go:norace
func (p *Peek) Watch(word *uint32, value uint32) {
	p.word, p.seen = word, value
	if !p.held {
		p.shown = unsafe.Pointer(word)
	}
}

// Hold makes Empty false, whatever the ring holds, until it is undone.
func (p *Peek) Hold(held bool) {
	for ; p != nil; p = p.Next {
		word := p.word
		if p.held = held; held {
			word = &neverSeen
		}
		atomic.SwapPointer(&p.shown, unsafe.Pointer(word))
	}
}

// Empty may be wrong only while another goroutine polls or resizes the CQ. The value is loaded first,
// so that one recorded under Hold is never compared with the device's word.
func (p *Peek) Empty() bool {
	for p != nil && p.RingEmpty() {
		p = p.Next
	}
	return p == nil
}

// RingEmpty is Empty for this ring alone.
func (p *Peek) RingEmpty() bool {
	same := atomic.LoadUint32(&p.seen) == atomic.LoadUint32((*uint32)(atomic.LoadPointer(&p.shown)))
	runtime.KeepAlive(p)
	return same
}

// A Mark names the oldest entry in a CQ, so two that are equal mean that nothing was polled in between.
// An empty CQ's Mark is zero.
type Mark struct {
	word unsafe.Pointer
	seen uint32
}

// Mark looks at the first ring that is not empty. Like Empty, it may be wrong during a poll.
func (p *Peek) Mark() Mark {
	for ; p != nil; p = p.Next {
		if !p.RingEmpty() {
			return Mark{atomic.LoadPointer(&p.shown), atomic.LoadUint32(&p.seen)}
		}
	}
	return Mark{}
}
