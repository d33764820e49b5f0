package efa

import (
	"cmp"
	"slices"
	"sync/atomic"

	"github.com/goverbs/goverbs/internal/provider"
	"github.com/goverbs/goverbs/uverbs/work"
)

// ledger keeps a queue's outstanding requests. They complete in any order, so a place in the ring
// cannot name one. Each takes a ticket, whose number the adapter returns in the completion.
//
// One poster takes tickets while one poller gives them back, through a ring, so that a post needs no
// locked instruction. The free ones are a stack, so that a busy queue keeps reusing the few that are
// in the cache.
type ledger struct {
	tickets []ticket
	// returned is the ring, a power of two of numbers with room for every ticket.
	returned []uint16

	// These belong to the poster. posted counts requests, and collected the tickets taken from the ring.
	free              []uint16
	posted, collected uint64

	// settled counts the tickets put in the ring.
	settled counter
}

type ticket struct {
	// serial is the request's place among those posted, from 1, or zero if the ticket is not in use.
	// Setting it publishes the request, and whoever clears it owns the ticket.
	serial counter
	request
}

// counter is a number that a post and a poll share. Whoever loads a value sees all that was
// written before it was published.
type counter struct{ value uint64 }

func (c *counter) load() uint64  { return atomic.LoadUint64(&c.value) }
func (c *counter) clear() uint64 { return atomic.SwapUint64(&c.value, 0) }

// request is what a completion must report and the adapter does not.
type request struct {
	id     uint64
	kind   work.Kind
	length uint32
}

func (l *ledger) init(depth uint32) {
	l.tickets, l.returned, l.free = make([]ticket, depth), make([]uint16, provider.CeilPow2(depth)), make([]uint16, depth)
	for i := range l.free {
		l.free[i] = uint16(len(l.free) - 1 - i)
	}
}

// room stacks the tickets that have come back, and returns how many are free.
func (l *ledger) room() int {
	for settled := l.settled.load(); l.collected != settled; l.collected++ {
		n := len(l.free)
		l.free = l.free[:n+1]
		l.free[n] = l.returned[l.collected&uint64(len(l.returned)-1)]
	}
	return len(l.free)
}

// open records a request, for which there must be room, and returns its ticket's number.
func (l *ledger) open(r request) uint16 {
	top := len(l.free) - 1
	number := l.free[top]
	l.free = l.free[:top]
	t := &l.tickets[number]
	t.request = r
	l.posted++
	t.serial.publish(l.posted)
	return number
}

// settle frees a ticket and returns its request, unless no request has that number.
func (l *ledger) settle(number uint16) (r request, ok bool) {
	if int(number) >= len(l.tickets) || l.tickets[number].serial.clear() == 0 {
		return r, false
	}
	r, settled := l.tickets[number].request, l.settled.load()
	l.returned[settled&uint64(len(l.returned)-1)] = number
	l.settled.publish(settled + 1)
	return r, true
}

// span counts the requests from the oldest that is outstanding to the newest that was posted.
// Posts are excluded.
func (l *ledger) span() int {
	oldest := l.posted + 1
	for i := range l.tickets {
		if serial := l.tickets[i].serial.load(); serial != 0 {
			oldest = min(oldest, serial)
		}
	}
	return int(l.posted + 1 - oldest)
}

// discard forgets every request, the newest first, as if none had been posted. It returns them, the
// oldest first. Posts are excluded.
func (l *ledger) discard() (requests []request) {
	type held struct {
		serial uint64
		number uint16
	}
	var all []held
	for i := range l.tickets {
		if serial := l.tickets[i].serial.load(); serial != 0 {
			all = append(all, held{serial, uint16(i)})
		}
	}
	slices.SortFunc(all, func(a, b held) int { return cmp.Compare(b.serial, a.serial) })
	l.room()
	for _, h := range all {
		if l.tickets[h.number].serial.clear() != 0 { // A poll may be at work, and the ring is its own.
			l.free = append(l.free, h.number)
			requests = append(requests, l.tickets[h.number].request)
		}
	}
	slices.Reverse(requests)
	return requests
}
