package uverbs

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

// RetiringAHs counts the closed address handles that the kernel still has.
func (pd *PD) RetiringAHs() int {
	pd.mu.Lock()
	defer pd.mu.Unlock()
	return len(pd.retiring)
}
