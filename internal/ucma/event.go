package ucma

import (
	"slices"

	"github.com/goverbs/goverbs/internal/abi"
)

// Event is one of the kernel's events.
type Event struct {
	Type uint32
	// Status is a negative errno, or a positive code from the peer.
	Status      int32
	PrivateData []byte
	// InitiatorDepth and ResponderResources are a connection's, under the kernel's names.
	InitiatorDepth, ResponderResources uint8
	// QP, QKey and Address say where a datagram service or a group is.
	QP, QKey uint32
	Address  abi.AHAttr
	// Request is the new ID of a connection request. Whoever takes the event must close it.
	Request *ID
	// Cause is the reason that DeviceRemoved was given.
	Cause error
}

// decodeEvent decodes the arm of the union that datagram selects. An event has room for the longest
// private data that it can claim, 255 bytes.
func decodeEvent(raw *abi.UCMEventResp, datagram bool) Event {
	e := Event{Type: raw.Event, Status: raw.Status}
	if datagram {
		var p abi.UCMUDParam
		copy(abi.Bytes(&p), raw.Param[:])
		e.QP, e.QKey, e.Address = p.QPNum, p.QKey, p.AHAttr
		e.PrivateData = slices.Clone(p.PrivateData[:p.PrivateDataLen])
		return e
	}
	var p abi.UCMConnParam
	copy(abi.Bytes(&p), raw.Param[:])
	e.InitiatorDepth, e.ResponderResources = p.InitiatorDepth, p.ResponderResources
	e.PrivateData = slices.Clone(p.PrivateData[:p.PrivateDataLen])
	return e
}
