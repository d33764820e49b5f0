package rsocket

import "github.com/goverbs/goverbs/uverbs/work"

// This file is the protocol's accounting, which checks every number that the peer sends.

// recvWindow accounts for the peer's data. The receive buffer is a ring, offered a half at a time.
// A credit stands only for a posted receive, so it is returned before its data has been read.
type recvWindow struct {
	half int
	// These count bytes since the start: read <= filled <= offered <= read + 2*half.
	read, filled, offered uint64

	depth int
	// used counts the data messages since credits were last granted, and messages all of them.
	used     int
	messages uint16
	// ended is set once the peer has said that it will write no more.
	ended bool
}

func newRecvWindow(size, depth int) recvWindow {
	return recvWindow{half: size / 2, offered: uint64(size / 2), depth: depth}
}

// arrive accounts for a data message.
func (f *recvWindow) arrive(n int) error {
	room := min(int(f.offered-f.filled), f.half-int(f.filled%uint64(f.half)))
	switch {
	case f.ended:
		return violation("it sent data after closing")
	case f.used == f.depth:
		return violation("it sent more messages than its %d credits", f.depth)
	case n == 0 || n > room:
		return violation("it sent %d bytes to a buffer with room for %d", n, room)
	}
	f.filled += uint64(n)
	f.used++
	f.messages++
	return nil
}

// unread returns the place in the ring of the next unread bytes that are contiguous.
func (f *recvWindow) unread() (offset, n int) {
	offset = int(f.read % uint64(2*f.half))
	return offset, min(int(f.filled-f.read), 2*f.half-offset)
}

func (f *recvWindow) bufferDue() bool { return int(f.offered-f.read) <= f.half }

// due reports whether the peer should be sent credits.
func (f *recvWindow) due() bool { return !f.ended && (f.bufferDue() || f.used >= f.depth/2) }

// offer returns the place in the ring of the half that is due, and how many were offered before it.
func (f *recvWindow) offer() (offset int, count uint64) {
	count = f.offered / uint64(f.half)
	f.offered += uint64(f.half)
	return int(count%2) * f.half, count
}

// grant returns the message that renews the peer's credits.
func (f *recvWindow) grant() message {
	f.used = 0
	return kindCredit | message(f.messages+uint16(f.depth))
}

// sendWindow accounts for what the peer lets this side send.
type sendWindow struct {
	// sent counts data messages, and limit is what that may reach.
	sent, limit uint16
	depth       uint16
	// buffers holds what is left of the peer's buffers, and held says how many there are.
	buffers [maxBuffers]extent
	held    int
	// nextEntry is where in our list the peer offers the next.
	nextEntry int
	// halves is the peer's ring, as librdmacm and this package lay it out. The first is the next due.
	halves [2]extent
}

func newSendWindow(peer hello) sendWindow {
	second := extent{peer.buffer.Add(int(peer.buffer.length)), peer.buffer.length}
	return sendWindow{
		limit: peer.credits, depth: peer.credits, buffers: [maxBuffers]extent{peer.buffer}, held: 1,
		nextEntry: 1, halves: [2]extent{second, peer.buffer},
	}
}

// room returns how many bytes the next data message may carry.
//
// librdmacm posts only as many receives as it grants credits, though control messages take them
// too. A message that finds none stalls for 655 ms, or on iWARP ends the connection. So a quarter
// of the credits or more are left unused; the peer renews them when half have gone.
func (f *sendWindow) room() int {
	const mostControl = spareRecvs - 2
	depth := int(f.depth)
	if f.held == 0 || int(f.limit-f.sent) <= max(depth/4, min(mostControl, depth/2-1)) {
		return 0
	}
	return int(min(f.buffers[0].length, uint32(valueMask)))
}

// take accounts for a data message, and returns where its bytes go.
func (f *sendWindow) take(n int) work.Remote {
	b := &f.buffers[0]
	to := b.Remote
	b.Remote, b.length = to.Add(n), b.length-uint32(n)
	if b.length == 0 {
		f.buffers = [maxBuffers]extent{f.buffers[1]}
		f.held--
	}
	f.sent++
	return to
}

// credit accounts for a credit message.
func (f *sendWindow) credit(m message) error {
	limit := uint16(m.value())
	if have, had := limit-f.sent, f.limit-f.sent; have < had || have > f.depth {
		return violation("it changed this side's credits from %d to %d, of its %d", had, have, f.depth)
	}
	f.limit = limit
	return nil
}

// isComplete reports whether the list's next entry is all there, when the device may still be placing it.
// Bytes land in any order, so the only way to tell is to know what they will be.
func (f *sendWindow) isComplete(seen entry) (bool, error) {
	due := littleEndian.entry(f.halves[0])
	for i, b := range seen {
		if b != 0 && b != due[i] {
			return false, violation("it offered a buffer that is not the next half of its ring, as it must be on iWARP")
		}
	}
	return seen == due, nil
}

// add takes a buffer from the list's next entry.
func (f *sendWindow) add(buffer extent) error {
	if f.held == maxBuffers {
		return violation("it offered more than %d buffers at once", maxBuffers)
	}
	if err := buffer.check("buffer", 1); err != nil {
		return err
	}
	f.buffers[f.held] = buffer
	f.held++
	f.nextEntry = (f.nextEntry + 1) % listLength
	f.halves[0], f.halves[1] = f.halves[1], f.halves[0]
	return nil
}
