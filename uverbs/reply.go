package uverbs

import (
	"encoding/binary"
	"math"
	"net/netip"

	"github.com/goverbs/goverbs/internal/errs"
	"github.com/goverbs/goverbs/uverbs/work"
)

// ReplyAddress returns the address of a datagram's sender, for NewAH. buf is the receive's
// buffer, which begins with the routing header.
func (qp *QP) ReplyAddress(c *work.Completion, buf []byte) (Address, error) {
	return query(qp.PD().Device(), "find a datagram's sender on", func() (Address, error) { return qp.replyAddress(c, buf) })
}

func (qp *QP) replyAddress(c *work.Completion, buf []byte) (Address, error) {
	if c == nil || c.Status != work.Success || c.Kind != work.KindRecv || c.QP != qp.number || !qp.datagram {
		return Address{}, errs.Invalid("the completion is not of a datagram that %s received", qp)
	}
	a := Address{LID: LID(c.SourceLID), Port: qp.Config().Port, ServiceLevel: c.ServiceLevel, PathBits: c.PathBits}
	fixed, err := qp.obj.dev.lastPort(a.Port)
	switch {
	case err != nil:
		return Address{}, err
	case fixed.LinkLayer == LinkLayerUnspecified:
		return Address{}, errs.Unsupported("this device does not report a sender's GID; have the sender put its Endpoint in the message")
	case !c.HasGRH():
		return a, nil
	case len(buf) < work.GRHSize:
		return a, errs.Invalid("the buffer has %d bytes, and its routing header takes %d", len(buf), work.GRHSize)
	}
	h, ok := parseGRH([work.GRHSize]byte(buf))
	if !ok {
		return a, errs.Invalid("the buffer does not begin with a routing header; pass it from the start of the receive's first SGE")
	}
	a.GID, a.TrafficClass, a.FlowLabel, a.HopLimit = h.source, h.trafficClass, h.flowLabel, math.MaxUint8
	if h.dest.IsMulticast() {
		return a, nil // NewAH finds a GID that routes to the sender.
	}
	gids, err := qp.obj.dev.gids(a.Port)
	if err != nil {
		return a, err
	}
	for _, gid := range gids {
		if gid.Addr == h.dest && (gid.Type == GIDRoCEv2) == h.overUDP {
			a.Source = gid
			return a, nil
		}
	}
	return a, errs.Explain(ErrNoGID, "the datagram was sent to %s, which is not a GID of port %d", h.dest, a.Port)
}

// routingHeader is what a reply needs from a GRH, or from the IP header that takes its place on RoCE v2.
type routingHeader struct {
	source, dest netip.Addr
	trafficClass uint8
	flowLabel    uint32
	overUDP      bool
}

// parseGRH decodes a GRH or an IPv6 header, which have one layout, or else an IPv4 header in the
// last 20 bytes. The bytes before that are undefined, so only its checksum tells it apart.
func parseGRH(b [work.GRHSize]byte) (h routingHeader, ok bool) {
	const udp, ipv4Plain = 17, 0x45
	if v4 := b[20:]; v4[0] == ipv4Plain && v4[9] == udp && (b[0]>>4 != 6 || ipv4ChecksumHolds(v4)) {
		return routingHeader{
			source: netip.AddrFrom4([4]byte(v4[12:])), dest: netip.AddrFrom4([4]byte(v4[16:])), trafficClass: v4[1], overUDP: true,
		}, true
	}
	first := binary.BigEndian.Uint32(b[:])
	return routingHeader{
		source: netip.AddrFrom16([16]byte(b[8:])).Unmap(), dest: netip.AddrFrom16([16]byte(b[24:])).Unmap(),
		trafficClass: uint8(first >> 20), flowLabel: first & maxFlowLabel, overUDP: b[6] == udp,
	}, first>>28 == 6
}

func ipv4ChecksumHolds(header []byte) bool {
	sum := uint32(0)
	for i := 0; i < len(header); i += 2 {
		sum += uint32(binary.BigEndian.Uint16(header[i:]))
	}
	return sum%math.MaxUint16 == 0
}
