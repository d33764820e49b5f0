package rdmacm

import (
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"runtime"
	"sync/atomic"
	"syscall"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/errs"
	"github.com/goverbs/goverbs/internal/ucma"
	"github.com/goverbs/goverbs/mad"
	"github.com/goverbs/goverbs/uverbs"
)

// Link gives the addresses, device and path of a route, a request or a connection.
// Changing it has no effect.
type Link struct {
	Local, Remote Addr
	// Device and Port are where the QP must be.
	Device string
	Port   int
	// PKey is the partition, and PKeyIndex its place in the port's table. Connect and Accept move
	// a QP into it, but a UD QP must be created there.
	PKey      uverbs.PKey
	PKeyIndex int
	// Path leads from here to the peer. It is zero on iWARP, for a multicast group, and in a
	// datagram listener's request.
	Path mad.PathRecord
}

// An endpoint is a kernel ID that has been given a device. A route or a request holds one, for the
// single call that uses it.
type endpoint struct {
	id          *ucma.ID
	link        Link
	transport   uverbs.Transport
	iwarp, roce bool

	used    atomic.Bool
	cleanup runtime.Cleanup
}

// kernel limits the blocking calls that do not go through an ID.
var kernel = ucma.NewLimiter()

// newID returns an ID for addresses of like's family.
func newID(like Addr, transport uverbs.Transport) (*ucma.ID, error) {
	var space uint16
	switch {
	case transport != uverbs.RC && transport != uverbs.UD:
		return nil, errs.Unsupported("Transport is %s, and must be RC or UD", transport)
	case like.native():
		space = abi.RDMA_PS_IB
	case transport == uverbs.UD:
		space = abi.RDMA_PS_UDP
	default:
		space = abi.RDMA_PS_TCP
	}
	return ucma.New(space, transport == uverbs.UD, awaitGIDRemoval)
}

// closeIfFailed closes id, which may be nil, if *err is set. First it diagnoses the error, which needs the ID.
func closeIfFailed(id *ucma.ID, err *error) {
	if *err != nil && id != nil {
		*err = diagnose(id, *err)
		_ = id.Close() // The first failure is the one to report.
	}
}

// portTries is how many ports the kernel may choose before a call gives up on finding a free one.
const portTries = 32

func bind(id *ucma.ID, local Addr) error {
	sockaddr, err := local.sockaddr()
	if err != nil {
		return err
	}
	switch space := local.ServiceID >> 16; {
	case local.ServiceID == 0, space == abi.RDMA_PS_IB, space == abi.RDMA_PS_TCP, space == abi.RDMA_PS_UDP:
	default:
		return errs.Invalid("a local ServiceID must be 0x013f0000, 0x01060000 or 0x01110000 plus a port")
	}
	if err = id.Bind(sockaddr); (errors.Is(err, syscall.EADDRINUSE) || errors.Is(err, syscall.EADDRNOTAVAIL)) && reclaimPort(local) {
		err = id.Bind(sockaddr)
	}
	if err == nil {
		id.WatchAddress(local.interfaceAddr())
	}
	if errors.Is(err, syscall.EADDRNOTAVAIL) && (local.host().IsUnspecified() || local.host().IsLoopback()) {
		return errs.Explain(err, "%w", syscall.EADDRINUSE) // Nothing else can be wrong with what the kernel takes for a wildcard.
	}
	err = advise(err, syscall.ENODEV, "no RDMA device has the address "+local.host().String())
	err = advise(err, syscall.EADDRNOTAVAIL, "check that "+local.host().String()+" is this machine's, and that its port is free")
	return advise(err, syscall.EACCES, "a port below 1024 needs CAP_NET_BIND_SERVICE")
}

// query fills in the link from the ID's addresses, device and path.
func (e *endpoint) query() error {
	found, err := e.id.Addresses()
	if err != nil {
		return err
	}
	e.link = Link{
		Local: addrOf(&found.SrcAddr), Remote: addrOf(&found.DstAddr),
		Port: int(found.PortNum), PKey: uverbs.PKey(binary.BigEndian.Uint16(found.PKey[:])),
	}
	device, err := deviceAt(found.IBDevIndex)
	if err != nil {
		return err
	}
	e.link.Device, e.iwarp, e.roce = device.Name, device.NodeType == abi.RDMA_NODE_RNIC, device.Protocol == "roce"
	if e.roce {
		e.id.WatchAddress(e.link.Local.interfaceAddr())
	} else { // InfiniBand no longer needs the address, and iWARP's TCP carries on if the address comes back.
		e.id.WatchAddress(netip.Addr{})
	}
	if e.iwarp || e.roce {
		e.link.PKey = defaultPKey // ucma_query_addr reads it from the broadcast address, where only IPoIB keeps one.
	}
	if e.iwarp && e.transport == uverbs.UD {
		return errs.Unsupported("the route uses %s, and iWARP has no datagrams", device.Name)
	} else if e.iwarp {
		return nil
	}
	attr, err := e.id.QPAttr(abi.IB_QPS_INIT)
	if err != nil {
		return advise(explainAbort(err), syscall.ENOENT, fmt.Sprintf("port %d of %s lacks P_Key %#04x", e.link.Port, e.link.Device, uint16(e.link.PKey)))
	}
	e.link.PKeyIndex = int(attr.PKeyIndex)
	record, ok, err := e.id.Path()
	if !ok {
		return err
	}
	return e.link.Path.UnmarshalBinary(record[:])
}

// checkQP refuses a QP that cannot use the endpoint.
func (e *endpoint) checkQP(qp *uverbs.QP) error {
	if qp.PD() == nil {
		return errs.Invalid("the QP is nil, or was not made by a PD")
	}
	device, config := qp.PD().Device().Name(), qp.Config()
	switch l := &e.link; {
	case device != l.Device || config.Port != l.Port:
		return errs.Invalid("%s is on port %d of %s, but the peer is reached through port %d of %s", qp, config.Port, device, l.Port, l.Device)
	case config.Transport != e.transport:
		return errs.Invalid("%s is %s, and must be %s", qp, config.Transport, e.transport)
	case e.transport == uverbs.UD && config.QKey != DatagramQKey:
		return errs.Invalid("%s has QKey %#x, and must be created with rdmacm.DatagramQKey", qp, uint32(config.QKey))
	case e.transport == uverbs.UD && config.PKeyIndex != l.PKeyIndex:
		return errs.Invalid("%s has PKeyIndex %d, but the peer is reached through %d", qp, config.PKeyIndex, l.PKeyIndex)
	}
	return nil
}

// message is a kind of message that carries private data.
type message uint8

const (
	request message = iota
	reply
	rejection
)

// ipHeaderSize is what the kernel takes of a request's private data for the two IP addresses.
const ipHeaderSize = 36

func (e *endpoint) checkData(m message, data []byte) error {
	limit := [...]int{abi.IB_CM_REQ_PRIVATE_DATA_SIZE, abi.IB_CM_REP_PRIVATE_DATA_SIZE, abi.IB_CM_REJ_PRIVATE_DATA_SIZE}[m]
	if e.transport == uverbs.UD {
		limit = [...]int{abi.IB_CM_SIDR_REQ_PRIVATE_DATA_SIZE, abi.IB_CM_SIDR_REP_PRIVATE_DATA_SIZE, abi.IB_CM_SIDR_REP_PRIVATE_DATA_SIZE}[m]
	}
	switch {
	case e.iwarp:
		limit = iwarpPrivateData
	case m == request && !e.link.Remote.native():
		limit -= ipHeaderSize
	case m == request && len(data) > 0 && data[0] != 0:
		return errs.Invalid("private data for a native address must begin with a zero byte, because the kernel writes its version there")
	}
	if len(data) > limit {
		return &uverbs.LimitError{Field: "the length of the private data", Value: len(data), Limit: limit}
	}
	return nil
}

// closeWhenDropped makes the collector close the ID of an endpoint that is never used.
func (e *endpoint) closeWhenDropped() *endpoint {
	e.cleanup = runtime.AddCleanup(e, func(id *ucma.ID) { go func() { _ = id.Close() }() }, e.id)
	return e
}

var errNoEndpoint = errs.Invalid("rdmacm: a route must come from Resolve, and a request from Next")

// claim succeeds once, and then the caller must close the ID.
func (e *endpoint) claim() error {
	if e.used.Swap(true) {
		return errs.Explain(uverbs.ErrClosed, "a route or a request can be used only once")
	}
	e.cleanup.Stop()
	runtime.KeepAlive(e)
	return nil
}

// use claims the endpoint for an operation of one transport, and closes the ID if that fails.
func use[T any](ctx context.Context, e *endpoint, transport uverbs.Transport, op func() (*T, error)) (result *T, err error) {
	if err := e.claim(); err != nil {
		return nil, err
	}
	if e.transport != transport {
		err = errs.Invalid("this needs a config whose Transport is %s, not %s", transport, e.transport)
	} else if err = cmp.Or(ctx.Err(), e.id.Err()); err == nil {
		result, err = op() // It may replace the ID, or take it.
	}
	if closeIfFailed(e.id, &err); err != nil {
		return nil, err
	}
	return result, nil
}
