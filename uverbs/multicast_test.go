//go:build linux

package uverbs_test

import (
	"errors"
	"fmt"
	"sync"
	"testing"

	. "github.com/goverbs/goverbs/internal/testutil/errtest"
	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
	"github.com/goverbs/goverbs/uverbs"
)

// Soft-RoCE can attach a QP to a group that another's leaving has just destroyed. That QP can then
// be neither detached nor closed.
func TestQPsComeAndGoInOneGroup(t *testing.T) {
	rdmatest.NeedRC(t)
	group := someGroup()
	var all sync.WaitGroup
	for range 2 {
		qp := datagramSide(t, openSubject(t)).qp
		all.Go(func() {
			for range rounds(byDevice(3000, 300, 0)) {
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
	rdmatest.NeedRC(t)
	qp := datagramSide(t, openSubject(t)).qp
	first := someGroup()
	second, says := uverbs.MulticastGroup{GID: first.GID, LID: 0xc001}, fmt.Sprintf("attached to %s with LID %d", first.GID, first.LID)
	Check(t, qp.Attach(first))
	Check(t, qp.Attach(first))
	wantError(t, qp.Attach(second), uverbs.ErrInvalid, says)
	wantError(t, qp.Detach(second), uverbs.ErrInvalid, says)
	Check(t, qp.Close())
}
