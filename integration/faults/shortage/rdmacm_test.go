//go:build linux

package shortage

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"regexp"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"syscall"
	"time"

	. "github.com/goverbs/goverbs/internal/testutil/errtest"
	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
	"github.com/goverbs/goverbs/rdmacm"
	"github.com/goverbs/goverbs/rdmacm/rsocket"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

// expireDeviceList waits until rdmacm's cached list of devices has expired, so that the next call reads it again.
func expireDeviceList() { time.Sleep(110 * time.Millisecond) }

func (s *sweeper) listen(address string, config *rdmacm.ListenConfig) (l *rdmacm.Listener) {
	s.sweep("Listen on "+address, func(underLimit limiter) error {
		expireDeviceList()
		return underLimit(func() (err error) {
			l, err = rdmacm.Listen(address, config)
			return err
		})
	})
	return keep(s, l)
}

func (s *sweeper) resolve(address string, config *rdmacm.RouteConfig) (r *rdmacm.Route) {
	s.sweep("Resolve "+address, func(underLimit limiter) error {
		expireDeviceList()
		return underLimit(func() (err error) {
			r, err = rdmacm.Resolve(s.ctx, address, config)
			return err
		})
	})
	if r.Device != own.Device {
		s.Errorf("the route to %s is through %q", address, r.Device)
	}
	return keep(s, r)
}

// nextRequest sweeps Next. A request that it fails to take must wait for a later call.
func nextRequest[T any](s *sweeper, l *rdmacm.Listener, config *rdmacm.RouteConfig, call func(*rdmacm.Route) (T, error),
) (request *rdmacm.Request, outcome func() (T, error)) {
	route := Must(rdmacm.ResolveAddr(s.ctx, l.Addr(), config))
	// A count would not do, since the IDs of ended connections go by themselves.
	ids := func() []string {
		return regexp.MustCompile(`cm-idn \d+`).FindAllString(rdmatest.Run(s, "rdma", "resource", "show", "cm_id"), -1)
	}
	before := ids()
	isNew := func(id string) bool { return !slices.Contains(before, id) }
	outcome = rdmatest.Background(func() (T, error) { return call(route) })
	for !slices.ContainsFunc(ids(), isNew) && s.ctx.Err() == nil {
		time.Sleep(time.Millisecond)
	}
	s.sweep("Next", func(underLimit limiter) error {
		expireDeviceList()
		return underLimit(func() (err error) {
			request, err = l.Next(s.ctx)
			return err
		})
	})
	return request, outcome
}

func connections(s *sweeper) {
	Check(s.T, s.listen(":0", nil).Close())
	Check(s.T, s.resolve(own.Addr.String()+":7", nil).Close())
	if onRoCE {
		linkLocal := Must(uverbs.Open(own.Device))
		address := net.JoinHostPort(Must(linkLocal.GID(1, 0)).Addr.WithZone(own.Link).String(), "0")
		Check(s.T, linkLocal.Close())
		s.listen(address, nil)
	}

	r, l := s.newRig(), s.listen(anyPort, nil)
	newQP := func() *uverbs.QP { return Must(r.pd.NewQP(uverbs.QPConfig{SendCQ: r.cq})) }
	client, server := newQP(), newQP()
	request, connected := nextRequest(s, l, nil, func(route *rdmacm.Route) (*rdmacm.Conn, error) { return route.Connect(s.ctx, client, nil) })
	create(s, "Accept", func() (*rdmacm.Conn, error) { return request.Accept(s.ctx, server, nil) })
	conn := keep(s, Must(connected()))
	s.do("the first message", func() error { return r.transfer(client, work.Dest{}, server.PostRecv) })
	s.do("Disconnect", func() error { return conn.Disconnect(s.ctx) })

	// With an ACKTimeout, Connect makes its route again. Either side may be the first to run short.
	s.sweep("Connect", func(underLimit limiter) error {
		client, server = newQP(), newQP()
		route := Must(rdmacm.ResolveAddr(s.ctx, l.Addr(), nil))
		ctx, giveUp := context.WithCancel(s.ctx)
		defer giveUp()
		limited, lift := context.WithCancel(s.ctx)
		defer lift()
		accepted := rdmatest.Background(func() (*rdmacm.Conn, error) {
			request, err := l.Next(ctx)
			// The request waits, and a short list of devices is all that it needs. The client may have got
			// by with no file at all, on a list that has since grown old, so the limit must not last for ever.
			for tries := 0; errors.Is(err, syscall.EMFILE); tries++ {
				if tries == 100 {
					lift()
				}
				time.Sleep(time.Millisecond)
				request, err = l.Next(ctx)
			}
			if err != nil {
				return nil, err
			}
			return request.Accept(ctx, server, nil)
		})
		expireDeviceList()
		var connected func() (*rdmacm.Conn, error)
		_ = underLimit(func() error {
			connected = rdmatest.Background(func() (*rdmacm.Conn, error) {
				defer lift()
				return route.Connect(s.ctx, client, &rdmacm.Params{ACKTimeout: time.Second})
			})
			<-limited.Done()
			return nil
		})
		conn, err := connected()
		switch {
		case err == nil:
			keep(s, conn)
			keep(s, Must(accepted()))
			return nil
		case errors.Is(err, syscall.ECONNREFUSED):
			_, err = accepted()
		default:
			giveUp()
			if _, acceptErr := accepted(); !errors.Is(acceptErr, context.Canceled) {
				s.Errorf("Connect gave %q, and its peer got %v", err, acceptErr)
			}
		}
		Check(s.T, errors.Join(client.Close(), server.Close()))
		return err
	})
	Check(s.T, r.transfer(server, work.Dest{}, client.PostRecv))
}

func datagrams(s *sweeper) {
	r, l := s.newRig(), s.listen(anyPort, &rdmacm.ListenConfig{Transport: uverbs.UD})
	qp := Must(r.pd.NewQP(uverbs.QPConfig{Transport: uverbs.UD, SendCQ: r.cq, QKey: rdmacm.DatagramQKey}))
	Check(s.T, qp.Activate())
	config := &rdmacm.RouteConfig{Transport: uverbs.UD, Source: rdmacm.Addr{IP: own.Addr}}
	request, answered := nextRequest(s, l, config, func(route *rdmacm.Route) (*rdmacm.Service, error) { return route.Lookup(s.ctx, nil) })
	s.do("Answer", func() error { return request.Answer(qp, nil) })
	service := Must(answered())
	ah := create(s, "NewAH", func() (*uverbs.AH, error) { return r.pd.NewAH(service.Address) })
	s.do("the first datagram", func() error { return r.transfer(qp, ah.Dest(service.QP, service.QKey), qp.PostRecv) })

	route := s.resolve("239.1.2.3:0", config)
	group := create(s, "Join", func() (*rdmacm.Membership, error) { return route.Join(s.ctx, qp, nil) })
	create(s, "NewAH for a group", func() (*uverbs.AH, error) { return r.pd.NewAH(group.Address) })
}

func sockets(s *sweeper) {
	config := rsocket.Config{SendBuffer: 4096, RecvBuffer: 4096 << s.IntN(2)}
	listen := func() (*rsocket.Listener, error) { return (&rsocket.ListenConfig{Config: config}).Listen(anyPort) }
	create(s, "rsocket's Listen", listen)
	var client, server *rsocket.Conn
	serverWaits, stacks := 0, make([]byte, 256<<10)
	// One limit covers both sides. A side that waits for room must go on once the limit is lifted.
	dial := func(underLimit limiter) error {
		l := Must(listen())
		var returned atomic.Bool
		var dialled func() (*rsocket.Conn, error)
		waited := underLimit(func() error {
			dialled = rdmatest.Background(func() (*rsocket.Conn, error) {
				defer returned.Store(true)
				return (&rsocket.Dialer{Config: config}).Dial(s.ctx, l.Addr().String())
			})
			for ; !returned.Load(); time.Sleep(20 * time.Millisecond) {
				for stack := range strings.SplitSeq(string(stacks[:runtime.Stack(stacks, true)]), "\n\n") {
					if strings.Contains(stack, "(*backoff).pause") {
						serverWaits += min(strings.Count(stack, "(*acceptor)"), 1)
						return errWaited
					}
				}
			}
			return nil
		})
		var err error
		if client, err = dialled(); err != nil {
			if waited != nil {
				s.Errorf("Dial gave %v after a shortage had ended", err)
			}
			return errors.Join(err, l.Close())
		}
		if server = Must(l.AcceptConn()); waited != nil {
			Check(s.T, errors.Join(client.Close(), server.Close(), l.Close()))
		} else {
			keep(s, l)
		}
		return waited
	}
	// The two sides share one open device. And the last file that the server needs may be one that
	// the client needs first, for a moment, if its list of the devices has just grown old.
	mustWait := s.words != "hca_handle"
	for n := 1; n <= 2 || mustWait && serverWaits == 0 && n <= 30; n++ {
		s.sweep("Dial and Accept of connection "+strconv.Itoa(n), dial)
		keep(s, client)
		keep(s, server)
		s.notLeaked["goroutines"] += 2 // One watches each end, once that is idle.
	}
	if mustWait && serverWaits == 0 {
		s.Error("the server never ran short")
	}
	s.do("a transfer", func() error {
		data := s.randomBytes(20000)
		written := rdmatest.Background(func() (int, error) {
			n, err := client.Write(data)
			return n, errors.Join(err, client.CloseWrite())
		})
		got, err := io.ReadAll(server)
		if _, writeErr := written(); err != nil || writeErr != nil || !bytes.Equal(got, data) {
			return fmt.Errorf("%d bytes of %d arrived, or they changed: %w", len(got), len(data), errors.Join(err, writeErr))
		}
		return nil
	})
}
