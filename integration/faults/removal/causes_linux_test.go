package removal

import (
	"errors"
	"slices"
	"strings"
	"syscall"

	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
	"github.com/goverbs/goverbs/rdmacm"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

// A cause is what an error must match, and what it must say.
type cause struct {
	is    error
	words string
}

func (c cause) explains(err error) bool {
	return errors.Is(err, c.is) && strings.Contains(err.Error(), c.words)
}

// A kind is a set of calls that depend on the same things.
type kind int

const (
	onDevice  kind = iota // a wait for the device's events, or on an idle QP that no peer manages
	onPort                // a wait for a MAD
	onAddress             // the making of a listener
	listening             // a wait for its requests
	onSubnet              // a route or a membership, which on InfiniBand needs the subnet manager
	byHand                // traffic on a QP that was connected by hand
	idleConn
	busyConn
	handshake // one that the peer has yet to answer, or one after another
	stream
	disconnecting // a disconnection that the peer has yet to answer
)

// A verdict is what a fault must do to a kind of call.
type verdict struct {
	// causes are the errors that are true. With none, the call must go on.
	causes []cause
	// slow is set if the kernel may take minutes to give up, which only a soak waits for.
	slow bool
	// possible is set if the call may also go on.
	possible bool
	// succeeds is set if the fault brings what the call was waiting for.
	succeeds bool
}

var (
	broken   = cause{uverbs.ErrRemoved, "fatal error"}
	removed  = cause{uverbs.ErrRemoved, "the device was removed"}
	portDown = cause{uverbs.ErrPortDown, "down"}
	lost     = cause{syscall.EADDRNOTAVAIL, nearAddr() + " was removed"}

	// A call that begins after the fault finds only that something is missing.
	noDevice  = cause{uverbs.ErrNoDevice, "no such RDMA device"}
	noAdapter = cause{syscall.ENODEV, "no RDMA device has the address " + nearAddr()}
	notOurs   = cause{syscall.EADDRNOTAVAIL, nearAddr() + " is this machine's"}

	disconnected = cause{rdmacm.ErrDisconnected, "the peer disconnected"}
	refused      = cause{syscall.ECONNREFUSED, "the peer refused"}
	gaveUp       = cause{syscall.ECONNABORTED, "the peer gave up or exited"}
	reset        = cause{syscall.ECONNRESET, "the peer went away"}
	unanswered   = cause{work.RetriesExceeded, "the peer did not answer"}
	timedOut     = cause{syscall.ETIMEDOUT, "answer"}
	unreached    = cause{syscall.EHOSTUNREACH, ""}

	// A bare QP has only its completions to tell with.
	unsendable = cause{work.LocalOperation, "address was removed"}
	flushed    = cause{work.Flushed, "the link went down"}
)

func nearAddr() string {
	if rdmatest.On(rdmatest.MLX5) {
		return rdmatest.Device().Addr.String()
	}
	return "198.51.100.1"
}

func (f fault) verdict(k kind) verdict {
	noMore := []cause{removed, noDevice, noAdapter}
	switch {
	case f == deviceDeleted && softRoCE:
		return verdict{causes: noMore}
	case f == deviceDeleted: // An adapter's interface goes with it.
		return verdict{causes: append(noMore, notOurs)}
	case f == fatalError:
		return verdict{causes: []cause{broken}}
	case f == interfaceDeleted && (k == onDevice || k == onPort || k == byHand):
		return verdict{causes: append(noMore, portDown, flushed, unsendable)}
	case f == interfaceDeleted && k == listening:
		return verdict{causes: []cause{removed}}
	case f == interfaceDeleted: // The kernel takes the link down, then its address, and then the device.
		return verdict{causes: append(noMore, portDown, lost, notOurs)}
	case k == onDevice || k == onPort || k == listening:
		return verdict{}
	case f == addressRemoved && k == byHand:
		return verdict{causes: []cause{unsendable, unanswered}}
	case f == addressRemoved:
		return verdict{causes: []cause{lost, notOurs, noAdapter}}
	case f == linkDown && k == onSubnet:
		return verdict{causes: []cause{portDown}, possible: true}
	case k == onAddress || k == onSubnet:
		return verdict{}
	case k == byHand:
		return verdict{causes: []cause{unanswered}}
	case f == linkDown:
		return map[kind]verdict{
			busyConn: {causes: []cause{unanswered}}, stream: {causes: []cause{portDown}},
			handshake: {causes: []cause{portDown, unanswered}}, disconnecting: {causes: []cause{portDown}},
		}[k]
	case f == peerKilled && k == disconnecting: // Its kernel answers for it.
		return verdict{succeeds: true}
	case f == peerKilled:
		return verdict{causes: map[kind][]cause{
			idleConn: {disconnected}, busyConn: {disconnected, unanswered}, stream: {reset}, handshake: {disconnected, refused, gaveUp, reset},
		}[k]}
	}
	return map[kind]verdict{
		busyConn: {causes: []cause{unanswered}}, stream: {causes: []cause{timedOut}},
		handshake:     {causes: []cause{timedOut, unanswered, unreached}, slow: true},
		disconnecting: {causes: []cause{timedOut}, slow: true},
	}[k]
}

func (v verdict) allows(err error) bool {
	return slices.ContainsFunc(v.causes, func(c cause) bool { return c.explains(err) })
}
