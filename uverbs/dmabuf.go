package uverbs

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"syscall"

	"github.com/goverbs/goverbs/internal/provider"
	"github.com/goverbs/goverbs/internal/sys"
)

// DMABuf is a range of a dma-buf: memory that another driver exports, such as a GPU's.
type DMABuf struct {
	// FD is the dma-buf's file descriptor. The caller may close it once the range is registered.
	FD             int
	Offset, Length int
}

// RegisterDMABuf makes a region of a dma-buf. It has no Bytes, because the memory need not be
// mapped in this process. If config's IOVA is zero, requests name each byte by its offset in the dma-buf.
func (pd *PD) RegisterDMABuf(buf DMABuf, config MRConfig) (*MR, error) {
	mr, op := new(MR), fmt.Sprintf("register %d bytes of dma-buf %d in", buf.Length, buf.FD)
	return createIn(pd, op, &mr.obj, mr, kindMR, func(d *Device) error {
		if err := cmp.Or(bounded("FD", buf.FD, math.MaxInt32), bounded("Offset", buf.Offset, math.MaxInt/2)); err != nil {
			return err
		}
		r, err := pd.newRegion(nil, uint64(buf.Offset), buf.Length, config)
		if err = cmp.Or(err, d.checkAccess(config.Access, regionAccess&^(BindWindows|RemoteFlush|RemoteFlushPersistent))); err != nil {
			return err
		}
		spec := r.spec()
		spec.Start, spec.DMABuf = uint64(buf.Offset), new(sys.Handle(buf.FD))
		if mr.kernel, err = d.newKey(func() (provider.MR, error) { return d.provider.NewMR(spec) }); err != nil {
			return explainDMABuf(err)
		}
		mr.adopt(r)
		return nil
	})
}

func explainDMABuf(err error) error {
	switch {
	case errors.Is(err, errors.ErrUnsupported):
		return fmt.Errorf("%w: this device cannot reach a dma-buf; map the memory and call Register", err)
	case errors.Is(err, syscall.EINVAL), errors.Is(err, syscall.EBADF):
		return fmt.Errorf("%w: FD must be an open dma-buf of at least Offset+Length bytes", err)
	}
	return err
}
