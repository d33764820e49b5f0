package uverbs

import (
	"cmp"
	"fmt"
	"sync"

	"github.com/goverbs/goverbs/internal/provider"
)

// PD is a protection domain. A QP can use only the regions, windows and address handles of its own PD.
type PD struct {
	obj      object
	provider provider.Object
	// The address handles and windows that requests may name.
	ahs     handleTable[AH]
	windows handleTable[MW]

	mu          sync.Mutex
	datagramQPs map[*QP]struct{}
	closedAHs   []closedAH
}

// NewPD creates a protection domain.
func (d *Device) NewPD() (*PD, error) {
	if !d.ok() {
		return nil, errNotCreated
	}
	pd := &PD{datagramQPs: map[*QP]struct{}{}}
	err := d.create(&pd.obj, pd, kindPD, nil, func() (err error) {
		pd.provider, err = d.provider.NewPD()
		return err
	})
	if err != nil {
		return nil, fail("create a PD on", d, err)
	}
	return pd, nil
}

// Device returns the PD's device.
func (pd *PD) Device() *Device { return orZero(pd).obj.dev }

func (pd *PD) ok() bool { return pd != nil && pd.obj.dev != nil }

func (pd *PD) String() string { return fmt.Sprintf("PD %d", orZero(pd).obj.id) }

// Close destroys the PD. It gives [ErrInUse] until everything in it has been closed.
func (pd *PD) Close() error { return orZero(pd).obj.close() }

func (pd *PD) destroy(end teardown) error {
	err := cmp.Or(pd.destroyClosedAHs(), pd.provider.Destroy())
	if !end.survives(err) {
		pd.provider.Release()
	}
	return err
}
