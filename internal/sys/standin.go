package sys

import "sync"

// StandIn is a device that a test supplies. It is opened by name like any other, but is never listed.
type StandIn struct {
	Driver DriverID
	// ABI is the version of the driver's ABI.
	ABI uint64
	// Open is called each time that the device is opened.
	Open func() (Kernel, error)
}

var standIns sync.Map

// AddStandIn makes a device of this name until remove is called.
func AddStandIn(name string, s StandIn) (remove func()) {
	standIns.Store(name, s)
	return func() { standIns.Delete(name) }
}

// FindStandIn returns the stand-in of this name, if there is one.
func FindStandIn(name string) (StandIn, bool) {
	found, _ := standIns.Load(name)
	s, ok := found.(StandIn)
	return s, ok
}
