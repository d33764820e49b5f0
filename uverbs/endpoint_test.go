package uverbs_test

import (
	"bytes"
	"encoding/hex"
	"net/netip"
	"strings"
	"testing"

	. "github.com/goverbs/goverbs/internal/testutil/errtest"
	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
	"github.com/goverbs/goverbs/negotiation"
	"github.com/goverbs/goverbs/uverbs"
)

// Every later release must read these.
var storedEndpoints = []struct {
	endpoint     uverbs.Endpoint
	text, binary string
}{
	{
		uverbs.Endpoint{QP: 17, PSN: 0xabcdef, GID: addr4, MTU: 4096, Depths: negotiation.Offer{InitiatorDepth: 8, ResponderResources: 128}, HasDepths: true},
		"v1,RC,qp=17,psn=11259375,qkey=0,lid=0,mtu=4096,reads=8/128,gid=192.0.2.1",
		"0100010880" + "0000001100abcdef00000000" + "00001000" + "00000000000000000000ffffc0000201",
	},
	{
		uverbs.Endpoint{Transport: uverbs.UD, QP: 1, QKey: 0x80010000, LID: 26},
		"v1,UD,qp=1,psn=0,qkey=2147549184,lid=26,mtu=0,reads=none,gid=none",
		"0102000000" + "000000010000000080010000" + "001a0000" + "00000000000000000000000000000000",
	},
	{
		uverbs.Endpoint{Transport: uverbs.UC, GID: addr6, HasDepths: true},
		"v1,UC,qp=0,psn=0,qkey=0,lid=0,mtu=0,reads=0/0,gid=2001:db8::1",
		"0101010000" + "000000000000000000000000" + "00000000" + "20010db8000000000000000000000001",
	},
	{
		uverbs.Endpoint{QP: 2, LID: 3, GID: netip.MustParseAddr("fe80::2:3"), GRHOptional: true},
		"v2,RC,qp=2,psn=0,qkey=0,lid=3,mtu=0,reads=none,gid=fe80::2:3",
		"0200000000" + "000000020000000000000000" + "00030000" + "fe800000000000000000000000020003",
	},
}

func TestEndpointFormats(t *testing.T) {
	for _, stored := range storedEndpoints {
		text, binary := string(Must(stored.endpoint.MarshalText())), hex.EncodeToString(Must(stored.endpoint.MarshalBinary()))
		if text != stored.text || binary != stored.binary {
			t.Errorf("got %s and %s, want %s and %s", text, binary, stored.text, stored.binary)
		}
		var fromText, fromBinary uverbs.Endpoint
		Check(t, fromText.UnmarshalText([]byte(stored.text+"\r\n")))
		Check(t, fromBinary.UnmarshalBinary(Must(hex.DecodeString(stored.binary))))
		if fromText != stored.endpoint || fromBinary != stored.endpoint {
			t.Errorf("got %v and %v, want %v", fromText, fromBinary, stored.endpoint)
		}
	}
}

func TestMalformedEndpoints(t *testing.T) {
	good := storedEndpoints[0]
	e := good.endpoint
	for _, change := range [][3]string{
		{"v1", "v3", "version 3"}, {"RC", "XX", "not of the form"}, {"qp=17", "qp=16777216", "above the limit"},
		{"lid=0", "lid=65536", "not of the form"}, {"4096", "1500", "must be 256"}, {"8/128", "8/256", "not of the form"},
		{"192.0.2.1", "192.0.2", "not of the form"}, {".2.1", ".2.1,more", "not of the form"}, {good.text, "", "not of the form"},
		{"RC", strings.Repeat("R", 200), "above the limit of 160"},
	} {
		wantError(t, e.UnmarshalText([]byte(strings.Replace(good.text, change[0], change[1], 1))), nil, change[2])
	}
	binary := Must(hex.DecodeString(good.binary))
	for n := range len(binary) {
		wantError(t, e.UnmarshalBinary(binary[:n]), uverbs.ErrInvalid, "not 37")
	}
	wantError(t, e.UnmarshalBinary(append(binary, 0)), uverbs.ErrInvalid, "38 bytes")
	wantError(t, e.UnmarshalBinary([]byte{3}), uverbs.ErrInvalid, "version 3")
	wantError(t, ErrOf(uverbs.Endpoint{MTU: 1 << 16}.MarshalBinary()), uverbs.ErrInvalid, "MTU")
	if e != good.endpoint {
		t.Error("a failure changed the endpoint")
	}
}

func FuzzEndpoint(f *testing.F) {
	for _, stored := range storedEndpoints {
		f.Add([]byte(stored.text))
		f.Add(Must(hex.DecodeString(stored.binary)))
	}
	f.Fuzz(func(t *testing.T, input []byte) {
		var e, again uverbs.Endpoint
		textErr, binaryErr := e.UnmarshalText(input), e.UnmarshalBinary(input)
		rdmatest.CheckRefusal(t, textErr)
		rdmatest.CheckRefusal(t, binaryErr)
		if textErr != nil && binaryErr != nil {
			return
		}
		Check(t, again.UnmarshalText(Must(e.MarshalText())))
		if again != e || !bytes.Equal(Must(again.MarshalBinary()), Must(e.MarshalBinary())) {
			t.Errorf("%v came back as %v", e, again)
		}
	})
}
