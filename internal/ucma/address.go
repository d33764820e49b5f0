package ucma

import (
	"errors"
	"net/netip"
	"slices"
	"time"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/ifaddr"
	"github.com/goverbs/goverbs/internal/nldev"
	"github.com/goverbs/goverbs/uverbs"
)

// IsLocalLoss reports whether an error says that this side has lost its device, its link or its address.
func IsLocalLoss(err error) bool {
	return errors.Is(err, uverbs.ErrRemoved) || errors.Is(err, uverbs.ErrPortDown) || errors.As(err, new(*ifaddr.Error))
}

// DependOn makes the ID end with an [*ifaddr.Error] if the machine loses an address, or has lost it
// since the ID was made. It replaces any earlier address, and the zero Addr stands for none.
func (id *ID) DependOn(local netip.Addr) {
	if local.IsValid() {
		id.channel.addresses.CatchUp() // An old notice must not end the ID if the address is back.
	}
	table.Lock()
	id.local = local
	missedOne := id.losses != id.channel.losses
	table.Unlock()
	if missedOne && local.IsValid() && id.channel.addresses.Missing()(local) {
		id.strand(local)
	}
}

// Outlast keeps the ID from ending with its address. Instead changed is called whenever any address or
// interface has changed. It must not block, nor call this package.
func (id *ID) Outlast(changed func()) {
	table.Lock()
	defer table.Unlock()
	id.channel.outlasting[id] = changed
}

func (c *channel) announce() {
	table.Lock()
	defer table.Unlock()
	for _, changed := range c.outlasting {
		changed()
	}
}

func (id *ID) strand(local netip.Addr) {
	table.Lock()
	_, outlasts := id.channel.outlasting[id]
	table.Unlock()
	if !outlasts {
		id.end(&ifaddr.Error{Addr: local})
	}
}

// endStranded ends the IDs whose addresses have been lost.
func (c *channel) endStranded(lost ifaddr.Test) {
	users := map[netip.Addr][]*ID{}
	table.Lock()
	c.losses++
	for _, id := range c.ids {
		if id.local.IsValid() {
			users[id.local] = append(users[id.local], id)
		}
	}
	table.Unlock()
	for local, ids := range users {
		if lost(local) { // This may ask the kernel, so the table is not held.
			awaitGIDRemoval(local)
			for _, id := range ids {
				id.strand(local)
			}
		}
	}
}

// An address leaves the routing table at once, and the GID table a moment later. If the connection
// manager sends a message from it in between, Soft-RoCE fails the port's management QP, and nothing
// on the machine can connect through that device until it is made again. Afterwards the message is
// merely refused, unless it is a repeat or the answer to a lookup. So a command that sends one
// first catches up with removals, and each of those waits for its GID to go.

func sendsMessage(op uint32) bool {
	switch op {
	case abi.RDMA_USER_CM_CMD_CONNECT, abi.RDMA_USER_CM_CMD_ACCEPT, abi.RDMA_USER_CM_CMD_REJECT, abi.RDMA_USER_CM_CMD_DISCONNECT:
		return true
	}
	return false
}

// awaitGIDRemoval waits until no Soft-RoCE device has a GID for an address, or the address is back.
// It passes over whatever it cannot look at.
func awaitGIDRemoval(addr netip.Addr) {
	const limit = 2 * time.Second
	deadline := time.Now().Add(limit)
	for _, name := range softRoCEDevices() {
		dev, err := uverbs.Open(name)
		if err != nil {
			continue
		}
		for ; time.Now().Before(deadline); time.Sleep(time.Millisecond) {
			gids, _ := dev.GIDs(1)
			// The first GID comes from the hardware address, and stays.
			if !slices.ContainsFunc(gids, func(g uverbs.GID) bool { return g.Index > 0 && g.Addr == addr.WithZone("") }) || !ifaddr.Missing()(addr) {
				break
			}
		}
		_ = dev.Close() // It holds nothing.
	}
}

// IsSoftRoCE reports whether a device is one of Soft-RoCE's.
func IsSoftRoCE(device string) bool { return slices.Contains(softRoCEDevices(), device) }

// softRoCEDevices asks about no port, which would take an adapter's firmware many commands.
func softRoCEDevices() (names []string) {
	conn, err := nldev.Dial()
	if err != nil {
		return nil
	}
	defer conn.Close()
	devices, _ := conn.Devices()
	for _, d := range devices {
		if node, err := conn.Node(d.Index); err == nil && node.Driver == abi.RDMA_DRIVER_RXE {
			names = append(names, d.Name)
		}
	}
	return names
}
