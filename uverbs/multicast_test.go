//go:build linux

package uverbs_test

import (
	"errors"
	"net/netip"
	"sync"
	"testing"

	"github.com/goverbs/goverbs/internal/rdmatest"
	"github.com/goverbs/goverbs/uverbs"
)

var someGroup = netip.MustParseAddr("239.1.2.9")

// Soft-RoCE can attach a QP to a group that another's leaving has just destroyed. That QP can then
// be neither detached nor closed.
func TestQPsComeAndGoInOneGroup(t *testing.T) {
	rdmatest.NeedSoftRoCE(t)
	group := uverbs.MulticastGroup{GID: someGroup}
	var all sync.WaitGroup
	for range 2 {
		qp := datagramSide(t, openSubject(t)).qp
		all.Go(func() {
			for range 3000 {
				if err := errors.Join(qp.Attach(group), qp.Detach(group)); err != nil {
					t.Error(err)
					return
				}
			}
		})
	}
	all.Wait()
}

// The kernel would count these as two groups, and the driver as one.
func TestAGroupHasOneLID(t *testing.T) {
	rdmatest.NeedSoftRoCE(t)
	qp := datagramSide(t, openSubject(t)).qp
	first, second := uverbs.MulticastGroup{GID: someGroup}, uverbs.MulticastGroup{GID: someGroup, LID: 0xc001}
	check(t, qp.Attach(first))
	check(t, qp.Attach(first))
	wantError(t, qp.Attach(second), uverbs.ErrInvalid, "attached to 239.1.2.9 with LID 0")
	wantError(t, qp.Detach(second), uverbs.ErrInvalid, "attached to 239.1.2.9 with LID 0")
	check(t, qp.Close())
}
