package rsocket

import (
	"cmp"
	"encoding/binary"
	"math"

	"github.com/goverbs/goverbs/uverbs/work"
)

// Each side writes its data straight into buffers that the other has offered, and follows each
// write with a message of 32 bits. That is the write's immediate data, or on iWARP a send of its
// own. A buffer is offered by writing its description into a short list in the other's memory.

// A message has its kind in the top three bits, and a value in the rest.
type message uint32

const (
	valueMask message = 1<<29 - 1

	// kindData's value is how many bytes have been written.
	kindData message = 0 << 29
	// kindCredit's value is how many data messages may have been sent in all, modulo 65,536. A
	// buffer may come with it.
	kindCredit  message = 4 << 29
	kindControl message = 7 << 29

	messageDisconnect = kindControl
	messageKeepAlive  = kindControl | 1
	messageShutdown   = kindControl | 2

	messageSize = 4
)

func (m message) kind() message { return m &^ valueMask }
func (m message) value() int    { return int(m & valueMask) }

// An extent is a range of one side's memory, as the other names it.
type extent struct {
	work.Remote
	length uint32
}

const extentSize = 16

// An entry is an extent on the wire.
type entry [extentSize]byte

// byteOrder is a side's native order, which the peer uses to fill in that side's list. Ours is always
// little-endian. It is not a binary.ByteOrder, because what is passed to an interface escapes to the heap.
type byteOrder bool

const (
	littleEndian byteOrder = false
	bigEndian    byteOrder = true
)

func (o byteOrder) entry(e extent) (b entry) {
	if o == bigEndian {
		binary.BigEndian.PutUint64(b[:], e.Addr)
	} else {
		binary.LittleEndian.PutUint64(b[:], e.Addr)
	}
	*(*[4]byte)(b[8:]), *(*[4]byte)(b[12:]) = o.word(uint32(e.Key)), o.word(e.length)
	return b
}

func (o byteOrder) word(v uint32) (b [4]byte) {
	if o == bigEndian {
		binary.BigEndian.PutUint32(b[:], v)
	} else {
		binary.LittleEndian.PutUint32(b[:], v)
	}
	return b
}

func (o byteOrder) extent(b entry) extent {
	if o == bigEndian {
		be := binary.BigEndian
		return extent{work.Remote{Addr: be.Uint64(b[:]), Key: work.RKey(be.Uint32(b[8:]))}, be.Uint32(b[12:])}
	}
	le := binary.LittleEndian
	return extent{work.Remote{Addr: le.Uint64(b[:]), Key: work.RKey(le.Uint32(b[8:]))}, le.Uint32(b[12:])}
}

// check refuses an extent that is empty or wraps round. Its length counts units of this size.
func (e extent) check(what string, unit uint64) error {
	switch {
	case e.length == 0:
		return violation("its %s is empty", what)
	case e.Addr > math.MaxUint64-uint64(e.length)*unit:
		return violation("its %s, at %#x, runs past the end of memory", what, e.Addr)
	}
	return nil
}

// hello is the private data of a request or a reply.
type hello struct {
	order byteOrder
	// credits is how many data messages the other side may send.
	credits uint16
	// list is where the other side offers buffers. Its length counts entries.
	list extent
	// buffer is the first for the other side to fill. It stands for the list's first entry.
	buffer extent
	// probeTarget is memory that the other side may read as a probe, or is empty. It is this package's
	// addition, for iWARP: librdmacm ignores the flag and the bytes that carry it.
	probeTarget extent
}

const (
	version         = 1
	flagBigEndian   = 1 << 0
	flagProbeTarget = 1 << 7
	helloSize       = 8 + 2*extentSize
	// maxBuffers is how many buffers a side has on offer at most.
	maxBuffers = 2
	// listLength is how many entries our list has. The spare one lets a slot be cleared late.
	listLength = maxBuffers + 1
)

func (h hello) marshal() []byte {
	b := make([]byte, 8, helloSize)
	b[0] = version
	if h.order == bigEndian {
		b[1] = flagBigEndian
	}
	binary.BigEndian.PutUint16(b[2:], h.credits)
	list, buffer := bigEndian.entry(h.list), bigEndian.entry(h.buffer)
	b = append(append(b, list[:]...), buffer[:]...)
	if h.probeTarget.length > 0 {
		probeTarget := bigEndian.entry(h.probeTarget)
		b[1] |= flagProbeTarget
		b = append(b, probeTarget[:]...)
	}
	return b
}

// parseHello ignores padding, and the flag and the size with which librdmacm offers mapped buffers.
// It looks at no more than the first 56 bytes.
func parseHello(b []byte) (hello, error) {
	if len(b) < helloSize {
		return hello{}, violation("its handshake has %d bytes, not %d; is it an rsocket?", len(b), helloSize)
	}
	h := hello{
		order: b[1]&flagBigEndian != 0, credits: binary.BigEndian.Uint16(b[2:]),
		list: bigEndian.extent(entry(b[8:])), buffer: bigEndian.extent(entry(b[8+extentSize:])),
	}
	switch {
	case b[0] != version:
		return hello{}, violation("its handshake has version %d, not %d; is it an rsocket?", b[0], version)
	case h.credits == 0:
		return hello{}, violation("its handshake grants no credits")
	case h.list.length < maxBuffers:
		return hello{}, violation("its list of buffers has room for %d, not %d", h.list.length, maxBuffers)
	}
	err := cmp.Or(h.list.check("list of buffers", extentSize), h.buffer.check("first buffer", 1))
	if err == nil && b[1]&flagProbeTarget != 0 {
		if len(b) < helloSize+extentSize {
			return hello{}, violation("its handshake promises a probe target, and has only %d bytes", len(b))
		}
		h.probeTarget = bigEndian.extent(entry(b[helloSize:]))
		err = h.probeTarget.check("probe target", 1)
	}
	if err != nil {
		return hello{}, err
	}
	return h, nil
}
