package uverbs

import (
	"errors"
	"net/netip"

	"github.com/goverbs/goverbs/uverbs/work"
)

// MulticastGroup names a multicast group. Joining one on the fabric is package rdmacm's job.
type MulticastGroup struct {
	// GID is the group's GID, which for RoCE v2 is its IP address.
	GID netip.Addr
	// LID is the group's LID, on InfiniBand.
	LID LID
}

// MulticastQP is the QP number to which a datagram for a group is sent.
const MulticastQP work.QPN = max24

// Attach makes a UD QP receive a group's datagrams, until Detach or Close.
func (qp *QP) Attach(group MulticastGroup) error {
	return qp.obj.control("attach a multicast group to", func() error { return qp.setMulticast(group, true) })
}

// Detach undoes Attach.
func (qp *QP) Detach(group MulticastGroup) error {
	return qp.obj.control("detach a multicast group from", func() error { return qp.setMulticast(group, false) })
}

func (qp *QP) setMulticast(group MulticastGroup, attach bool) error {
	group.GID = group.GID.Unmap().WithZone("")
	_, attached := qp.groups[group]
	switch {
	case qp.obj.dev.attr.MaxMulticastGroups == 0:
		return explain(errors.ErrUnsupported, "the device has no multicast")
	case qp.granted.Transport != UD:
		return explain(ErrInvalid, "multicast needs a UD QP, and this is %s", qp.granted.Transport)
	case !group.GID.IsMulticast():
		return explain(ErrInvalid, "%s is not a multicast address", group.GID)
	case !attach && !attached:
		return explain(ErrInvalid, "it is not attached to %s", group.GID)
	}
	if err := qp.provider.SetMulticast(group.GID.As16(), uint16(group.LID), attach); err != nil {
		return err
	}
	if !attach {
		delete(qp.groups, group)
		return nil
	}
	if qp.groups == nil {
		qp.groups = map[MulticastGroup]struct{}{}
	}
	qp.groups[group] = struct{}{}
	return nil
}
