package rdmacm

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

// awaitGIDRemoval waits until no Soft-RoCE device has a GID for an address, or the address is back.
//
// An address leaves the routing table at once, and the GID table a moment later. In Linux 6.1 and 6.12, a
// MAD sent from it in between fails in rxe_prepare, which puts the port's GSI QP in the error state.
// ib_mad_send_error cannot recover it from there, so nothing can connect through that device until it is
// made again. Once the GID has gone, the command is merely refused.
func awaitGIDRemoval(addr netip.Addr) {
	deadline := time.Now().Add(2 * time.Second)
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

// abandonDisconnect stops waiting for the peer's answer if loss means that the kernel will never repeat
// the request. An adapter goes on trying while its link is down, but see portCheckInterval.
func (c *Conn) abandonDisconnect(loss error) {
	if errors.Is(loss, uverbs.ErrPortDown) && c.e.onSoftRoCE() {
		c.disconnected.set(loss, nil)
	}
}

func (e *endpoint) onSoftRoCE() bool { return slices.Contains(softRoCEDevices(), e.link.Device) }

// softRoCEDevices queries no port, which would cost an adapter many firmware commands.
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
