package uverbs

import "sync"

const RecentAge = recentAge

var CheckTransition = checkTransition

func NeededAttrs(t Transport, from, to QPState) QPAttrMask {
	return AttrState | transitions[[2]QPState{from, to}].needs&t.attrs()
}

// DevicesWithoutNetlink is Devices for a process that may not use netlink.
func DevicesWithoutNetlink() ([]DeviceInfo, error) {
	infos, err := sysfs.list()
	for i := range infos {
		sysfs.describe(&infos[i])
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

// RetiringAHs counts the closed address handles that the kernel still has.
func (pd *PD) RetiringAHs() int {
	pd.mu.Lock()
	defer pd.mu.Unlock()
	return len(pd.retiring)
}
