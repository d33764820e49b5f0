//go:build linux

package shortage

import (
	"bytes"
	"errors"
	"fmt"
	"maps"
	"net"
	"net/netip"
	"slices"

	. "github.com/goverbs/goverbs/internal/testutil/errtest"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

// A rig is what QPs need. Messages go from the first half of its region to the second.
type rig struct {
	*sweeper
	dev *uverbs.Device
	pd  *uverbs.PD
	cq  *uverbs.CQ
	mr  *uverbs.MR
}

const half = 4096

func (s *sweeper) newRig() *rig {
	r := &rig{sweeper: s, dev: keep(s, Must(uverbs.Open(own.Device)))}
	// With no Depth, the memory that the CQ grew by would look like a leak.
	r.pd, r.cq = Must(r.dev.NewPD()), Must(r.dev.NewCQ(uverbs.CQConfig{Depth: 256}))
	r.mr = Must(r.pd.Alloc(2*half, uverbs.MRConfig{}))
	return r
}

// transfer sends one message, and checks it.
func (r *rig) transfer(from *uverbs.QP, dest work.Dest, postRecv func([]work.Recv) (int, error)) error {
	data, offset := r.randomBytes(1+r.IntN(1000)), half
	if from.Config().Transport == uverbs.UD {
		offset += work.GRHSize
	}
	copy(r.mr.Bytes(), data)
	_, err := postRecv([]work.Recv{{SGL: []work.SGE{r.mr.Slice(half, half)}}})
	if err == nil {
		_, err = from.PostSend([]work.Send{{SGL: []work.SGE{r.mr.Slice(0, len(data))}, To: dest}})
	}
	for i, c := 0, make([]work.Completion, 1); i < 2 && err == nil; i++ {
		if _, err = r.cq.Wait(r.ctx, c); err == nil {
			err = c[0].Err()
		}
	}
	if err == nil && !bytes.Equal(r.mr.Bytes()[offset:][:len(data)], data) {
		return errors.New("the message arrived changed")
	}
	return err
}

// byHand goes from opening a device to the first messages, with one object of every kind.
func byHand(s *sweeper) {
	r := &rig{sweeper: s}
	create(s, "Open of any device", func() (*uverbs.Device, error) { return uverbs.Open("") })
	r.dev = create(s, "Open", func() (*uverbs.Device, error) { return uverbs.Open(own.Device) })
	r.pd = create(s, "NewPD", r.dev.NewPD)
	r.cq = create(s, "NewCQ", func() (*uverbs.CQ, error) { return r.dev.NewCQ(uverbs.CQConfig{Depth: 16}) })
	r.mr = create(s, "Alloc", func() (*uverbs.MR, error) { return r.pd.Alloc(2*half, uverbs.MRConfig{}) })
	buf := make([]byte, 1+s.IntN(4*half))
	create(s, "Register", func() (*uverbs.MR, error) { return r.pd.Register(buf, uverbs.MRConfig{}) })
	for _, transport := range r.dev.Transports() {
		switch transport {
		case uverbs.RC:
			r.connectByHand()
		case uverbs.UD, uverbs.SRD:
			r.datagramsByHand(transport)
		}
	}
}

func (r *rig) newQP(name string, config uverbs.QPConfig) *uverbs.QP {
	config.SendCQ = r.cq
	return create(r.sweeper, name, func() (*uverbs.QP, error) { return r.pd.NewQP(config) })
}

func (r *rig) connectByHand() {
	s := r.sweeper
	s.do("Resize", func() error { return r.cq.Resize(64) })
	create(s, "NewMW", func() (*uverbs.MW, error) { return r.pd.NewMW(uverbs.MWType2) })
	srq := create(s, "NewSRQ", func() (*uverbs.SRQ, error) { return r.pd.NewSRQ(uverbs.SRQConfig{}) })
	// Soft-RoCE's inline limit is found by making objects.
	query(s, "QPLimits", func() (uverbs.QPLimits, error) { return r.dev.QPLimits(uverbs.QPConfig{MaxSendSGE: 2}) })
	a := r.newQP("NewQP with the most inline data", uverbs.QPConfig{MaxInline: uverbs.Max, SendDepth: 8})
	b := r.newQP("NewQP on an SRQ", uverbs.QPConfig{SRQ: srq})
	first := query(s, "Endpoint", a.Endpoint)
	s.do("Connect, choosing a GID", func() error { return b.Connect(first, nil) })
	second := query(s, "Endpoint after Connect", b.Endpoint)
	s.do("Connect", func() error { return a.Connect(second, nil) })
	query(s, "Query", a.Query)
	s.do("the first message", func() error { return r.transfer(a, work.Dest{}, srq.PostRecv) })
	s.do("Drain", func() error { _, err := a.Drain(s.ctx); return err })
}

func (r *rig) datagramsByHand(transport uverbs.Transport) {
	s := r.sweeper
	qp := r.newQP("NewQP for "+transport.String(), uverbs.QPConfig{Transport: transport, QKey: 7})
	s.do("Activate", qp.Activate)
	address := uverbs.Address{GID: own.Addr6}
	if !onRoCE {
		address = query(s, "Endpoint", qp.Endpoint).Address()
	}
	ah := create(s, "NewAH", func() (*uverbs.AH, error) { return r.pd.NewAH(address) })
	if source := ah.Address().Source; onRoCE && (source.Addr != own.Addr6 || source.Interface != own.Link) {
		s.Errorf("the address handle's source is %+v", source)
	}
	s.do("the first datagram", func() error { return r.transfer(qp, ah.Dest(qp.Number(), 7), qp.PostRecv) })
	if onRoCE { // Elsewhere no GID is looked up.
		query(s, "ReplyAddress", func() (uverbs.Address, error) {
			return qp.ReplyAddress(&work.Completion{Kind: work.KindRecv, QP: qp.Number(), SourceQP: qp.Number(), Flags: 1}, r.mr.Bytes()[half:])
		})
	}
}

// queries makes every query of the devices.
func queries(s *sweeper) {
	port := query(s, "Devices", uverbs.Devices)[0].Ports[0]
	query(s, "Counters", func() ([]string, error) {
		counters, err := port.Counters()
		return slices.Sorted(maps.Keys(counters)), err
	})
	query(s, "PKeys", port.PKeys)
	dev := keep(s, Must(uverbs.Open(own.Device)))
	query(s, "IPAddrs", func() ([]netip.Addr, error) { return dev.IPAddrs(port.GIDs[0]) })
	query(s, "GIDs", func() ([]uverbs.GID, error) { return dev.GIDs(1) })
	query(s, "GID", func() (uverbs.GID, error) { return dev.GID(1, port.GIDs[len(port.GIDs)-1].Index) })
	queries := []uverbs.GIDQuery{{}}
	if !onEFA {
		numbered := port.GIDs[0].Addr.Next().WithZone(fmt.Sprint(Must(net.InterfaceByName(own.Link)).Index))
		queries = append(queries, uverbs.GIDQuery{Peer: neighbour(own.Addr6)}, uverbs.GIDQuery{Interface: own.Link}, uverbs.GIDQuery{Peer: numbered})
	}
	for _, q := range queries {
		query(s, fmt.Sprintf("SelectGID(%+v)", q), func() (uverbs.GID, error) { return dev.SelectGID(q) })
	}
	for _, name := range []string{"", own.Device} {
		query(s, "OpenFor "+name, func() (uverbs.GID, error) {
			dev, gid, err := uverbs.OpenFor(name, uverbs.GIDQuery{Peer: neighbour(own.Addr)})
			return gid, errors.Join(err, dev.Close())
		})
	}
}

// neighbour returns an address on the same link that no device of the guest has.
func neighbour(addr netip.Addr) netip.Addr { return addr.Next().Next() }
