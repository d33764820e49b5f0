package mad

import (
	"context"
	"fmt"
	"net/netip"
	"time"

	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

// A Transport carries whole messages to and from one port. Its methods may be
// called concurrently.
type Transport interface {
	// Send sends a packet and keeps no reference to its data.
	Send(Packet) error
	// Receive waits for a packet, whose data then belongs to the caller. An
	// error other than the context's means that the transport is finished.
	Receive(context.Context) (Packet, error)
	// Local describes the port as it is now.
	Local() (Local, error)
	// Close wakes every Receive, which returns an error matching uverbs.ErrClosed.
	Close() error
}

// A Packet is an encoded [Message] with its address.
type Packet struct {
	// Addr is where the packet goes, or where it came from.
	Addr Addr
	Data []byte
	// Timeout is how long to wait for a response. If it is zero, a transport
	// may drop the response.
	Timeout time.Duration
	// Err is set by Receive for a transaction that failed: [ErrTimeout] for a
	// message that got no answer, or [ErrTooLarge]. Data then holds at least
	// the common header of that message.
	Err error
}

// An Addr says how to reach an agent. On InfiniBand a LID is enough. RoCE
// needs a GID and a GIDIndex instead. A response goes to the Addr that its
// request came from.
type Addr struct {
	LID uverbs.LID
	// QP is the class's own if zero; see [Class.QPN].
	QP           work.QPN
	ServiceLevel uint8
	PathBits     uint8 // the low bits of the local LID
	PKeyIndex    int

	// GID, if valid, adds a global route header with the fields below.
	GID          netip.Addr
	GIDIndex     int   // of the local GID; see [Port.GIDIndex]
	HopLimit     uint8 // zero means 64
	TrafficClass uint8
	FlowLabel    uint32
}

func (a Addr) String() string {
	switch {
	case a.GID.IsValid():
		return "GID " + a.GID.String()
	case a.LID == PermissiveLID:
		return "the permissive LID"
	}
	return fmt.Sprintf("LID %d", a.LID)
}

// Local describes the port at this end of a [Transport].
type Local struct {
	Device         string
	Port           int
	Ethernet       bool // RoCE, which has no LIDs and no subnet manager
	Active         bool
	LID            uverbs.LID
	LMC            int
	SMLID          uverbs.LID
	SMServiceLevel uint8
	GID            netip.Addr // the first in the port's table
}

func (l Local) String() string { return fmt.Sprintf("%s port %d", l.Device, l.Port) }

// SubnetManager returns the address of the subnet manager and its
// administrator, or an error matching [ErrNoSubnetManager].
func (l Local) SubnetManager() (Addr, error) {
	switch {
	case l.Ethernet:
		return Addr{}, fmt.Errorf("%v is an Ethernet port, and RoCE has %w: use an InfiniBand port", l, ErrNoSubnetManager)
	case !l.Active || !IsUnicast(l.SMLID):
		return Addr{}, fmt.Errorf("%v has %w: check its cable, and that one such as opensm is running", l, ErrNoSubnetManager)
	}
	return Addr{LID: l.SMLID, ServiceLevel: l.SMServiceLevel}, nil
}
