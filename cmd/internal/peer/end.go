package peer

import (
	"cmp"
	"context"
	"fmt"
	"net/netip"

	"github.com/goverbs/goverbs/rdmacm"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

// QKey is that of the commands' datagram QPs, and of ibv_ud_pingpong's.
const QKey work.QKey = 0x11111111

// An End is one side's device and its connections. The owner sets Choice and Build, and must call
// Close even if Open, Dial or Accept fails.
type End struct {
	Choice Choice
	// Build is called once the device is open, and makes the QPs with NewQP.
	Build func() error

	Dev  *uverbs.Device
	GID  uverbs.GID
	Port uverbs.PortAttr
	PD   *uverbs.PD
	QPs  []*uverbs.QP
	// Conns holds the connections that Dial or Accept has made, one for each of the first QPs.
	Conns []*rdmacm.Conn
}

// Open builds the end on the device that [End.Choose] picks, or has picked.
func (e *End) Open(peer netip.Addr) (err error) {
	if e.Dev == nil {
		if err := e.Choose(peer); err != nil {
			return err
		}
	}
	if e.Port, err = e.Dev.Port(e.GID.Port); err != nil {
		return err
	}
	if e.PD, err = e.Dev.NewPD(); err != nil {
		return err
	}
	return e.Build()
}

// OpenLink builds the end on the device that the connection manager chose, unless it is built already.
func (e *End) OpenLink(link *rdmacm.Link) (err error) {
	if e.Dev != nil {
		return nil
	}
	if c := e.Choice; cmp.Or(c.Device, link.Device) != link.Device || cmp.Or(c.Port, link.Port) != link.Port {
		return fmt.Errorf("-R reaches %s through %s port %d; leave out -d and -i, or use another address", link.Remote.IP, link.Device, link.Port)
	}
	e.Dev, e.GID, err = uverbs.OpenFor(link.Device, uverbs.GIDQuery{Port: link.Port, Addr: link.Path.SGID})
	if err == nil && e.Choice.Check != nil {
		err = e.Choice.Check(e.Dev, e.GID)
	}
	if err != nil {
		return err
	}
	return e.Open(netip.Addr{})
}

// NewQP adds a QP, whose completions have its index as their tag.
func (e *End) NewQP(config uverbs.QPConfig) (*uverbs.QP, error) {
	config.Tag = uint64(len(e.QPs))
	qp, err := e.PD.NewQP(config)
	if err == nil {
		e.QPs = append(e.QPs, qp)
	}
	return qp, err
}

// Dial connects the next QP through the connection manager.
func (e *End) Dial(ctx context.Context, server rdmacm.Addr, config *rdmacm.RouteConfig, privateData []byte) error {
	route, err := rdmacm.ResolveAddr(ctx, server, config)
	if err != nil {
		return fmt.Errorf("%s: %w", CMAdvice, err)
	}
	defer route.Close()
	if err := e.OpenLink(&route.Link); err != nil {
		return err
	}
	return e.add(route.Connect(ctx, e.QPs[len(e.Conns)], &rdmacm.Params{PrivateData: privateData, Retries: Retries}))
}

// CMAdvice introduces an error about an address that the connection manager cannot use.
const CMAdvice = "-R needs the address of the server's RDMA interface"

// Accept gives the next QP to a request.
func (e *End) Accept(ctx context.Context, request *rdmacm.Request) error {
	if err := e.OpenLink(&request.Link); err != nil {
		_ = request.Reject([]byte("the server failed; see what it printed")) // The client may have gone.
		return err
	}
	return e.add(request.Accept(ctx, e.QPs[len(e.Conns)], &rdmacm.Params{Retries: Retries}))
}

func (e *End) add(conn *rdmacm.Conn, err error) error {
	if err == nil {
		e.Conns = append(e.Conns, conn)
	}
	return err
}

// Close ignores errors, because the command has succeeded or failed by now.
func (e *End) Close() {
	for _, conn := range e.Conns {
		_ = conn.Close()
	}
	_ = e.Dev.Close()
}

// Connect readies a QP for traffic with remote, without the connection manager. It returns the
// destination for the QP's requests, which is zero unless they are datagrams.
func Connect(qp *uverbs.QP, remote uverbs.Endpoint, config uverbs.ConnectConfig) (work.Dest, error) {
	own := qp.Config()
	if own.Transport == uverbs.RC || own.Transport == uverbs.UC {
		return work.Dest{}, qp.Connect(remote, &config)
	}
	// On SRD, even the target of reads and writes needs a handle for its peer.
	address := remote.Address()
	address.Source, address.ServiceLevel, address.TrafficClass = own.Source, config.ServiceLevel, config.TrafficClass
	ah, err := qp.PD().NewAH(address)
	if err != nil {
		return work.Dest{}, err
	}
	return ah.Dest(remote.QP, remote.QKey), qp.Activate()
}
