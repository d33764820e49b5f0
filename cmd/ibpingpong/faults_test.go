package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/goverbs/goverbs/cmd/internal/cmdtest"
	. "github.com/goverbs/goverbs/internal/testutil/errtest"
	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

// Each run is a server's, which would wait for ever if it got as far as listening.
func TestFlagsThatTheDeviceCannotMeet(t *testing.T) {
	rdmatest.Slow(t)
	end := rdmatest.NeedRC(t)
	us := ours(t)
	us.run(t, "-d absent0").Fails(1, "absent0: no such RDMA device", "those present: "+end.Device)
	us.run(t, "-g 7").Fails(1, "no GID at index 7", cmdtest.GID(t, end.Device, end.Addr).String())
	us.run(t, "-R -i 2").Fails(1, "no port 2", "choose")
	us.run(t, "--transport ud -s 4097").Fails(1, "4097", "use -s 4096")
	us.run(t, "--transport srd").Fails(1, end.Device+" has no SRD", "--transport rc, uc or ud")
	us.run(t, "-m 1000").Fails(2, `bad value "1000"`, "1024")
	limit := decodeReport(t, loopback(t, "--json -e -n 1 --inline max")).MaxInline
	us.run(t, fmt.Sprint("--inline ", limit+1)).Fails(1, fmt.Sprint(limit+1), fmt.Sprint(limit))
	if rdmatest.On(rdmatest.SoftRoCE) {
		us.run(t, "-t").Fails(1, "rxe0 does not stamp", "leave out -t")
	}
}

func TestUnusableDevice(t *testing.T) {
	rdmatest.Slow(t)
	end := rdmatest.NeedDevice(t)
	us := ours(t)
	t.Run("no provider", func(t *testing.T) {
		rdmatest.LoadModule(t, "fakeib")
		us.run(t, "-d fakeib0").Fails(1, "no provider for its driver", "use a device driven by", "rxe")
		us.run(t, "--loopback -e -n 1").Succeeds() // fakeib0 sorts first, and is passed over
	})
	t.Run("no permission", func(t *testing.T) {
		cmdtest.Change(t, "chmod 600 /dev/infiniband/uverbs*", "chmod 666 /dev/infiniband/uverbs*")
		cmdtest.RunAsNobody(t, us.path).Fails(1, "/dev/infiniband/uverbs0: permission denied", "give this user")
	})
	t.Run("port down", func(t *testing.T) {
		device, advice := end.Device, "ip link set"
		if rdmatest.NeedRC(t); rdmatest.On(rdmatest.SoftRoCE) {
			device = "rxe9"
			cmdtest.AddDevice(t, device)
		} else {
			rdmatest.Control(t, end).Down()
		}
		if rdmatest.On(rdmatest.MLX5) {
			advice = "cable"
		}
		us.run(t, "-d "+device).Fails(1, "port 1 is down", advice)
		us.run(t, "-g 0 -d "+device).Fails(1, "port 1 is down", advice)
		if r := decodeReport(t, loopback(t, "--json -e -n 1")); r.Device == device {
			t.Errorf("the default was %s", device)
		}
	})
	t.Run("no device, then no RDMA", func(t *testing.T) {
		rdmatest.NeedSoftRoCE(t) // It takes every device away.
		cmdtest.RemoveDevice(t)
		us.run(t, "").Fails(1, "there is no RDMA device", "rdma link add")
		cmdtest.Unload(t, "ib_core")
		us.run(t, "").Fails(1, "kernel has no RDMA support", "modprobe")
		us.run(t, here()).Fails(1, "kernel has no RDMA support", "modprobe")
	})
}

func listen(t *testing.T) *net.TCPListener {
	t.Helper()
	listener, err := net.ListenTCP("tcp", net.TCPAddrFromAddrPort(netip.AddrPortFrom(rdmatest.Device().Addr, defaultPort)))
	Check(t, err)
	t.Cleanup(func() { listener.Close() })
	Check(t, listener.SetDeadline(time.Now().Add(cmdtest.Timeout)))
	return listener
}

func TestBadPeer(t *testing.T) {
	rdmatest.Slow(t)
	rdmatest.NeedRC(t)
	us := ours(t)
	noAddress := []string{"sent no GID", "run the peer with -g"}
	if rdmatest.On(rdmatest.MLX5) {
		noAddress = []string{"is on InfiniBand", "has no LID"}
	}
	for _, c := range []struct {
		name, flags, says string
		want              []string
	}{
		{"malformed", "", strings.Repeat("x\n", recordSize/2), []string{"malformed address", "check that it is"}},
		{"hangs up", "", "0000:00", []string{"hung up after 7 of the 52 bytes", "see what it printed"}},
		{"no address", "", string(address{QP: 17}.appendRecord(nil)), noAddress},
		{"silent", "--timeout 500ms", "", []string{"sent 0 of the 52 bytes", "check that it is"}},
	} {
		say := func(t *testing.T, conn net.Conn, p *cmdtest.Process) {
			defer conn.Close()
			if c.says != "" {
				_, err := io.WriteString(conn, c.says)
				Check(t, errors.Join(err, conn.(*net.TCPConn).CloseWrite()))
			}
			p.Wait().Fails(1, c.want...)
		}
		t.Run(c.name+" client", func(t *testing.T) {
			server := us.serve(t, c.flags)
			conn, err := net.Dial("tcp", net.JoinHostPort(here(), fmt.Sprint(defaultPort)))
			Check(t, err)
			say(t, conn, server)
		})
		if c.flags != "" {
			continue // A short limit would also apply to connecting.
		}
		t.Run(c.name+" server", func(t *testing.T) {
			listener := listen(t)
			client := us.start(t, here())
			conn, err := listener.Accept()
			Check(t, err)
			say(t, conn, client)
		})
	}
	us.run(t, here()).Fails(1, "connection refused", "start the server first")
	server := us.serve(t, "")
	server.Signal(os.Interrupt)
	server.Wait().Fails(130, "interrupt")
}

// A puppet is a server in the test's own process, which echoes as it is told to.
type puppet struct {
	*side
	x      exchange
	client *cmdtest.Process
}

// newPuppet starts a client and connects to it.
func newPuppet(t *testing.T, clientArgs string) *puppet {
	t.Helper()
	o, err := parseOptions(strings.Fields("-e -s 10000 --timeout 1m"), io.Discard)
	Check(t, err)
	s := newSide(o)
	t.Cleanup(s.Close)
	Check(t, s.Open(netip.Addr{}))
	listener := listen(t)
	p := &puppet{side: s, client: ours(t).start(t, "-s 10000 "+clientArgs+" "+here())}
	conn, err := listener.Accept()
	Check(t, errors.Join(err, listener.Close()))
	t.Cleanup(func() { conn.Close() })
	p.x = exchange{o, conn}
	remote, err := p.x.receiveAddresses(t.Context())
	Check(t, err)
	Check(t, errors.Join(s.connect(remote), p.x.sendAddresses(t.Context(), s.local), p.x.expect(t.Context(), done)))
	return p
}

// await returns the next completion of a kind.
func (p *puppet) await(t *testing.T, kind work.Kind) *work.Completion {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), cmdtest.Timeout)
	defer cancel()
	for c := make([]work.Completion, 1); ; {
		_, err := p.cq.Wait(ctx, c)
		Check(t, errors.Join(err, c[0].Err()))
		if c[0].Kind == kind {
			return &c[0]
		}
	}
}

func (p *puppet) send(t *testing.T) {
	t.Helper()
	_, err := p.QPs[0].PostSend([]work.Send{{SGL: []work.SGE{p.inbox.mr.Slice(0, p.size)}}})
	Check(t, err)
}

// echo answers n messages, each after tamper has seen it.
func (p *puppet) echo(t *testing.T, n int, tamper func(i int, message []byte)) {
	t.Helper()
	for i := range n {
		p.await(t, work.KindRecv)
		tamper(i, p.inbox.mr.Bytes())
		p.send(t)
	}
}

func untouched(int, []byte) {}

func TestBadEchoIsCaught(t *testing.T) {
	rdmatest.SlowOn(t, rdmatest.MLX5RoCE)
	rdmatest.NeedRC(t)
	t.Run("one bit", func(t *testing.T) {
		p := newPuppet(t, "-ec")
		p.echo(t, 4, func(i int, message []byte) {
			if i == 3 {
				message[9001] ^= 0x10
			}
		})
		p.client.Wait().Fails(1, "after 3 of 1000 exchanges", "differs at byte 9001", "1 of 10000 bytes")
	})
	t.Run("stale", func(t *testing.T) {
		p := newPuppet(t, "-ec")
		var first []byte
		p.echo(t, 2, func(i int, message []byte) {
			if i == 0 {
				first = bytes.Clone(message)
			}
			copy(message, first)
		})
		p.client.Wait().Fails(1, "after 1 of 1000 exchanges", "the echo differs")
	})
	t.Run("at the server", func(t *testing.T) {
		server := ours(t).serve(t, "-ec")
		gid := cmdtest.GID(t, rdmatest.Device().Device, rdmatest.Device().Addr)
		cTool(t, "rc").start(t, fmt.Sprintf("-e -d %s -g %d %s", rdmatest.Device().Device, gid.Index, here())) // Without -c it sends no zeros.
		server.Wait().Fails(1, "invalid data in page 0", "-c too")
	})
}

func TestTimeout(t *testing.T) {
	rdmatest.SlowOn(t, rdmatest.MLX5RoCE)
	rdmatest.NeedRC(t)
	source := cmdtest.GID(t, rdmatest.Device().Device, rdmatest.Device().Addr)
	var clients []*cmdtest.Process
	for _, flags := range []string{"-e", ""} {
		p := newPuppet(t, flags+" --timeout 3s")
		p.echo(t, 2, untouched)
		clients = append(clients, p.client)
	}
	for _, client := range clients {
		client.Wait().Fails(1, "after 2 of 1000 exchanges", "no progress for 3s", source.String())
	}
}

// The puppet acts as if the client's last acknowledgement had been lost: it sends that message again.
func TestStaysForLastAcknowledgement(t *testing.T) {
	rdmatest.SlowOn(t, rdmatest.MLX5RoCE)
	rdmatest.NeedRC(t)
	p := newPuppet(t, "-e -n 1")
	p.echo(t, 1, untouched)
	Check(t, p.x.expect(t.Context(), finished))

	qp := p.QPs[0]
	attr, err := qp.Query()
	Check(t, errors.Join(err, qp.Modify(uverbs.QPAttr{State: uverbs.StateReset}, uverbs.AttrState)))
	for n := 1; n > 0; {
		n, err = p.cq.Poll(make([]work.Completion, 64))
		Check(t, err)
	}
	attr.SendPSN = p.local[0].PSN
	for _, step := range []struct {
		state uverbs.QPState
		mask  uverbs.QPAttrMask
	}{
		{uverbs.StateInit, uverbs.AttrPort | uverbs.AttrPKeyIndex | uverbs.AttrAccess},
		{uverbs.StateRTR, uverbs.AttrAddress | uverbs.AttrPathMTU | uverbs.AttrDestQP | uverbs.AttrRecvPSN | uverbs.AttrResponderResources | uverbs.AttrMinRNRTimer},
		{uverbs.StateRTS, uverbs.AttrSendPSN | uverbs.AttrACKTimeout | uverbs.AttrRetries | uverbs.AttrRNRRetries | uverbs.AttrInitiatorDepth},
	} {
		attr.State = step.state
		Check(t, qp.Modify(attr, uverbs.AttrState|step.mask))
	}
	p.send(t)
	p.await(t, work.KindSend)

	Check(t, p.x.write(t.Context(), []byte(finished)))
	p.client.Wait().Succeeds()
}
