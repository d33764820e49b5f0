package main

import (
	"context"
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	"github.com/goverbs/goverbs/integration/guest"
	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
)

const allKernels, allGuests = "6.12,6.1", "rxe,mlx5,mlx5-roce,efa"

var adapters = map[rdmatest.Kind][]guest.Adapter{
	rdmatest.SoftRoCE: nil,
	rdmatest.MLX5:     {guest.MLX5, guest.MLX5},
	rdmatest.MLX5RoCE: {guest.MLX5RoCE, guest.MLX5RoCE},
	rdmatest.EFA:      {guest.EFA, guest.EFA, guest.MLX5RoCE},
}

// A machine is a guest to boot.
type machine struct {
	kind       rdmatest.Kind
	kernel     *guest.Kernel
	kernelName string // a series, or an absolute path
	short      bool   // it runs only the quick tests
}

func (m machine) String() string { return string(m.kind) + " " + filepath.Base(m.kernelName) }

func findMachines(ctx context.Context, kernels, kinds []string, matrix bool) (machines []machine, err error) {
	for _, kind := range kinds {
		if _, ok := adapters[rdmatest.Kind(kind)]; !ok {
			return nil, fmt.Errorf("-guest names %q, which is not one of %s", kind, allGuests)
		}
	}
	for i, name := range kernels {
		kernel, err := guest.FindKernel(ctx, name)
		if err == nil && strings.Trim(name, "0123456789.") != "" {
			name, err = filepath.Abs(name)
		}
		if err != nil {
			return nil, err
		}
		for _, kind := range kinds {
			m := machine{rdmatest.Kind(kind), kernel, name, i > 0 && !matrix}
			if slices.ContainsFunc(machines, func(other machine) bool { return other.String() == m.String() }) {
				return nil, fmt.Errorf("-guest and -kernel name %v twice", m)
			}
			machines = append(machines, m)
		}
		if !matrix {
			kinds = kinds[:1]
		}
	}
	return machines, nil
}

// meetEveryNeed reports whether there is each kind of guest, and Soft-RoCE on each kernel.
func meetEveryNeed(machines []machine) bool {
	kinds, kernels := map[rdmatest.Kind]bool{}, strings.Split(allKernels, ",")
	for _, m := range machines {
		kinds[m.kind] = true
		kernels = slices.DeleteFunc(kernels, func(series string) bool {
			return m.kind == rdmatest.SoftRoCE && rdmatest.InSeries(m.kernel.Release(), series)
		})
	}
	return len(kinds) == len(adapters) && len(kernels) == 0
}
