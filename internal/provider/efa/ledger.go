package efa

import (
	"cmp"
	"slices"
	"sync/atomic"

	"github.com/goverbs/goverbs/uverbs/work"
)

// ledger keeps a queue's outstanding requests. They complete in any order, so a place in the ring
// cannot name one. Each takes a ticket, whose number the adapter returns in the completion.
//
// One poster takes tickets while pollers give them back. The free ones are a stack, so that a busy
// queue keeps reusing the few that are in the cache.
type ledger struct {
	tickets []ticket
	// free is the ticket on top of the stack, or len(tickets) if that is empty.
	free atomic.Uint32
	// posted counts requests. It belongs to the poster.
	posted uint64
}

type ticket struct {
	// serial is the request's place among those posted, from 1, or zero if the ticket is not in use.
	// Setting it publishes the request, and whoever clears it owns the ticket.
	serial atomic.Uint64
	request
	below uint32
}

// request is what a completion must report and the adapter does not.
type request struct {
	id     uint64
	kind   work.Kind
	length uint32
}

func (l *ledger) init(depth uint32) {
	l.tickets = make([]ticket, depth)
	for i := range l.tickets {
		l.tickets[i].below = uint32(i) + 1
	}
}

// open records a request and returns its ticket's number, unless the queue is full.
func (l *ledger) open(r request) (number uint16, ok bool) {
	for {
		top := l.free.Load()
		if int(top) >= len(l.tickets) {
			return 0, false
		}
		// Nobody else takes tickets, so while this one is on top, the one below it cannot change.
		if t := &l.tickets[top]; l.free.CompareAndSwap(top, t.below) {
			t.request = r
			l.posted++
			t.serial.Store(l.posted)
			return uint16(top), true
		}
	}
}

// settle frees a ticket and returns its request, unless no request has that number.
func (l *ledger) settle(number uint16) (r request, ok bool) {
	if int(number) >= len(l.tickets) {
		return r, false
	}
	t := &l.tickets[number]
	if t.serial.Swap(0) == 0 {
		return r, false
	}
	for r = t.request; ; {
		if t.below = l.free.Load(); l.free.CompareAndSwap(t.below, uint32(number)) {
			return r, true
		}
	}
}

// span counts the requests from the oldest that is outstanding to the newest that was posted.
// Posts are excluded.
func (l *ledger) span() int {
	oldest := l.posted + 1
	for i := range l.tickets {
		if serial := l.tickets[i].serial.Load(); serial != 0 {
			oldest = min(oldest, serial)
		}
	}
	return int(l.posted + 1 - oldest)
}

// discard forgets every request, the newest first, as if none had been posted. Posts are excluded.
func (l *ledger) discard() {
	type held struct {
		serial uint64
		number uint16
	}
	var all []held
	for i := range l.tickets {
		if serial := l.tickets[i].serial.Load(); serial != 0 {
			all = append(all, held{serial, uint16(i)})
		}
	}
	slices.SortFunc(all, func(a, b held) int { return cmp.Compare(b.serial, a.serial) })
	for _, h := range all {
		l.settle(h.number)
	}
}
