package uverbs

import (
	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/provider"
	"github.com/goverbs/goverbs/internal/provider/efa"
	"github.com/goverbs/goverbs/internal/provider/mlx5"
	"github.com/goverbs/goverbs/internal/provider/rxe"
	"github.com/goverbs/goverbs/internal/provider/siw"
	"github.com/goverbs/goverbs/internal/sys"
)

// drivers is the only place that knows the providers.
var drivers = map[sys.DriverID]provider.Driver{
	abi.RDMA_DRIVER_EFA:  efa.Driver,
	abi.RDMA_DRIVER_MLX5: mlx5.Driver,
	abi.RDMA_DRIVER_RXE:  rxe.Driver,
	abi.RDMA_DRIVER_SIW:  siw.Driver,
}
