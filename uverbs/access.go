package uverbs

import (
	"fmt"
	"strings"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/errs"
)

// Access is a set of permissions for a memory region, a memory window or a QP's peer.
type Access uint32

// The kinds of access.
const (
	// LocalRead alone makes a region read-only, and only for the local device. Every other flag implies it.
	LocalRead Access = 1 << 30
	// LocalWrite lets the local device write received data and the results of reads and atomics to a region.
	// RemoteWrite and RemoteAtomic imply it.
	LocalWrite   Access = abi.IB_UVERBS_ACCESS_LOCAL_WRITE
	RemoteWrite  Access = abi.IB_UVERBS_ACCESS_REMOTE_WRITE
	RemoteRead   Access = abi.IB_UVERBS_ACCESS_REMOTE_READ
	RemoteAtomic Access = abi.IB_UVERBS_ACCESS_REMOTE_ATOMIC
	// RemoteFlush and RemoteFlushPersistent allow work.Flush and work.FlushPersistent.
	RemoteFlush           Access = abi.IB_UVERBS_ACCESS_FLUSH_GLOBAL
	RemoteFlushPersistent Access = abi.IB_UVERBS_ACCESS_FLUSH_PERSISTENT
	// BindWindows lets windows be bound to a region.
	BindWindows Access = abi.IB_UVERBS_ACCESS_MW_BIND
	// RelaxedOrdering lets the device reorder its writes to a region, if it can.
	RelaxedOrdering Access = abi.IB_UVERBS_ACCESS_RELAXED_ORDERING

	remoteAccess = RemoteWrite | RemoteRead | RemoteAtomic | RemoteFlush | RemoteFlushPersistent
	regionAccess = remoteAccess | LocalRead | LocalWrite | BindWindows | RelaxedOrdering
)

func (a Access) String() string {
	var names []string
	for _, known := range []struct {
		bit  Access
		name string
	}{
		{LocalRead, "LocalRead"}, {LocalWrite, "LocalWrite"}, {RemoteWrite, "RemoteWrite"}, {RemoteRead, "RemoteRead"},
		{RemoteAtomic, "RemoteAtomic"}, {RemoteFlush, "RemoteFlush"}, {RemoteFlushPersistent, "RemoteFlushPersistent"},
		{BindWindows, "BindWindows"}, {RelaxedOrdering, "RelaxedOrdering"},
	} {
		if a&known.bit != 0 {
			names, a = append(names, known.name), a&^known.bit
		}
	}
	if a != 0 || len(names) == 0 {
		names = append(names, fmt.Sprintf("%#x", uint32(a)))
	}
	return strings.Join(names, "|")
}

// flushAccess returns the kinds of flush that the device can serve.
func (d *Device) flushAccess() (a Access) {
	if d.attr.Capabilities&abi.IB_UVERBS_DEVICE_FLUSH_GLOBAL != 0 {
		a |= RemoteFlush
	}
	if d.attr.Capabilities&abi.IB_UVERBS_DEVICE_FLUSH_PERSISTENT != 0 {
		a |= RemoteFlushPersistent
	}
	return a
}

// checkAccess refuses with an explanation what the kernel would refuse with only EINVAL.
func (d *Device) checkAccess(a, allowed Access) error {
	if extra := a &^ allowed; extra != 0 {
		return errs.Invalid("Access has %s, and may have only %s", extra, allowed)
	}
	if missing := a & ((RemoteFlush|RemoteFlushPersistent)&^d.flushAccess() | Access(d.caps.NoAccess)); missing != 0 {
		return errs.Unsupported("this device or kernel has no %s", missing)
	}
	return nil
}
