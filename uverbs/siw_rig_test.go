package uverbs_test

import (
	"errors"
	"strings"
	"sync"
	"testing"

	. "github.com/goverbs/goverbs/internal/testutil/errtest"
	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
	"github.com/goverbs/goverbs/rdmacm"
	"github.com/goverbs/goverbs/uverbs"
)

// onSIW reports whether a test is running as part of TestSoftIWARP, or is named after it.
func onSIW(t testing.TB) bool { return strings.HasPrefix(t.Name(), "TestSoftIWARP") }

// connectByAddress connects two QPs of siw0 through the connection manager.
func connectByAddress(t testing.TB, client, server *uverbs.QP) {
	t.Helper()
	ctx, ln := deadline(t), Must(rdmacm.ListenAddr(rdmacm.Addr{IP: rdmatest.NeedSIW(t).Addr}, nil))
	defer ln.Close()
	var (
		accepted  *rdmacm.Conn
		acceptErr error
		accepting sync.WaitGroup
	)
	accepting.Go(func() {
		var req *rdmacm.Request
		if req, acceptErr = ln.Next(ctx); acceptErr == nil {
			accepted, acceptErr = req.Accept(ctx, server, nil)
		}
	})
	conn, err := Must(rdmacm.ResolveAddr(ctx, ln.Addr(), nil)).Connect(ctx, client, nil)
	Check(t, err)
	accepting.Wait()
	Check(t, acceptErr)
	t.Cleanup(func() { Check(t, errors.Join(conn.Close(), accepted.Close())) })
}
