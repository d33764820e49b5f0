//go:build linux

package rdmacm_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"syscall"
	"testing"

	. "github.com/goverbs/goverbs/internal/testutil/errtest"
	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
	"github.com/goverbs/goverbs/rdmacm"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

// roleEnv makes the test binary a server, because a process cannot take its privileges back.
const roleEnv = "GOVERBS_TEST_ROLE"

func TestMain(m *testing.M) {
	serve := map[string]func() error{"unprivileged": serveUnprivileged, "jailed": serveJailed}[os.Getenv(roleEnv)]
	if serve == nil {
		m.Run()
	} else if err := serve(); err != nil {
		fmt.Println(err)
		os.Exit(1)
	}
}

func spawnRole(ctx context.Context, t *testing.T, role string, args ...string) *process {
	self, err := os.Executable()
	Check(t, err)
	t.Setenv(roleEnv, role)
	p := spawn(ctx, t, self, args...)
	p.says(t, "listening")
	return p
}

const nobody = 65534

const unprivilegedClients = 12

// serveUnprivileged greets clients on a privileged port. It changes its groups after the first, its
// group after the third, while requests keep coming, and its user after the fifth.
func serveUnprivileged() error {
	drops := map[int]func() error{
		0: func() error { return syscall.Setgroups(nil) },
		2: func() error { return syscall.Setgid(nobody) },
		4: func() error { return syscall.Setuid(nobody) },
	}
	ctx := context.Background()
	dev, err := uverbs.Open(local.Device)
	if err != nil {
		return err
	}
	pd, pdErr := dev.NewPD()
	cq, cqErr := dev.NewCQ(uverbs.CQConfig{})
	// The kernel holds requests back while it moves a listener on one address, but not a wildcard one.
	// So that has the last client, who comes after the moves.
	bound, boundErr := rdmacm.Listen(at(ipv4, 700), nil)
	wildcard, err := rdmacm.Listen(":702", nil)
	if err := errors.Join(pdErr, cqErr, boundErr, err); err != nil {
		return err
	}
	fmt.Println("listening")
	var conns []*rdmacm.Conn
	for i := range unprivilegedClients {
		ln := bound
		if i == unprivilegedClients-1 {
			ln = wildcard
		}
		req, err := ln.Next(ctx)
		if err != nil {
			return err
		}
		qp, err := pd.NewQP(uverbs.QPConfig{SendCQ: cq, MaxInline: 16})
		if err != nil {
			return err
		}
		conn, err := req.Accept(ctx, qp, nil)
		if err != nil {
			return err
		}
		conns = append(conns, conn)
		if _, err := qp.PostSend([]work.Send{{Inline: fmt.Append(nil, os.Getuid())}}); err != nil {
			return err
		}
		if drop := drops[i]; drop != nil {
			if err := drop(); err != nil {
				return err
			}
			fmt.Println("dropped", i)
		}
	}
	_, err = rdmacm.Listen(":701", nil)
	fmt.Println(err)
	for _, conn := range conns {
		<-conn.Done()
		if err := errors.Join(conn.Close(), conn.Err()); !errors.Is(err, rdmacm.ErrDisconnected) {
			return err
		}
	}
	return errors.Join(bound.Close(), wildcard.Close())
}

func TestListenerOutlivesPrivileges(t *testing.T) {
	rdmatest.Slow(t)
	ctx := start(t)
	p := spawnRole(ctx, t, "unprivileged")
	s := newSide(t, local.Device)
	var conns []*rdmacm.Conn
	// call connects n clients at once, and returns the user that the last greeting came from.
	call := func(n int, port uint16) string {
		var pending []func() (*rdmacm.Conn, error)
		for range n {
			qp := s.qp(t, uverbs.QPConfig{})
			s.post(t, qp, 1)
			pending = append(pending, connecting(ctx, resolve(ctx, t, at(ipv4, port), nil), qp, nil))
		}
		for _, connected := range pending {
			conn, err := connected()
			Check(t, err)
			conns = append(conns, conn)
			t.Cleanup(func() { Check(t, conn.Close()) })
		}
		return string(s.mr.Bytes()[:s.complete(ctx, t, n).Length])
	}
	if user := call(1, 700); user != "0" {
		t.Errorf("the first greeting is from %q", user)
	}
	// The next request is the first thing to find the old file useless.
	p.says(t, "dropped 0")
	call(unprivilegedClients-2, 700)
	if user := call(1, 702); user != "65534" {
		t.Errorf("the last greeting is from %q", user)
	}
	for _, conn := range conns {
		Check(t, conn.Err())
		Check(t, conn.Disconnect(ctx))
	}
	p.succeeds(t, "permission denied: a port below 1024 needs CAP_NET_BIND_SERVICE")
}

// serveJailed drops its privileges in a root that has no device node.
func serveJailed() error {
	ln, err := rdmacm.Listen(":700", nil)
	if err := errors.Join(err, syscall.Chroot(os.Args[1]), syscall.Setuid(nobody)); err != nil {
		return err
	}
	fmt.Println("listening")
	_, err = ln.Next(context.Background())
	fmt.Println(err)
	return ln.Close()
}

func TestListenerThatCannotReopen(t *testing.T) {
	ctx := start(t)
	p := spawnRole(ctx, t, "jailed", t.TempDir())
	qp := newSide(t, local.Device).qp(t, uverbs.QPConfig{})
	WantError(t, closing(resolve(ctx, t, at(ipv4, 700), nil).Connect(ctx, qp, nil)), syscall.ECONNREFUSED)
	p.succeeds(t, "credentials changed", "open /dev/infiniband/rdma_cm")
}
