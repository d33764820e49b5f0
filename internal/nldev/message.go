package nldev

import (
	"bytes"
	"encoding/binary"
	"errors"
	"syscall"

	"github.com/goverbs/goverbs/internal/abi"
)

// Netlink's own framing.
const (
	headerSize     = 16
	attrHeaderSize = 4
	attrTypeMask   = 0x3fff
	typeError      = 2
	typeDone       = 3
	flagRequest    = 0x1
	flagDump       = 0x300
	// maxDatagram is the most that the kernel puts in one datagram of a dump.
	maxDatagram = 32 << 10
	// maxReplies is the most that one request may get. A dump has one for each device.
	maxReplies = 1 << 16
)

var (
	order        = binary.NativeEndian
	errMalformed = errors.New("malformed netlink message")
)

func align4(n int) int { return (n + 3) &^ 3 }

func request(command, flags uint16, seq uint32, body []byte) []byte {
	b := order.AppendUint32(nil, uint32(headerSize+len(body)))
	b = order.AppendUint16(b, abi.RDMA_NL_NLDEV<<10|command)
	b = order.AppendUint16(b, flagRequest|flags)
	b = order.AppendUint32(b, seq)
	b = order.AppendUint32(b, 0)
	return append(b, body...)
}

func appendAttr(b []byte, id uint16, value []byte) []byte {
	b = order.AppendUint16(b, uint16(attrHeaderSize+len(value)))
	b = order.AppendUint16(b, id)
	b = append(b, value...)
	return append(b, make([]byte, align4(len(value))-len(value))...)
}

func appendUint32(b []byte, id uint16, v uint32) []byte {
	return appendAttr(b, id, order.AppendUint32(nil, v))
}

// parse returns the replies in a datagram that answer request seq, and whether they end a dump.
// It refuses one above maxDatagram.
func parse(datagram []byte, seq uint32) (replies []attrs, done bool, err error) {
	if len(datagram) > maxDatagram {
		return nil, false, syscall.EMSGSIZE
	}
	for len(datagram) > 0 {
		if len(datagram) < headerSize {
			return nil, false, errMalformed
		}
		length := order.Uint32(datagram)
		if length < headerSize || uint64(length) > uint64(len(datagram)) {
			return nil, false, errMalformed
		}
		kind, ours, body := order.Uint16(datagram[4:]), order.Uint32(datagram[8:]) == seq, datagram[headerSize:length]
		datagram = datagram[min(align4(int(length)), len(datagram)):]
		switch {
		case !ours:
		case kind == typeError || kind == typeDone:
			if len(body) < 4 {
				return nil, false, errMalformed
			}
			if code := int32(order.Uint32(body)); code < 0 {
				return nil, false, syscall.Errno(-code)
			}
			return replies, true, nil
		default:
			a, err := parseAttrs(body)
			if err != nil {
				return nil, false, err
			}
			replies = append(replies, a)
		}
	}
	return replies, false, nil
}

// attrs is a message's attributes by type.
type attrs map[uint16][]byte

func parseAttrs(b []byte) (attrs, error) {
	a := attrs{}
	for len(b) > 0 {
		if len(b) < attrHeaderSize {
			return nil, errMalformed
		}
		length := int(order.Uint16(b))
		if length < attrHeaderSize || length > len(b) {
			return nil, errMalformed
		}
		a[order.Uint16(b[2:])&attrTypeMask] = bytes.Clone(b[attrHeaderSize:length])
		b = b[min(align4(length), len(b)):]
	}
	return a, nil
}

// number returns an integer of any width, or zero if it is absent.
func (a attrs) number(id uint16) uint64 {
	switch v := a[id]; len(v) {
	case 1:
		return uint64(v[0])
	case 4:
		return uint64(order.Uint32(v))
	case 8:
		return order.Uint64(v)
	}
	return 0
}

func (a attrs) text(id uint16) string {
	s, _, _ := bytes.Cut(a[id], []byte{0})
	return string(s)
}
