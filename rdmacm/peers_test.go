//go:build linux

package rdmacm_test

import (
	"bytes"
	"context"
	"errors"
	"net/netip"
	"os/exec"
	"strings"
	"testing"
	"time"

	. "github.com/goverbs/goverbs/internal/testutil/errtest"
	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
	"github.com/goverbs/goverbs/mad/cm"
	"github.com/goverbs/goverbs/negotiation"
	"github.com/goverbs/goverbs/rdmacm"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

// peer starts one of rdma-core's programs.
func peer(ctx context.Context, t *testing.T, command string) *process {
	t.Helper()
	words := strings.Fields(command)
	return spawn(ctx, t, rdmatest.NeedProgram(t, words[0]), words[1:]...)
}

func peerServer(ctx context.Context, t *testing.T, command string) *process {
	t.Helper()
	p := peer(ctx, t, command)
	eventually(t, command+" listens", func() bool { return strings.Contains(kernelIDs(t), "LISTEN") })
	return p
}

// meet connects to a C server or accepts a C client, with receives posted.
func meet(ctx context.Context, t *testing.T, command string, serves bool, receives int) (*end, *process) {
	t.Helper()
	return meetOn(ctx, t, local, command, serves, receives)
}

func meetOn(ctx context.Context, t *testing.T, on rdmatest.End, command string, serves bool, receives int) (*end, *process) {
	t.Helper()
	e := &end{side: newSide(t, on.Device)}
	e.qp = e.side.qp(t, uverbs.QPConfig{})
	e.post(t, e.qp, receives)
	var (
		p   *process
		err error
	)
	if serves {
		p = peerServer(ctx, t, command)
		e.conn, err = resolve(ctx, t, at(on.Addr, 7471), nil).Connect(ctx, e.qp, nil)
	} else {
		ln := listen(t, ":7471", nil)
		p = peer(ctx, t, command)
		e.conn, err = next(ctx, t, ln).Accept(ctx, e.qp, nil)
	}
	Check(t, err)
	t.Cleanup(func() { Check(t, e.conn.Close()) })
	return e, p
}

// receive waits for n messages of a length.
func (s *side) receive(ctx context.Context, t *testing.T, n int, length uint32) (last work.Completion) {
	t.Helper()
	for n > 0 {
		last = s.next(ctx, t)
		if Check(t, last.Err()); last.Kind == work.KindRecv {
			if n--; last.Length != length {
				t.Errorf("received %d bytes, want %d", last.Length, length)
			}
		}
	}
	return last
}

func TestRdmaServer(t *testing.T) {
	ctx := start(t)
	e, p := meet(ctx, t, "rdma_server -s "+ipv4.String(), true, 1)
	send(t, e.qp, work.Send{Inline: make([]byte, 16)})
	e.receive(ctx, t, 1, 16)
	WantError(t, ended(ctx, t, e.conn), rdmacm.ErrDisconnected)
	p.succeeds(t, "rdma_server: end 0")
}

func TestRdmaClient(t *testing.T) {
	ctx := start(t)
	e, p := meet(ctx, t, "rdma_client -s "+ipv6.String(), false, 1)
	// With no parameters, librdmacm asks for all that the device has.
	if want := (negotiation.Agreement{ResponderResources: maxDepth()}); e.conn.Agreed != want {
		t.Errorf("agreed %+v", e.conn.Agreed)
	}
	e.receive(ctx, t, 1, 16)
	send(t, e.qp, work.Send{Inline: make([]byte, 16)})
	WantError(t, ended(ctx, t, e.conn), rdmacm.ErrDisconnected)
	p.succeeds(t, "rdma_client: end 0")
}

// Unless told otherwise, ucmatose, udaddy and mckey send this many messages of this size.
const (
	messages    = 10
	messageSize = 100
)

func (s *side) burst(t *testing.T, qp *uverbs.QP, request work.Send) {
	t.Helper()
	request.SGL = []work.SGE{s.mr.Slice(8192, messageSize)}
	for range messages {
		send(t, qp, request)
	}
}

func TestUcmatose(t *testing.T) {
	rdmatest.Slow(t)
	ctx := start(t)
	t.Run("server", func(t *testing.T) {
		e, p := meet(ctx, t, "ucmatose -b "+ipv4.String(), true, messages)
		e.receive(ctx, t, messages, messageSize)
		e.burst(t, e.qp, work.Send{})
		WantError(t, ended(ctx, t, e.conn), rdmacm.ErrDisconnected)
		p.succeeds(t, "data transfers complete", "return status 0")
	})
	t.Run("client", func(t *testing.T) {
		e, p := meet(ctx, t, "ucmatose -s "+ipv4.String()+" -t 104", false, messages)
		if !infiniBand && e.conn.Path.TClass != 104 { // There the subnet manager chooses.
			t.Errorf("the path is %+v", e.conn.Path)
		}
		e.burst(t, e.qp, work.Send{})
		e.receive(ctx, t, messages, messageSize)
		Check(t, e.conn.Disconnect(ctx))
		p.succeeds(t, "data transfers complete", "return status 0")
	})
}

var datagrams = &rdmacm.RouteConfig{Transport: uverbs.UD}

func (s *side) datagramQP(t *testing.T, receives int) *uverbs.QP {
	t.Helper()
	qp := s.qp(t, uverbs.QPConfig{Transport: uverbs.UD, QKey: rdmacm.DatagramQKey})
	s.post(t, qp, receives)
	Check(t, qp.Activate())
	return qp
}

func (s *side) dest(t *testing.T, service rdmacm.Service) work.Dest {
	t.Helper()
	ah, err := s.pd.NewAH(service.Address)
	Check(t, err)
	return ah.Dest(service.QP, service.QKey)
}

func TestUdaddy(t *testing.T) {
	rdmatest.Slow(t)
	ctx := start(t)
	t.Run("server", func(t *testing.T) {
		s := newSide(t, local.Device)
		qp, p := s.datagramQP(t, messages), peerServer(ctx, t, "udaddy -b "+ipv4.String())
		service, err := resolve(ctx, t, at(ipv4, 7174), datagrams).Lookup(ctx, nil)
		Check(t, err)
		s.burst(t, qp, work.Send{Op: work.SendImm, Imm: uint32(qp.Number()), To: s.dest(t, *service)})
		if c := s.receive(ctx, t, messages, work.GRHSize+messageSize); c.SourceQP != service.QP {
			t.Errorf("QP %d answered, and the service is %+v", c.SourceQP, service)
		}
		p.succeeds(t, "data transfers complete", "return status 0")
	})
	t.Run("client", func(t *testing.T) {
		s := newSide(t, local.Device)
		qp, ln := s.datagramQP(t, messages), listen(t, at(ipv4, 7174), &rdmacm.ListenConfig{Transport: uverbs.UD})
		p := peer(ctx, t, "udaddy -s "+ipv4.String())
		Check(t, next(ctx, t, ln).Answer(qp, nil))
		c := s.receive(ctx, t, messages, work.GRHSize+messageSize)
		sender, err := qp.ReplyAddress(&c, s.mr.Bytes())
		Check(t, err)
		s.burst(t, qp, work.Send{To: s.dest(t, rdmacm.Service{Address: sender, QP: c.SourceQP, QKey: rdmacm.DatagramQKey})})
		p.succeeds(t, "data transfers complete", "return status 0")
	})
}

func TestLookup(t *testing.T) {
	ctx := start(t)
	s := newSide(t, local.Device)
	qp, ln := s.datagramQP(t, 1), listen(t, ":0", &rdmacm.ListenConfig{Transport: uverbs.UD})
	lookup := func(port uint16, data []byte) func() (*rdmacm.Service, error) {
		route := resolve(ctx, t, at(ipv6, port), datagrams)
		return rdmatest.Background(func() (*rdmacm.Service, error) { return route.Lookup(ctx, data) })
	}
	port := ln.Addr().Port

	answered := lookup(port, []byte("who"))
	req := next(ctx, t, ln)
	Check(t, req.Answer(qp, []byte("me")))
	service, err := answered()
	Check(t, err)
	if !bytes.Equal(req.PrivateData, padded("who", 180)) || !bytes.Equal(service.PrivateData, padded("me", 136)) ||
		req.Device != local.Device || service.QP != qp.Number() || service.QKey != rdmacm.DatagramQKey {
		t.Errorf("the request is %+v, and the service %+v", req, service)
	}
	wantAddress(t, service.Address, local, ipv6)
	send(t, qp, work.Send{Inline: []byte("hi"), To: s.dest(t, *service)})
	s.receive(ctx, t, 1, work.GRHSize+2)

	answered = lookup(port, nil)
	WantError(t, next(ctx, t, ln).Answer(s.qp(t, uverbs.QPConfig{Transport: uverbs.UD}), nil), uverbs.ErrInvalid, "DatagramQKey")
	_, err = answered()
	_ = wantRejection(t, err, cm.ReasonConsumer)

	answered = lookup(port, nil)
	wantLimit(t, next(ctx, t, ln).Answer(qp, make([]byte, 137)), 137, 136)
	_, err = answered()
	_ = wantRejection(t, err, cm.ReasonConsumer)

	_, err = lookup(port, make([]byte, 181))()
	wantLimit(t, err, 181, 180)
	_, err = lookup(9, nil)()
	_ = wantRejection(t, err, cm.ReasonInvalidServiceID, "nothing listens")
	_, err = resolve(ctx, t, at(ipv6, port), nil).Lookup(ctx, nil)
	WantError(t, err, uverbs.ErrInvalid, "Transport is UD, not RC")
}

const group = "239.1.2.3"

func joinGroup(ctx context.Context, t *testing.T, source netip.Addr, qp *uverbs.QP, config *rdmacm.JoinConfig) *rdmacm.Membership {
	t.Helper()
	route := resolve(ctx, t, group+":0", &rdmacm.RouteConfig{Transport: uverbs.UD, Source: rdmacm.Addr{IP: source}})
	m, err := route.Join(ctx, qp, config)
	Check(t, err)
	t.Cleanup(func() { Check(t, m.Close()) })
	return m
}

func TestMckey(t *testing.T) {
	rdmatest.Slow(t)
	ctx := start(t)
	s := newSide(t, local.Device)
	joined := func() bool {
		return strings.Contains(rdmatest.Run(t, "ip", "maddress", "show", "dev", local.Link), group)
	}

	qp := s.datagramQP(t, messages)
	m := joinGroup(ctx, t, ipv4, qp, nil)
	Check(t, joinGroup(ctx, t, ipv4, qp, nil).Close()) // The end of a second membership must not deafen the first.
	// It exits without waiting for its sends, and on a busy machine before any has left. So it is
	// given many more than are needed, and run again for as long as some are missing.
	command := "mckey -s -o -C 1000 -m " + group + " -b " + ipv4.String()
	peer(ctx, t, command).succeeds(t, "return status 0")
	missing, arrived := context.WithCancel(ctx)
	defer arrived()
	repeats := make(chan error, 1)
	go func() {
		var err error
		for err == nil && missing.Err() == nil {
			select {
			case <-time.After(time.Second):
				err = exec.CommandContext(ctx, "sh", "-c", command).Run()
			case <-missing.Done():
			}
		}
		repeats <- err
	}()
	s.receive(ctx, t, messages, work.GRHSize+messageSize)
	arrived()
	Check(t, <-repeats)
	if Check(t, m.Err()); joined() == infiniBand { // There the subnet manager is told instead.
		t.Errorf("the interface is in the group: %t", joined())
	}
	Check(t, m.Close())
	<-m.Done()
	WantError(t, m.Err(), uverbs.ErrClosed)
	WantError(t, qp.Detach(uverbs.MulticastGroup{GID: m.Address.GID, LID: m.Address.LID}), uverbs.ErrInvalid, "not attached")
	eventually(t, "the interface leaves the group", func() bool { return !joined() })

	m = joinGroup(ctx, t, ipv4, qp, &rdmacm.JoinConfig{SendOnly: true})
	if joined() {
		t.Error("a sender is in the group")
	}
	receiver := spawn(ctx, t, "stdbuf", "-oL", "mckey", "-m", group, "-b", ipv4.String())
	receiver.says(t, "receiving data transfers")
	s.burst(t, qp, work.Send{To: s.dest(t, m.Service)})
	receiver.succeeds(t, "data transfers complete", "return status 0")
}

func TestJoinErrors(t *testing.T) {
	ctx := start(t)
	qp := newSide(t, local.Device).datagramQP(t, 0)
	if !infiniBand {
		_, err := resolve(ctx, t, "[ff0e::1]:0", &rdmacm.RouteConfig{Transport: uverbs.UD, Source: rdmacm.Addr{IP: ipv6}}).Join(ctx, qp, nil)
		WantError(t, err, errors.ErrUnsupported, "only IPv4")
	}
	_, err := resolve(ctx, t, at(ipv4, 0), datagrams).Join(ctx, qp, nil)
	WantError(t, err, uverbs.ErrInvalid, "not a multicast address")
}

func TestFaultyReplyIsRejected(t *testing.T) {
	rdmatest.Slow(t)
	ctx := start(t)
	server := rdmatest.CProgram(t, "fixed_reply")
	p := spawn(ctx, t, server, ipv4.String(), "7471", "4", "16", "16", "2")
	p.says(t, "listening")

	qp := newSide(t, local.Device).qp(t, uverbs.QPConfig{InitiatorDepth: 4, ResponderResources: 2})
	_, err := resolve(ctx, t, at(ipv4, 7471), nil).Connect(ctx, qp, nil)
	want := negotiation.ReplyError{
		Request: negotiation.Offer{InitiatorDepth: 4, ResponderResources: 2}, Reply: negotiation.Offer{InitiatorDepth: 16, ResponderResources: 4},
	}
	if got, ok := errors.AsType[*negotiation.ReplyError](err); !ok || *got != want {
		t.Fatalf("a greedy reply gave %v", err)
	}
	wantState(t, qp, uverbs.StateInit)
	p.says(t, "RDMA_CM_EVENT_REJECTED 28: the reply's initiator depth, 16, exceeds the request's responder resources, 2\n")

	// A reply that serves more than was asked for is taken, but not taken up.
	conn, err := resolve(ctx, t, at(ipv4, 7471), nil).Connect(ctx, qp, nil)
	Check(t, err)
	defer conn.Close()
	if want := (negotiation.Agreement{InitiatorDepth: 4, ResponderResources: 2}); conn.Agreed != want || qp.ReadDepths() != want {
		t.Errorf("agreed %+v, with %+v in effect", conn.Agreed, qp.ReadDepths())
	}
	p.succeeds(t, "asked to serve 4, may issue 2", "RDMA_CM_EVENT_ESTABLISHED 0")
}
