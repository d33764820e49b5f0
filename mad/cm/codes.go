package cm

import (
	"cmp"
	"fmt"

	"github.com/goverbs/goverbs/mad/internal/wire"
)

// A TransportType is the service that a [REQ] asks for.
type TransportType uint8

// The transports. Under TransportExtended, an ExtendedTransportType of 1 is XRC.
const (
	TransportRC TransportType = iota
	TransportUC
	TransportRD
	TransportExtended
)

// A Subject is the message that an [MRA] or a [REJ] answers.
type Subject uint8

// The subjects.
const (
	SubjectREQ Subject = iota
	SubjectREP
	SubjectOther
)

// A Reason is why a [REJ] rejects. String also names those that have no constant.
type Reason uint16

// The reasons that applications meet.
const (
	ReasonNoQP                           Reason = 1
	ReasonNoResources                    Reason = 3
	ReasonTimeout                        Reason = 4
	ReasonUnsupported                    Reason = 5
	ReasonInvalidServiceID               Reason = 8
	ReasonStaleConnection                Reason = 10
	ReasonInvalidGID                     Reason = 12
	ReasonInvalidMTU                     Reason = 26
	ReasonInsufficientResponderResources Reason = 27
	ReasonConsumer                       Reason = 28
	ReasonVendorOptionUnsupported        Reason = 35
)

var reasonTexts = map[Reason]string{
	1: "no QP available", 2: "no EEC available", 3: "no resources available", 4: "timeout",
	5: "unsupported request", 6: "invalid communication ID", 7: "invalid communication instance",
	8: "invalid service ID", 9: "invalid transport service type", 10: "stale connection",
	11: "RDC does not exist", 12: "primary remote GID rejected", 13: "primary remote LID rejected",
	14: "invalid primary SL", 15: "invalid primary traffic class", 16: "invalid primary hop limit",
	17: "invalid primary packet rate", 18: "alternate remote GID rejected", 19: "alternate remote LID rejected",
	20: "invalid alternate SL", 21: "invalid alternate traffic class", 22: "invalid alternate hop limit",
	23: "invalid alternate packet rate", 24: "port and CM redirection", 25: "port redirection",
	26: "invalid path MTU", 27: "insufficient responder resources", 28: "rejected by the application",
	29: "RNR retry count rejected", 30: "duplicate local communication ID", 31: "unsupported class version",
	32: "invalid primary flow label", 33: "invalid alternate flow label", 35: "vendor option not supported",
}

func (r Reason) String() string { return cmp.Or(reasonTexts[r], fmt.Sprintf("Reason(%d)", uint16(r))) }

// A SIDRStatus is the outcome in a [SIDRREP].
type SIDRStatus uint8

// The outcomes.
const (
	SIDRSuccess SIDRStatus = iota
	SIDRUnsupported
	SIDRRejected
	SIDRNoQP
	SIDRRedirect
	SIDRUnsupportedVersion
)

func (s SIDRStatus) String() string {
	return wire.Enum(s, "success", "service ID not supported", "rejected by the application", "no QP available", "redirected", "unsupported class version")
}
