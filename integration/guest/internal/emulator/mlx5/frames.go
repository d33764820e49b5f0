package mlx5

import "slices"

// The offloads that the Ethernet driver takes for granted: checksums and segmentation.

const (
	ethernetHeader = 14
	etherIPv4      = 0x0800
	etherVLAN      = 0x8100
	etherIPv6      = 0x86dd
	protocolTCP    = 6
	protocolUDP    = 17
)

// sum adds 16-bit words in ones' complement.
func sum(parts ...[]byte) uint16 {
	var total uint64
	for _, part := range parts {
		for i, b := range part {
			total += uint64(b) << (8 * (^i & 1))
		}
	}
	for total > 0xffff {
		total = total>>16 + total&0xffff
	}
	return uint16(total)
}

// packet is a frame with TCP or UDP in it, and the offsets of its headers.
type packet struct {
	frame            []byte
	ip, segment, end int
	v4               bool
	protocol         byte
}

func parsePacket(frame []byte) (p packet, ok bool) {
	p = packet{frame: frame, ip: ethernetHeader}
	for be.Uint16(frame[p.ip-2:]) == etherVLAN {
		p.ip += 4
	}
	switch ip := frame[p.ip:]; be.Uint16(frame[p.ip-2:]) {
	case etherIPv4:
		p.v4, p.protocol, p.segment = true, ip[9], p.ip+4*int(ip[0]&0xf)
	case etherIPv6:
		p.protocol, p.segment = ip[6], p.ip+40
	}
	switch p.protocol {
	case protocolTCP:
		p.end = p.segment + 4*int(frame[p.segment+12]>>4)
	case protocolUDP:
		p.end = p.segment + 8
	}
	return p, p.end != 0
}

// finish fills in a packet's lengths and checksums.
func (p packet) finish() {
	ip, segment := p.frame[p.ip:], p.frame[p.segment:]
	addresses := ip[12:20]
	if p.v4 {
		be.PutUint16(ip[2:], uint16(len(ip)))
		clear(ip[10:12])
		be.PutUint16(ip[10:], ^sum(ip[:p.segment-p.ip]))
	} else {
		addresses = ip[8:40]
		be.PutUint16(ip[4:], uint16(len(segment)))
	}
	checksum := segment[6:8]
	if p.protocol == protocolTCP {
		checksum = segment[16:18]
	} else {
		be.PutUint16(segment[4:], uint16(len(segment)))
	}
	clear(checksum)
	total := ^sum(addresses, be.AppendUint16([]byte{0, p.protocol}, uint16(len(segment))), segment)
	if total == 0 { // which to UDP would mean none
		total = 0xffff
	}
	be.PutUint16(checksum, total)
}

// offload returns the frames that go on the wire, each with at most mss bytes of payload unless that is zero.
func offload(frame []byte, mss int) (frames [][]byte) {
	const fin, push, reduced = 0x01, 0x08, 0x80
	whole, ok := parsePacket(frame)
	switch {
	case !ok:
		return [][]byte{frame}
	case mss == 0:
		whole.finish()
		return [][]byte{frame}
	}
	for at := whole.end; at < len(frame); at += mss {
		p := whole
		p.frame = slices.Concat(frame[:p.end], frame[at:min(at+mss, len(frame))])
		if tcp := p.frame[p.segment:]; p.protocol == protocolTCP {
			be.PutUint32(tcp[4:], be.Uint32(tcp[4:])+uint32(at-p.end))
			if at > p.end {
				tcp[13] &^= reduced
			}
			if at+mss < len(frame) {
				tcp[13] &^= fin | push
			}
		}
		p.finish()
		frames = append(frames, p.frame)
	}
	return frames
}
