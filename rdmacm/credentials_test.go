//go:build linux

package rdmacm_test

import (
	"fmt"
	"io/fs"
	"os"
	"syscall"
	"testing"

	. "github.com/goverbs/goverbs/internal/testutil/errtest"
	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
	"github.com/goverbs/goverbs/rdmacm"
	"github.com/goverbs/goverbs/uverbs"
)

// Any change of credentials makes the kernel refuse the file that holds every ID, even if the process stays root.
func TestEverythingSurvivesChangesOfCredentials(t *testing.T) {
	rdmatest.Slow(t)
	ctx := start(t)
	if !rdmatest.InChild(t) {
		return
	}
	ln := listen(t, at(ipv4, 0), nil)
	s := newSide(t, local.Device)
	var clients, servers []*end
	for group := range 3 {
		// One route is unused and one request unanswered when the change comes.
		route := resolve(ctx, t, ln.Addr().String(), nil)
		early, late := &end{side: s, qp: s.qp(t, uverbs.QPConfig{})}, &end{side: newSide(t, local.Device)}
		connected := connecting(ctx, resolve(ctx, t, ln.Addr().String(), nil), early.qp, nil)
		req := next(ctx, t, ln)

		Check(t, syscall.Setgroups([]int{1000 + group}))

		var err error
		late.qp = late.side.qp(t, uverbs.QPConfig{})
		late.conn, err = req.Accept(ctx, late.qp, nil)
		Check(t, err)
		early.conn, err = connected()
		Check(t, err)
		client, server := &end{}, &end{}
		join(ctx, t, route, ln, client, server)
		clients, servers = append(clients, early, client), append(servers, late, server)
		for i := range clients {
			say(ctx, t, clients[i], servers[i], fmt.Sprint("connection ", i, " in group ", group))
		}
		if files := managerFiles(t); len(files) != 1 {
			t.Errorf("the connection manager has the files %v", files)
		}
	}
	// Events still reach the oldest connections.
	for i, client := range clients {
		Check(t, client.conn.Disconnect(ctx))
		select {
		case <-servers[i].conn.Done():
		case <-ctx.Done():
		}
		WantError(t, servers[i].conn.Err(), rdmacm.ErrDisconnected)
		Check(t, client.conn.Close())
		Check(t, servers[i].conn.Close())
	}
}

func TestFailureToSurviveAChangeOfCredentials(t *testing.T) {
	ctx := start(t)
	if !rdmatest.InChild(t) {
		return
	}
	const node = "/dev/infiniband/rdma_cm"
	ln := listen(t, at(ipv4, 0), nil)
	waiting := rdmatest.Background(func() (*rdmacm.Request, error) { return ln.Next(ctx) })
	// If the reader's first look for events met the change, Listen would start afresh, and miss only the node.
	eventually(t, "the reader waits", func() bool { return rdmatest.Parked("ucma.(*channel).read(") > 0 })
	func() {
		Check(t, os.Rename(node, node+".hidden"))
		defer func() { Check(t, os.Rename(node+".hidden", node)) }()
		Check(t, syscall.Setgroups([]int{1000}))
		_, err := rdmacm.Listen(at(ipv4, 0), nil)
		WantError(t, err, fs.ErrNotExist, "credentials changed", node)
	}()
	_, err := waiting()
	WantError(t, err, fs.ErrNotExist, "credentials changed", node)

	// With the node back, the process starts afresh.
	client, server := &end{}, &end{}
	pair(ctx, t, client, server)
	say(ctx, t, client, server, "again")
}
