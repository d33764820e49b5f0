package uverbs

import (
	"sync"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/provider"
	"github.com/goverbs/goverbs/internal/provider/rxe"
	"github.com/goverbs/goverbs/internal/sys"
)

const CacheTTL = cacheTTL

var CheckTransition = checkTransition

func NeededAttrs(t Transport, from, to QPState) QPAttrMask {
	return AttrState | transitions[[2]QPState{from, to}].needs&t.attrs()
}

// DevicesWithoutNetlink is Devices for a process that may not use netlink.
func DevicesWithoutNetlink() ([]DeviceInfo, error) {
	infos, err := listBySysfs(sysClass())
	for i := range infos {
		infos[i].describe(sysClass())
	}
	return infos, err
}

func (info *DeviceInfo) Open() (*Device, error) { return open(info) }

// HoldAllLocks takes all the locks of the QP, its CQ, its PD and its device, until the function that it returns is called.
func (qp *QP) HoldAllLocks() (release func()) {
	d := qp.obj.dev
	locks := []sync.Locker{&d.life, &qp.obj.ctl, &qp.pd.mu, &qp.pd.ahs.mu, &qp.sendMu, &qp.recvMu, &qp.granted.SendCQ.mu, &d.mu}
	for _, l := range locks {
		l.Lock()
	}
	return func() {
		for _, l := range locks {
			l.Unlock()
		}
	}
}

// ClosedAHs counts the closed address handles that the kernel still has.
func (pd *PD) ClosedAHs() int {
	pd.mu.Lock()
	defer pd.mu.Unlock()
	return len(pd.closedAHs)
}

// oneCommand is a kernel that answers any command by calling run.
type oneCommand struct {
	sys.Kernel
	run func() error
}

func (k oneCommand) Ioctl([]byte) error { return k.run() }

// ModifyAfter is Modify on Soft-RoCE, with a call of pause just before the kernel is told.
func (qp *QP) ModifyAfter(pause func(), attr QPAttr, mask QPAttrMask) error {
	p := qp.provider.(*rxe.QP)
	kernel := p.QP
	p.Device = sys.NewDevice(oneCommand{run: func() error {
		pause()
		return kernel.Modify(attr.command(mask))
	}}, abi.RDMA_DRIVER_RXE)
	defer func() { p.Device = kernel.Device }()
	return qp.Modify(attr, mask)
}

type pausedContext struct {
	provider.Context
	pause func()
}

func (p pausedContext) NewQP(spec provider.QPSpec) (provider.QP, error) {
	defer p.pause()
	return p.Context.NewQP(spec)
}

// NewQPAround is NewQP, with a call of pause between creating the QP and moving it to INIT.
func (pd *PD) NewQPAround(pause func(), config QPConfig) (*QP, error) {
	d := pd.obj.dev
	inner := d.provider
	d.provider = pausedContext{inner, pause}
	defer func() { d.provider = inner }()
	return pd.NewQP(config)
}

// Unpolled counts the completions that wait in the QP's send CQ.
func (qp *QP) Unpolled() int {
	_ = qp.sweepCQs()
	cq := qp.granted.SendCQ
	cq.mu.Lock()
	defer cq.mu.Unlock()
	return len(cq.backlog)
}

// HoldOffItsEnd keeps the device from ending, as a control operation does, until release is called.
func (d *Device) HoldOffItsEnd() (release func()) {
	d.life.RLock()
	return d.life.RUnlock
}

// TryCommand sends the firmware two commands, for a caller of HoldOffItsEnd.
func (d *Device) TryCommand() error {
	pd, err := d.provider.NewPD()
	if err != nil {
		return err
	}
	return provider.Abandon(pd, nil)
}

// Allocated counts the bytes of the open regions that Alloc made.
var Allocated = &allocated
