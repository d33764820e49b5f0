package rdmacm

import (
	"cmp"
	"time"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/errs"
	"github.com/goverbs/goverbs/internal/ibtime"
	"github.com/goverbs/goverbs/negotiation"
	"github.com/goverbs/goverbs/uverbs"
)

// Params tunes one side of a connection. The zero value suits most. Read depths are in the QP's
// config. iWARP runs on TCP, and has no use for the timers and counts.
type Params struct {
	// PrivateData goes to the peer with the handshake: up to 56 bytes from Connect and 196 from
	// Accept, or 251 on iWARP. To a native address Connect takes 92, of which the first must be zero.
	// Except on iWARP it arrives padded with zeros to the limit, so it should carry its own length.
	PrivateData []byte

	// MinRNRTimer is how long the peer waits before sending again when no receive is posted here.
	// It is 0.64 ms if zero, and is rounded up to a value that can be encoded.
	MinRNRTimer time.Duration
	// ACKTimeout is how long this side's QP waits before sending again. It is rounded up to
	// 4.096 µs times a power of two. Zero takes it from the path, and uverbs.None means for ever.
	// On RoCE, unless RouteConfig.Path is set, Connect's value also applies to the peer's QP,
	// lengthened by this device's own delay in acknowledging.
	ACKTimeout time.Duration
	// Retries is how often a QP sends again after ACKTimeout, from 1 to 7, or uverbs.None.
	// The value given to Connect applies to both QPs, and is 6 if zero, but the accepting side lowers
	// 7 to 6. A value given to Accept changes only that side's QP. Soft-RoCE takes 7 to mean no
	// limit, and then never reports a peer that has gone.
	Retries int
	// PeerRNRRetries is how often the peer sends again when no receive is posted here, from 1 to 6.
	// Zero or 7 means no limit, and uverbs.None means never.
	PeerRNRRetries int
}

func (p *Params) check() error {
	switch {
	case p.MinRNRTimer < 0 || p.MinRNRTimer > ibtime.MaxRNR:
		return errs.Invalid("MinRNRTimer is %v, and must be from 0 to %v", p.MinRNRTimer, ibtime.MaxRNR)
	case p.ACKTimeout < uverbs.None || p.ACKTimeout > ibtime.MaxACK:
		return errs.Invalid("ACKTimeout is %v, and must be None or from 0 to %v", p.ACKTimeout, ibtime.MaxACK)
	}
	return cmp.Or(checkRetries("Retries", p.Retries), checkRetries("PeerRNRRetries", p.PeerRNRRetries))
}

func checkRetries(field string, n int) error {
	switch {
	case n < uverbs.None:
		return errs.Invalid("%s is %d, and must not be below None", field, n)
	case n > ibtime.MaxRetries:
		return &uverbs.LimitError{Field: field, Value: n, Limit: ibtime.MaxRetries}
	}
	return nil
}

func retries(n int) uint8 { return uint8(max(cmp.Or(n, ibtime.MaxRetries), 0)) }

func (p *Params) ackCode() uint8 { return ibtime.ACKCode(max(p.ACKTimeout, 0)) }

// connParam returns what goes into a request or a reply.
func (p *Params) connParam(qp *uverbs.QP, offer negotiation.Offer) abi.UCMConnParam {
	w := abi.UCMConnParam{
		QPNum: uint32(qp.Number()), InitiatorDepth: uint8(offer.InitiatorDepth), ResponderResources: uint8(offer.ResponderResources),
		RetryCount: retries(cmp.Or(p.Retries, ibtime.DefaultRetries)), RNRRetryCount: retries(p.PeerRNRRetries),
	}
	if qp.Config().SRQ != nil {
		w.SRQ = 1
	}
	return w
}
