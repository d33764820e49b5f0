package uverbs

import (
	"errors"
	"fmt"
	"net/netip"
	"syscall"

	"github.com/goverbs/goverbs/internal/errs"
	"github.com/goverbs/goverbs/uverbs/work"
)

// MulticastGroup names a multicast group. To join one on the fabric, use package rdmacm.
type MulticastGroup struct {
	// GID is the group's GID, which for RoCE v2 is its IP address.
	GID netip.Addr
	// LID is the group's LID, on InfiniBand.
	LID LID
}

// MulticastQP is the QP number to which a datagram for a group is sent.
const MulticastQP work.QPN = max24

// Attach makes a UD QP receive a group's datagrams, until Detach or Close. Attaching the same group again
// has no effect, but its LID must be the same.
func (qp *QP) Attach(group MulticastGroup) error {
	return qp.control("attach a multicast group to", func() error { return qp.setMulticast(group, true) })
}

// Detach undoes Attach.
func (qp *QP) Detach(group MulticastGroup) error {
	return qp.control("detach a multicast group from", func() error { return qp.setMulticast(group, false) })
}

func (qp *QP) setMulticast(group MulticastGroup, attach bool) error {
	group.GID = group.GID.Unmap().WithZone("")
	lid, attached := qp.groups[group.GID]
	switch {
	case qp.obj.dev.attr.MaxMulticastGroups == 0:
		return errs.Unsupported("the device has no multicast")
	case qp.granted.Transport != UD:
		return errs.Invalid("multicast needs a UD QP, and this is %s", qp.granted.Transport)
	case !group.GID.IsMulticast():
		return errs.Invalid("%s is not a multicast address", group.GID)
	case !attach && !attached:
		return errs.Invalid("it is not attached to %s", group.GID)
	case attached && lid != group.LID: // The kernel would count two groups and the driver one, and then the QP could not be closed.
		return errs.Invalid("it is attached to %s with LID %d, not %d", group.GID, lid, group.LID)
	}
	err := qp.provider.SetMulticast(group.GID.As16(), uint16(group.LID), attach)
	if attach && errors.Is(err, syscall.ENOMEM) {
		a := &qp.obj.dev.attr
		return fmt.Errorf("%w: the device allows %d groups (MaxMulticastGroups), %d QPs in each (MaxMulticastQPs) and %d in all; detach one",
			err, a.MaxMulticastGroups, a.MaxMulticastQPs, a.MaxTotalMulticastQPs)
	} else if err != nil {
		return err
	}
	if !attach {
		delete(qp.groups, group.GID)
		return nil
	}
	if qp.groups == nil {
		qp.groups = map[netip.Addr]LID{}
	}
	qp.groups[group.GID] = group.LID
	return nil
}
