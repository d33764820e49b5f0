package mad

import (
	"bytes"
	"fmt"

	"github.com/goverbs/goverbs/mad/internal/wire"
	"github.com/goverbs/goverbs/uverbs"
)

const (
	// Size is the length of one datagram.
	Size = 256
	// MaxMessageSize is the length of the longest RMPP message that is sent
	// or accepted, headers included.
	MaxMessageSize = 16 << 20
)

// An RMPPType is the kind of an RMPP packet.
type RMPPType uint8

// The kinds of RMPP packet.
const (
	RMPPData RMPPType = iota + 1
	RMPPAck
	RMPPStop
	RMPPAbort
)

// An RMPPHeader follows the common header in the classes whose messages may
// span several datagrams: subnet administration, device management and
// [ClassVendor]. A [Transport] segments, acknowledges and reassembles, so only
// Active matters to a sender, and a receiver sees the first segment's header.
type RMPPHeader struct {
	Version  uint8    `wire:"0,8"`
	Type     RMPPType `wire:"8,8"`
	RespTime uint8    `wire:"16,5"`
	Last     bool     `wire:"21,1"`
	First    bool     `wire:"22,1"`
	// Active marks an RMPP message, which keeps its exact length.
	Active  bool   `wire:"23,1"`
	Status  uint8  `wire:"24,8"`
	Segment uint32 `wire:"32,32"`
	Length  uint32 `wire:"64,32"` // of the payload; in an ACK, the window's last segment
}

const (
	rmppVersion    = 1
	rmppHeaderSize = 12
)

var rmppLayout = wire.New[RMPPHeader](rmppHeaderSize)

// A Message is one datagram, or a whole RMPP message.
type Message struct {
	Header
	// RMPP is zero in a class without RMPP.
	RMPP RMPPHeader
	// Data is all that follows those headers. It starts with the class's own
	// header: for [ClassVendor], a zero byte and the three of the OUI.
	Data []byte
}

// Reply returns a response to the request m that carries data. Where the class
// has a header of its own, data starts with it. It does not copy data.
func (m *Message) Reply(data []byte) *Message {
	r := &Message{Header: m.Header, Data: data}
	r.Status = 0
	switch m.Method {
	case MethodSet:
		r.Method = MethodGetResp
	case MethodTrap:
		r.Method = MethodTrapRepress
	default:
		r.Method |= responseBit
	}
	// Even a short table needs RMPP, since only that carries its length.
	r.RMPP.Active = m.Class == ClassSA && m.Method == MethodGetTable && len(data) > 0
	return r
}

// MarshalBinary encodes the message, padded with zeros to [Size] unless it is
// an RMPP message. It becomes one if it is too long for a datagram.
func (m *Message) MarshalBinary() ([]byte, error) {
	h := m.Header
	if h.Class == ClassSubnetDirected && h.isResponse() {
		h.Status |= directionInbound
	}
	b, _ := headerLayout.Marshal(&h) // Any value fits each of its fields.
	b[0] = baseVersion

	r := m.RMPP
	if h.Class.hasRMPP() {
		r.Active = r.Active || headerSize+rmppHeaderSize+len(m.Data) > Size
		if r.Active && r.Version == 0 && r.Type == 0 {
			r.Version, r.Type = rmppVersion, RMPPData
		}
		rb, err := rmppLayout.Marshal(&r)
		if err != nil {
			return nil, err
		}
		b = append(b, rb...)
	} else if r != (RMPPHeader{}) {
		return nil, fmt.Errorf("%w: class %v has no RMPP", uverbs.ErrInvalid, h.Class)
	}

	n := len(b) + len(m.Data)
	if !r.Active {
		n = max(n, Size)
	}
	if err := checkLength(h.Class, r, n); err != nil {
		return nil, err
	}
	b = append(b, m.Data...)
	return append(b, make([]byte, n-len(b))...), nil
}

// UnmarshalBinary decodes one datagram of exactly [Size] bytes, or an RMPP
// message of up to [MaxMessageSize]. It keeps no reference to b.
func (m *Message) UnmarshalBinary(b []byte) error {
	view, err := parse(b)
	if err != nil {
		return err
	}
	view.Data = bytes.Clone(view.Data)
	*m = *view
	return nil
}

// parse is UnmarshalBinary without the copy.
func parse(b []byte) (*Message, error) {
	h, err := headerLayout.Prefix(b)
	if err != nil {
		return nil, err
	}
	if b[0] != baseVersion {
		return nil, fmt.Errorf("base version is %d, want %d", b[0], baseVersion)
	}
	if h.Class == ClassSubnetDirected {
		h.Status &^= directionInbound
	}
	m := &Message{Header: h, Data: b[headerSize:]}
	if h.Class.hasRMPP() {
		if m.RMPP, err = rmppLayout.Prefix(m.Data); err != nil {
			return nil, err
		}
		m.Data = m.Data[rmppHeaderSize:]
	}
	if err := checkLength(h.Class, m.RMPP, len(b)); err != nil {
		return nil, err
	}
	return m, nil
}

func errTooLarge(n, limit int) error {
	return fmt.Errorf("%w: %d bytes, and the limit is %d", ErrTooLarge, n, limit)
}

func checkLength(c Class, r RMPPHeader, n int) error {
	least, most := Size, Size
	if r.Active {
		least, most = c.rmppOffset(), MaxMessageSize
	}
	switch {
	case n > most:
		return errTooLarge(n, most)
	case n < least:
		return fmt.Errorf("message cut short: %d bytes, want at least %d", n, least)
	}
	return nil
}
