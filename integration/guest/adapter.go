package guest

import (
	_ "embed"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/goverbs/goverbs/integration/guest/internal/emulator"
)

// An Adapter is a kind of emulated PCI adapter, which the kernel's own driver runs.
// Devices and interfaces are numbered from 0, in the order of [Config.Adapters].
type Adapter string

const (
	// MLX5 is a ConnectX-5 on InfiniBand. It is the device mlx5_N, and has the IPoIB
	// interface ibM with the addresses 203.0.113.M+1/24 and 2001:db8:113::M+1/64.
	MLX5 Adapter = emulator.MLX5
	// MLX5RoCE is a ConnectX-5 on Ethernet. It is the device mlx5_N, and has the interface
	// ethM with the addresses 198.51.100.M+1/24 and 2001:db8:100::M+1/64, and MTU 9000.
	MLX5RoCE Adapter = emulator.MLX5RoCE
	// EFA is an Elastic Fabric Adapter. It is the device efa_N, and has no interface.
	EFA Adapter = emulator.EFA
)

const mostAdapters = 8

//go:embed rdmaadapter.sh
var adapterScript string

func (c *Config) checkAdapters() error {
	for _, a := range c.Adapters {
		if a != MLX5 && a != MLX5RoCE && a != EFA {
			return fmt.Errorf("guest: there is no adapter %q: choose %s, %s or %s", a, MLX5, MLX5RoCE, EFA)
		}
	}
	switch {
	case len(c.Adapters) > mostAdapters:
		return fmt.Errorf("guest: there are %d Adapters, and the limit is %d", len(c.Adapters), mostAdapters)
	case len(c.Adapters) > 0 && c.Link != nil:
		return errors.New("guest: Adapters cannot go with a Link, because they reach only each other: put both in one guest")
	}
	return nil
}

// devices is what the kernel's command line says of the guest's devices, for tests to read.
func (c *Config) devices() string {
	if len(c.Adapters) == 0 {
		return "rxe"
	}
	var kinds []string
	for _, a := range c.Adapters {
		kinds = append(kinds, string(a))
	}
	return strings.Join(kinds, ",")
}

// drivers names the modules of the guest's devices, but for those that Debian does not build.
func (c *Config) drivers() []string {
	switch {
	case len(c.Adapters) == 0:
		return []string{"rdma_rxe"}
	case slices.Contains(c.Adapters, MLX5):
		return []string{"mlx5_ib", "ib_ipoib"}
	case slices.Contains(c.Adapters, MLX5RoCE):
		return []string{"mlx5_ib"}
	}
	return nil
}

// adapterTable has a line for each adapter, as rdmaadapter.sh reads it.
func (c *Config) adapterTable() string {
	var table strings.Builder
	seen := map[Adapter]int{}
	for i, a := range c.Adapters {
		slot, n, mlx5s := fmt.Sprintf("0000:00:%02x.0", emulator.FirstSlot+i), seen[a], seen[MLX5]+seen[MLX5RoCE]
		switch seen[a]++; a {
		case MLX5:
			fmt.Fprintf(&table, "mlx5_%d %s mlx5_core ib%d 203.0.113.%d 2001:db8:113::%[4]d\n", mlx5s, slot, n, n+1)
		case MLX5RoCE:
			fmt.Fprintf(&table, "mlx5_%d %s mlx5_core eth%d 198.51.100.%d 2001:db8:100::%[4]d\n", mlx5s, slot, n, n+1)
		case EFA:
			fmt.Fprintf(&table, "efa_%d %s efa\n", n, slot)
		}
	}
	return table.String()
}
