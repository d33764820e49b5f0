// Package mlx5 emulates enough of a ConnectX adapter for Linux's mlx5_core and
// mlx5_ib, and for the programs above them.
package mlx5

import (
	"fmt"
	"time"

	"github.com/goverbs/goverbs/integration/guest/internal/emulator/pci"
)

// Link is a port's link layer, numbered as the port_type capability.
type Link int

const (
	InfiniBand Link = iota
	Ethernet
)

// Fabric is a set of adapters on one switch. The zero value is empty.
type Fabric struct{ adapters []*adapter }

// Add makes an adapter with one port.
func (f *Fabric) Add(link Link) *pci.Function {
	n := len(f.adapters)
	a := &adapter{fabric: f, link: link, lid: uint16(2 + n), guid: 0x020000fffe000a00 + uint64(n), born: time.Now()}
	a.initCaps()
	a.forget()
	a.Function = pci.NewFunction(pci.Identity{
		Name:   fmt.Sprint("mlx5_", n),
		Vendor: 0x15b3, Device: 0x1017, Class: map[Link]uint32{InfiniBand: 0x020700, Ethernet: 0x020000}[link],
		BARSizes: [5]uint32{uarPages * pageSize}, Vectors: 16,
	}, a)
	f.adapters = append(f.adapters, a)
	return a.Function
}
