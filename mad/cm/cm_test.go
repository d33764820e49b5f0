package cm_test

import (
	"bytes"
	"encoding/hex"
	"errors"
	"reflect"
	"strings"
	"testing"

	"github.com/goverbs/goverbs/mad"
	"github.com/goverbs/goverbs/mad/cm"
	"github.com/goverbs/goverbs/mad/internal/wiretest"
)

func datagram(attr mad.AttrID, data []byte) *mad.Message {
	return &mad.Message{Header: mad.Header{Class: mad.ClassCM, ClassVersion: 2, Method: mad.MethodSend, Attr: attr}, Data: data}
}

// TestLayouts covers what tshark does not decode. The bytes follow the offsets
// in the kernel's ibta_vol1_c12.h.
func TestLayouts(t *testing.T) {
	for _, c := range []struct {
		message cm.Message
		attr    mad.AttrID
		hex     string
	}{
		{&cm.MRA{LocalCommID: 1, RemoteCommID: 2, MessageMRAed: cm.SubjectREP, ServiceTimeout: 21, PrivateData: [222]byte{0xee}},
			0x11, "00000001 00000002 40 a8 ee"},
		{&cm.SIDRREQ{RequestID: 1, PartitionKey: 0x8002, ServiceID: 0x0111_1234, PrivateData: [216]byte{0xee}},
			0x17, "00000001 8002 0000 0000000001111234 ee"},
		{&cm.SIDRREP{
			RequestID: 1, Status: cm.SIDRRejected, AdditionalInformationLength: 72, VendorIDHigh: 0xa1a2, QPN: 0x030405, VendorIDLow: 0xa3,
			ServiceID: 6, QKey: 7, AdditionalInformation: [72]byte{0xdd}, PrivateData: [136]byte{0xee},
		}, 0x18, "00000001 02 48 a1a2 030405 a3 0000000000000006 00000007 dd" + strings.Repeat("00", 71) + "ee"},
		{&cm.REQ{VendorID: 0xa1a2a3}, 0x10, "00000000 00 a1a2a3"},
		{&cm.REQ{Primary: cm.Path{FlowLabel: 0xabcde, PacketRate: 0x27}, Alternate: cm.Path{FlowLabel: 0x12345, PacketRate: 0x31}},
			0x10, strings.Repeat("00", 88) + "abcde027" + strings.Repeat("00", 132-92) + "12345031"},
		{&cm.REP{VendorIDHigh: 0xa1, VendorIDMiddle: 0xa2, VendorIDLow: 0xa3}, 0x13, "000000000000000000000000 000000a1 000000a2 000000a3"},
	} {
		want := make([]byte, 232)
		if _, err := hex.Decode(want, []byte(strings.ReplaceAll(c.hex, " ", ""))); err != nil {
			t.Fatal(err)
		}
		if got, err := cm.Encode(0, c.message); err != nil || got.Attr != c.attr || !bytes.Equal(got.Data, want) {
			t.Errorf("%T: got %+v, %v", c.message, got, err)
		}
		if got, err := cm.Decode(datagram(c.attr, want)); err != nil || !reflect.DeepEqual(got, c.message) {
			t.Errorf("got %+v, %v; want %+v", got, err, c.message)
		}
	}
}

func TestRefusals(t *testing.T) {
	for want, m := range map[string]cm.Message{
		"invalid argument: REQ.RetryCount is 8: the limit is 7":      &cm.REQ{RetryCount: 8},
		"invalid argument: REQ.Primary.SL is 16: the limit is 15":    &cm.REQ{Primary: cm.Path{SL: 16}},
		"REJ.RejectInfoLength is 73: the limit is 72":                &cm.REJ{RejectInfoLength: 73},
		"SIDRREP.AdditionalInformationLength is 73: the limit is 72": &cm.SIDRREP{AdditionalInformationLength: 73},
	} {
		if _, err := cm.Encode(0, m); err == nil || err.Error() != want {
			t.Errorf("got %v, want %s", err, want)
		}
	}
	d := datagram(0x19, make([]byte, 232))
	if _, err := cm.Decode(d); !errors.Is(err, errors.ErrUnsupported) {
		t.Errorf("a LAP: %v", err)
	}
	d.Attr, d.Class = 0x10, mad.ClassPerf
	if m, err := cm.Decode(d); err == nil {
		t.Errorf("another class gave %T", m)
	}
}

func FuzzDecode(f *testing.F) {
	for attr := uint16(0x10); attr <= 0x19; attr++ {
		for _, n := range []int{0, 231, 232, 233} {
			f.Add(attr, wiretest.Bytes(uint64(attr), n))
		}
	}
	f.Fuzz(func(t *testing.T, attr uint16, in []byte) {
		first, err := cm.Decode(datagram(mad.AttrID(attr), in))
		if err != nil {
			return
		}
		out, err := cm.Encode(0, first)
		if err != nil || len(in) != 232 || out.Attr != mad.AttrID(attr) {
			t.Fatalf("%d bytes of attribute %#x gave %+v, %v", len(in), attr, out, err)
		}
		if second, err := cm.Decode(out); err != nil || !reflect.DeepEqual(first, second) {
			t.Fatalf("%+v came back as %+v, %v", first, second, err)
		}
	})
}
