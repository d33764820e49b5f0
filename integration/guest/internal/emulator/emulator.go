// Package emulator has PCI adapters that Linux's own mlx5 and efa drivers accept in a QEMU guest.
//
// It takes its layouts from the kernel's headers, and imports nothing from the library, so that
// it cannot repeat the library's mistakes. docs/contributing/emulator.md says what it proves.
package emulator

import (
	"errors"
	"fmt"
	"io"

	"github.com/goverbs/goverbs/integration/guest/internal/emulator/efa"
	"github.com/goverbs/goverbs/integration/guest/internal/emulator/mlx5"
	"github.com/goverbs/goverbs/integration/guest/internal/emulator/pci"
)

// The kinds of adapter.
const (
	MLX5     = "mlx5"
	MLX5RoCE = "mlx5-roce"
	EFA      = "efa"
)

// FirstSlot is the PCI slot of the first adapter. The others follow it.
const FirstSlot = 0x10

// Start makes a bus with one adapter for each of the kinds. Adapters of one kind reach each other.
func Start[Kind ~string](kinds []Kind, memoryMiB int, trace io.Writer) (*pci.Bus, error) {
	bus, err := pci.NewBus(memoryMiB, trace)
	if err != nil {
		return nil, err
	}
	var mlx5s mlx5.Fabric
	var efas efa.Fabric
	for i, kind := range kinds {
		switch kind {
		case MLX5:
			err = bus.Plug(mlx5s.Add(mlx5.InfiniBand), FirstSlot+i)
		case MLX5RoCE:
			err = bus.Plug(mlx5s.Add(mlx5.Ethernet), FirstSlot+i)
		case EFA:
			err = bus.Plug(efas.Add(), FirstSlot+i)
		default:
			err = fmt.Errorf("there is no adapter %q", kind)
		}
		if err != nil {
			_, closeErr := bus.Close()
			return nil, errors.Join(err, closeErr)
		}
	}
	return bus, nil
}
