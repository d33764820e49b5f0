// Package netlink frames netlink messages and their attributes, and sends requests to the kernel.
// Every length is checked: the parsers in packages syscall and nl can panic on an unpadded tail.
package netlink

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"syscall"
)

// The types and flags that every protocol shares.
const (
	TypeError = 2 // NLMSG_ERROR, which is also an acknowledgement
	TypeDone  = 3 // NLMSG_DONE

	FlagRequest     = 0x1   // NLM_F_REQUEST
	FlagAck         = 0x4   // NLM_F_ACK
	FlagInterrupted = 0x10  // NLM_F_DUMP_INTR
	FlagDump        = 0x300 // NLM_F_DUMP
)

const (
	headerSize     = 16
	attrHeaderSize = 4
	attrTypeMask   = 0x3fff // without NLA_F_NESTED and NLA_F_NET_BYTEORDER
	// maxDatagram is the most that the kernel puts in one datagram of a dump.
	maxDatagram = 32 << 10
)

// ErrMalformed is matched by the error for bytes that cannot be parsed.
var ErrMalformed = errors.New("malformed netlink message")

var order = binary.NativeEndian

func align(n int) int { return (n + 3) &^ 3 }

// A Message is one netlink message.
type Message struct {
	Type, Flags uint16
	Seq         uint32
	Data        []byte
}

// Marshal encodes the message. The kernel fills in the sender.
func (m Message) Marshal() []byte {
	b := order.AppendUint32(nil, uint32(headerSize+len(m.Data)))
	b = order.AppendUint16(order.AppendUint16(b, m.Type), m.Flags)
	b = order.AppendUint32(order.AppendUint32(b, m.Seq), 0)
	return append(b, m.Data...)
}

// Parse splits a datagram of at most 32 KiB into messages, which share its memory.
func Parse(b []byte) (messages []Message, err error) {
	if len(b) > maxDatagram {
		return nil, syscall.EMSGSIZE
	}
	for len(b) > 0 {
		if len(b) < headerSize || order.Uint32(b) < headerSize || order.Uint32(b) > uint32(len(b)) {
			return nil, ErrMalformed
		}
		length := int(order.Uint32(b))
		messages = append(messages, Message{order.Uint16(b[4:]), order.Uint16(b[6:]), order.Uint32(b[8:]), b[headerSize:length]})
		b = b[min(align(length), len(b)):]
	}
	return messages, nil
}

// Err returns the errno in a message of TypeError or TypeDone. Some kernels report success with a positive number.
func (m Message) Err() error {
	if len(m.Data) < 4 {
		return fmt.Errorf("%w: its status is cut short", ErrMalformed)
	}
	if code := int32(order.Uint32(m.Data)); code < 0 {
		return syscall.Errno(-code)
	}
	return nil
}

// An Attr is one attribute of a message.
type Attr struct {
	Type  uint16
	Value []byte
}

// Attrs is a message's attributes, in order.
type Attrs []Attr

// AppendAttr appends an attribute and its padding to b.
func AppendAttr(b []byte, id uint16, value []byte) []byte {
	b = order.AppendUint16(order.AppendUint16(b, uint16(attrHeaderSize+len(value))), id)
	return append(append(b, value...), make([]byte, align(len(value))-len(value))...)
}

// AppendUint32 is AppendAttr for a number.
func AppendUint32(b []byte, id uint16, v uint32) []byte {
	return AppendAttr(b, id, order.AppendUint32(nil, v))
}

// ParseAttrs copies the protocol's own header from the start of a message's data, and returns the
// attributes that follow it, which share the data's memory.
func ParseAttrs(b, header []byte) (attrs Attrs, err error) {
	if len(b) < align(len(header)) {
		return nil, fmt.Errorf("%w: it has %d bytes, too few for its header", ErrMalformed, len(b))
	}
	for b = b[align(copy(header, b)):]; len(b) > 0; {
		if len(b) < attrHeaderSize {
			return nil, fmt.Errorf("%w: an attribute's header is cut short", ErrMalformed)
		}
		length, id := int(order.Uint16(b)), order.Uint16(b[2:])&attrTypeMask
		if length < attrHeaderSize || length > len(b) {
			return nil, fmt.Errorf("%w: attribute %d claims %d bytes, of %d", ErrMalformed, id, length, len(b))
		}
		attrs = append(attrs, Attr{id, b[attrHeaderSize:length]})
		b = b[min(align(length), len(b)):]
	}
	return attrs, nil
}

// Bytes returns the value of the first attribute of this type, or nil if there is none.
func (attrs Attrs) Bytes(id uint16) []byte {
	for _, a := range attrs {
		if a.Type == id {
			return a.Value
		}
	}
	return nil
}

// Uint returns an integer of 8, 32 or 64 bits, or zero if it is absent.
func (attrs Attrs) Uint(id uint16) uint64 {
	switch v := attrs.Bytes(id); len(v) {
	case 1:
		return uint64(v[0])
	case 4:
		return uint64(order.Uint32(v))
	case 8:
		return order.Uint64(v)
	}
	return 0
}

// Text returns a string without its final NUL, or "" if it is absent.
func (attrs Attrs) Text(id uint16) string {
	s, _, _ := bytes.Cut(attrs.Bytes(id), []byte{0})
	return string(s)
}
