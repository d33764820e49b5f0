// Package cm encodes and decodes the connection manager's messages, for tools
// that inspect or inject them. To make connections, use package rdmacm.
//
// A message is one datagram of [mad.Size] bytes. Encode and Decode copy what
// they are given, and may run concurrently.
package cm

import (
	"cmp"
	"errors"
	"fmt"
	"reflect"
	"sync"

	"github.com/goverbs/goverbs/mad"
	"github.com/goverbs/goverbs/mad/internal/wire"
	"github.com/goverbs/goverbs/uverbs"
)

// ClassVersion is the version of the class that this package speaks.
const ClassVersion = 2

// A Message is a *[REQ], *[MRA], *[REJ], *[REP], *[RTU], *[DREQ], *[DREP],
// *[SIDRREQ] or *[SIDRREP].
type Message interface {
	codec() codec
}

// A codec is a message joined to its ID and layout.
type codec struct {
	attr      mad.AttrID
	marshal   func() ([]byte, error)
	unmarshal func([]byte) error
}

// layouts holds the wire.Layout of each attribute ID.
var layouts sync.Map

func bind[T any](m *T, attr mad.AttrID) codec {
	cached, _ := layouts.LoadOrStore(attr, wire.New[T](232))
	layout := cached.(wire.Layout[T])
	return codec{attr, func() ([]byte, error) { return layout.Marshal(m) }, func(b []byte) error { return layout.Unmarshal(b, m) }}
}

func (m *REQ) codec() codec     { return bind(m, 0x10) }
func (m *MRA) codec() codec     { return bind(m, 0x11) }
func (m *REJ) codec() codec     { return bind(m, 0x12) }
func (m *REP) codec() codec     { return bind(m, 0x13) }
func (m *RTU) codec() codec     { return bind(m, 0x14) }
func (m *DREQ) codec() codec    { return bind(m, 0x15) }
func (m *DREP) codec() codec    { return bind(m, 0x16) }
func (m *SIDRREQ) codec() codec { return bind(m, 0x17) }
func (m *SIDRREP) codec() codec { return bind(m, 0x18) }

var errNoMessage = fmt.Errorf("%w: the Message is nil", uverbs.ErrInvalid)

// Encode wraps a message in a datagram with the given transaction ID.
func Encode(tid uint64, m Message) (*mad.Message, error) {
	if v := reflect.ValueOf(m); m == nil || v.Kind() == reflect.Pointer && v.IsNil() {
		return nil, errNoMessage
	}
	if err := checkLengths(m); err != nil {
		return nil, err
	}
	c := m.codec()
	data, err := c.marshal()
	if err != nil {
		return nil, err
	}
	return &mad.Message{
		Header: mad.Header{Class: mad.ClassCM, ClassVersion: ClassVersion, Method: mad.MethodSend, TID: tid, Attr: c.attr},
		Data:   data,
	}, nil
}

// Decode returns the message in a datagram. For one of the class's other
// attributes, the error matches errors.ErrUnsupported. Data of any length but
// a whole datagram's is refused.
func Decode(d *mad.Message) (Message, error) {
	if d == nil {
		return nil, errNoMessage
	}
	if d.Class != mad.ClassCM || d.ClassVersion != ClassVersion {
		return nil, fmt.Errorf("the datagram is %v version %d, want %v version %d", d.Class, d.ClassVersion, mad.ClassCM, ClassVersion)
	}
	for _, m := range []Message{new(REQ), new(MRA), new(REJ), new(REP), new(RTU), new(DREQ), new(DREP), new(SIDRREQ), new(SIDRREP)} {
		c := m.codec()
		if c.attr != d.Attr {
			continue
		}
		if err := cmp.Or(c.unmarshal(d.Data), checkLengths(m)); err != nil {
			return nil, err
		}
		return m, nil
	}
	return nil, fmt.Errorf("decode CM attribute %#04x: %w", uint16(d.Attr), errors.ErrUnsupported)
}

// checkLengths makes it safe to slice an array by the field that gives its length.
func checkLengths(m Message) error {
	switch m := m.(type) {
	case *REJ:
		if int(m.RejectInfoLength) > len(m.ARI) {
			return fmt.Errorf("REJ.RejectInfoLength is %d: the limit is %d", m.RejectInfoLength, len(m.ARI))
		}
	case *SIDRREP:
		if int(m.AdditionalInformationLength) > len(m.AdditionalInformation) {
			return fmt.Errorf("SIDRREP.AdditionalInformationLength is %d: the limit is %d", m.AdditionalInformationLength, len(m.AdditionalInformation))
		}
	}
	return nil
}
