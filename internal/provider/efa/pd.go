package efa

import (
	"fmt"
	"os"
	"sync"
	"sync/atomic"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/command"
	"github.com/goverbs/goverbs/internal/provider"
	"github.com/goverbs/goverbs/internal/sys"
	"github.com/goverbs/goverbs/uverbs/work"
)

// domain is a PD. The adapter wants a descriptor with a valid key in every read, write and receive, so
// for those that have no memory it registers a page of its own, when the first is posted.
type domain struct {
	*command.Object
	// emptySGL names zero bytes of that page. It is nil until the page is registered.
	emptySGL atomic.Pointer[[1]work.SGE]

	mu     sync.Mutex
	page   *sys.Mapping
	region *command.MR
}

func (d *device) NewPD() (provider.Object, error) {
	var resp abi.EFAAllocPDResp
	pd, err := command.NewPD(d.Dev, command.Driver{Out: abi.Bytes(&resp)})
	if err != nil {
		return nil, err
	}
	return &domain{Object: pd}, nil
}

// KeyEmpty makes sure that there is a key for requests that have no memory.
func (qp *QP) KeyEmpty() error {
	if qp.pd.emptySGL.Load() != nil {
		return nil
	}
	if err := qp.pd.registerPage(); err != nil {
		return fmt.Errorf("register a page for requests that have no SGL: %w", err)
	}
	return nil
}

func (pd *domain) registerPage() (err error) {
	pd.mu.Lock()
	defer pd.mu.Unlock()
	if pd.region != nil {
		return nil
	}
	if pd.page == nil {
		if pd.page, err = sys.MapAnonymous(os.Getpagesize()); err != nil {
			return err
		}
	}
	at := sys.Address(pd.page.Bytes)
	spec := command.MRSpec{PD: pd.Handle(), Start: at, IOVA: at, Length: uint64(len(pd.page.Bytes)), Access: abi.IB_UVERBS_ACCESS_LOCAL_WRITE}
	if pd.region, err = command.NewMR(pd.Device, spec, command.Driver{}); err == nil {
		pd.emptySGL.Store(&[1]work.SGE{{Addr: at, Key: work.LKey(pd.region.LKey)}})
	}
	return err
}

// Destroy follows that of the PD's QPs.
func (pd *domain) Destroy() error {
	if pd.region != nil {
		if err := pd.region.Destroy(); err != nil {
			return err
		}
		pd.region = nil
		pd.emptySGL.Store(nil)
	}
	return pd.Object.Destroy()
}

func (pd *domain) Release() {
	if pd.page != nil {
		pd.page.Unmap()
	}
}
