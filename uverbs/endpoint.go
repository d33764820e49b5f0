package uverbs

import (
	"cmp"
	"encoding/binary"
	"fmt"
	"net/netip"
	"strings"

	"github.com/goverbs/goverbs/internal/errs"
	"github.com/goverbs/goverbs/negotiation"
	"github.com/goverbs/goverbs/uverbs/work"
)

// Endpoint holds what a peer needs to reach a QP. Peers exchange endpoints over any channel, such as TCP.
// An Endpoint marshals to text and to bytes. Both forms have a version, and every later release will read them.
type Endpoint struct {
	Transport Transport
	QP        work.QPN
	// PSN is the number of the first packet that the QP will send.
	PSN PSN
	// QKey is the key that datagrams for the QP must carry.
	QKey work.QKey
	// GID, LID and GRHOptional are as in an Address. To force a routing header, clear
	// GRHOptional on both sides of the connection.
	GID         netip.Addr
	LID         LID
	GRHOptional bool
	// MTU is the largest that this side will use, or zero if it is not known.
	MTU MTU
	// Depths is how many reads and atomics this side will issue and serve, if HasDepths is set.
	Depths    negotiation.Offer
	HasDepths bool
}

const (
	// Version 2 is version 1 with GRHOptional set, and is written only then.
	plainVersion, optionalGRHVersion = 1, 2
	// maxEndpointText is longer than any endpoint's text.
	maxEndpointText = 160
	endpointFormat  = "v%d,%s,qp=%d,psn=%d,qkey=%d,lid=%d,mtu=%d,reads=%s,gid=%s"
	unknown         = "none"
)

func (e *Endpoint) version() uint8 {
	if e.GRHOptional {
		return optionalGRHVersion
	}
	return plainVersion
}

func (e *Endpoint) check() error {
	if int(e.Transport) >= len(transportTypes) {
		return errs.Invalid("the endpoint has an unknown %s", e.Transport)
	}
	return cmp.Or(
		bounded("the endpoint's QP", count(uint32(e.QP)), max24),
		bounded("the endpoint's PSN", count(uint32(e.PSN)), max24),
		e.MTU.check("the endpoint's MTU"))
}

// Address returns the address of the endpoint's port, for NewAH.
func (e Endpoint) Address() Address {
	return Address{GID: e.GID, LID: e.LID, GRHOptional: e.GRHOptional}
}

// String returns the endpoint's text, such as
// "v1,RC,qp=17,psn=5,qkey=0,lid=0,mtu=4096,reads=8/128,gid=192.0.2.1". The reads are the initiator
// depth and the responder resources. They and the GID may be "none". It begins with "v2" if
// GRHOptional is set.
func (e Endpoint) String() string {
	reads, gid := unknown, unknown
	if e.HasDepths {
		reads = fmt.Sprintf("%d/%d", e.Depths.InitiatorDepth, e.Depths.ResponderResources)
	}
	if addr := endpointGID(e.GID); addr.IsValid() {
		gid = addr.String()
	}
	return fmt.Sprintf(endpointFormat, e.version(), e.Transport, e.QP, e.PSN, e.QKey, e.LID, e.MTU, reads, gid)
}

// endpointGID returns the canonical form of a GID in an endpoint.
func endpointGID(addr netip.Addr) netip.Addr {
	if addr = addr.Unmap().WithZone(""); addr.IsUnspecified() {
		return netip.Addr{}
	}
	return addr
}

// MarshalText returns the text that String does.
func (e Endpoint) MarshalText() ([]byte, error) {
	if err := e.check(); err != nil {
		return nil, fail("marshal", "an endpoint", err)
	}
	return []byte(e.String()), nil
}

// UnmarshalText reads what MarshalText wrote, ignoring space around it. It refuses more than 160 bytes.
func (e *Endpoint) UnmarshalText(text []byte) error {
	return e.set(parseEndpoint(text))
}

func (e *Endpoint) set(decoded Endpoint, err error) error {
	if err = cmp.Or(err, decoded.check()); err == nil {
		*e = decoded
	}
	return fail("unmarshal", "an endpoint", err)
}

func checkEndpointVersion(version int) error {
	if version != plainVersion && version != optionalGRHVersion {
		return errs.Invalid("it has version %d, and this release reads versions %d and %d", version, plainVersion, optionalGRHVersion)
	}
	return nil
}

func parseEndpoint(raw []byte) (e Endpoint, err error) {
	if len(raw) > maxEndpointText {
		return e, &LimitError{"its length", len(raw), maxEndpointText}
	}
	text := strings.TrimSpace(string(raw))
	version := plainVersion
	var transport, reads, gid string
	spaced := strings.NewReplacer(",", " ")
	_, err = fmt.Sscanf(spaced.Replace(text), spaced.Replace(endpointFormat), &version, &transport, &e.QP, &e.PSN, &e.QKey, &e.LID, &e.MTU, &reads, &gid)
	if err := checkEndpointVersion(version); err != nil {
		return e, err
	}
	for t, name := range transportNames {
		if name == transport {
			e.Transport = t
		}
	}
	e.GRHOptional = version == optionalGRHVersion
	e.GID, _ = netip.ParseAddr(gid)
	_, readsErr := fmt.Sscanf(reads, "%d/%d", &e.Depths.InitiatorDepth, &e.Depths.ResponderResources)
	e.HasDepths = readsErr == nil
	// Any parsing error that was ignored above makes the round trip differ.
	if err != nil || e.String() != text {
		return e, errs.Invalid("%q is not of the form %s", text, Endpoint{})
	}
	return e, nil
}

// endpointWire is the binary form, big-endian and with no padding.
type endpointWire struct {
	Version, Transport, HasDepths      uint8
	InitiatorDepth, ResponderResources uint8
	QP, PSN, QKey                      uint32
	LID, MTU                           uint16
	GID                                [16]byte
}

// MarshalBinary returns 37 bytes.
func (e Endpoint) MarshalBinary() ([]byte, error) {
	if err := e.check(); err != nil {
		return nil, fail("marshal", "an endpoint", err)
	}
	w := endpointWire{
		Version: e.version(), Transport: uint8(e.Transport), QP: uint32(e.QP), PSN: uint32(e.PSN), QKey: uint32(e.QKey),
		LID: uint16(e.LID), MTU: uint16(e.MTU), GID: endpointGID(e.GID).As16(),
	}
	if e.HasDepths {
		w.HasDepths, w.InitiatorDepth, w.ResponderResources = 1, uint8(e.Depths.InitiatorDepth), uint8(e.Depths.ResponderResources)
	}
	return binary.Append(nil, binary.BigEndian, w)
}

// UnmarshalBinary reads what MarshalBinary wrote, and refuses any length but 37 bytes.
func (e *Endpoint) UnmarshalBinary(b []byte) error { return e.set(decodeEndpoint(b)) }

func decodeEndpoint(b []byte) (Endpoint, error) {
	if len(b) > 0 {
		if err := checkEndpointVersion(int(b[0])); err != nil {
			return Endpoint{}, err
		}
	}
	var w endpointWire
	if n, err := binary.Decode(b, binary.BigEndian, &w); err != nil || n != len(b) {
		return Endpoint{}, errs.Invalid("it has %d bytes, not %d", len(b), binary.Size(w))
	}
	if w.HasDepths > 1 || w.HasDepths == 0 && w.InitiatorDepth|w.ResponderResources != 0 {
		return Endpoint{}, errs.Invalid("its depths are malformed")
	}
	return Endpoint{
		Transport: Transport(w.Transport), QP: work.QPN(w.QP), PSN: PSN(w.PSN), QKey: work.QKey(w.QKey),
		GID: endpointGID(netip.AddrFrom16(w.GID)), LID: LID(w.LID), MTU: MTU(w.MTU), HasDepths: w.HasDepths == 1,
		GRHOptional: w.Version == optionalGRHVersion,
		Depths:      negotiation.Offer{InitiatorDepth: negotiation.Depth(w.InitiatorDepth), ResponderResources: negotiation.Depth(w.ResponderResources)},
	}, nil
}
