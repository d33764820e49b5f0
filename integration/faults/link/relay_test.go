package link

import (
	"encoding/binary"
	"net/netip"
	"sync"
	"time"
)

// subnets is how many /30 networks the link has, in linkNetwork.
const subnets = 48

var linkNetwork = netip.MustParsePrefix("198.51.100.0/24")

func subnetAddr(subnet, node int) netip.Addr {
	return netip.AddrFrom4([4]byte{198, 51, 100, byte(4*subnet + node)})
}

type side int

const (
	server side = iota
	client
)

func (s side) String() string { return [...]string{"server", "client"}[s] }

// A kind is what a frame carries.
type kind string

const (
	arp      kind = "ARP"
	tcp      kind = "TCP"
	request  kind = "RC request"
	response kind = "RC response"
	// The connection manager's messages.
	cmREQ  kind = "REQ"
	cmREP  kind = "REP"
	cmRTU  kind = "RTU"
	cmDREQ kind = "DREQ"
	cmDREP kind = "DREP"
)

var cmKinds = map[uint16]kind{0x10: cmREQ, 0x13: cmREP, 0x14: cmRTU, 0x15: cmDREQ, 0x16: cmDREP}

// Some of RC's opcodes, and UD's only.
const (
	opSendFirst    = 0x00
	opSendMiddle   = 0x01
	opWriteFirst   = 0x06
	opWriteMiddle  = 0x07
	opWriteOnlyImm = 0x0b
	opReadFirst    = 0x0d // the first of the responses
	opAck          = 0x11
	opAtomicAck    = 0x12 // the last of them
	opDatagram     = 0x64
)

type packet struct {
	from   side
	kind   kind
	opcode byte
	psn    uint32
	// body is TCP's segment, or what follows RoCE's base header.
	body []byte
}

// endsRequest reports whether p is the last packet of a request.
func (p *packet) endsRequest() bool {
	return p.kind == request && p.opcode != opSendFirst && p.opcode != opSendMiddle && p.opcode != opWriteFirst && p.opcode != opWriteMiddle
}

// connectionIDs returns the sender's and the receiver's number for a connection, from its manager's message.
func (p *packet) connectionIDs() (sender, receiver uint32) {
	const deth, madHeader = 8, 24
	return binary.BigEndian.Uint32(p.body[deth+madHeader:]), binary.BigEndian.Uint32(p.body[deth+madHeader+4:])
}

// strays makes a function that sees a scenario's packets, and picks out the disconnections that the
// subnet's earlier scenarios are still repeating.
func strays() func(*packet) bool {
	own := map[uint32]bool{}
	return func(p *packet) bool {
		if p.kind != cmREQ && p.kind != cmDREQ && p.kind != cmDREP {
			return false
		}
		sender, receiver := p.connectionIDs()
		if p.kind == cmREQ {
			own[sender] = true
		}
		return !own[sender] && !own[receiver]
	}
}

// parse returns a frame's sender, if that has an IPv4 address.
func parse(frame []byte) (source [4]byte, p packet) {
	const ethernet, udp, bth, deth, madAttribute = 14, 8, 12, 8, 16
	be, ip := binary.BigEndian, frame[ethernet:]
	switch be.Uint16(frame[12:]) {
	case 0x0806:
		return [4]byte(ip[14:]), packet{kind: arp}
	case 0x0800:
		source = [4]byte(ip[12:])
	default:
		return source, p
	}
	switch payload := ip[4*(ip[0]&15):]; {
	case ip[9] == 6:
		p = packet{kind: tcp, body: payload}
	case ip[9] == 17 && be.Uint16(payload[2:]) == 4791:
		p = packet{kind: request, opcode: payload[udp], psn: be.Uint32(payload[udp+8:]) & (1<<24 - 1), body: payload[udp+bth:]}
		if p.opcode == opDatagram {
			p.kind = cmKinds[be.Uint16(p.body[deth+madAttribute:])]
		} else if p.opcode >= opReadFirst && p.opcode <= opAtomicAck {
			p.kind = response
		}
	}
	return source, p
}

// A fate is what becomes of a packet. The zero value delivers it.
type fate struct {
	lost, doubled bool
	// delay keeps the packets in order, and detour lets later ones overtake.
	delay, detour time.Duration
}

// A subnet applies one scenario's fault.
type subnet struct {
	number int

	mu         sync.Mutex
	serverNode int
	judge      func(*packet) fate
	// last is closed once a side's latest delayed packet has been delivered.
	last [2]chan struct{}
}

func (l *subnet) set(serverNode int, judge func(*packet) fate) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.serverNode, l.judge = serverNode, judge
}

// A relay carries the link's frames.
type relay [subnets]subnet

func (r *relay) carry(node int, frame []byte, deliver func()) {
	source, p := parse(frame)
	number := int(source[3] / 4)
	if number >= subnets || netip.AddrFrom4(source) != subnetAddr(number, node) {
		deliver()
		return
	}
	l := &r[number]
	l.mu.Lock()
	defer l.mu.Unlock()
	if node != l.serverNode {
		p.from = client
	}
	var f fate
	if l.judge != nil {
		f = l.judge(&p)
	}
	arrive := func() {
		if deliver(); f.doubled {
			deliver()
		}
	}
	switch {
	case f.lost:
	case f.detour > 0:
		time.AfterFunc(f.delay+f.detour, arrive)
	case f.delay > 0:
		before, done := l.last[p.from], make(chan struct{})
		l.last[p.from] = done
		time.AfterFunc(f.delay, func() {
			if before != nil {
				<-before
			}
			arrive()
			close(done)
		})
	default:
		arrive()
	}
}
