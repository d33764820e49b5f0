package sys

import "sync"

// Fake is a device that a test supplies. It is opened by name like any other, but is never listed.
type Fake struct {
	Driver DriverID
	// ABI is the version of the driver's ABI.
	ABI uint64
	// Open is called each time that the device is opened.
	Open func() (Kernel, error)
}

var fakes sync.Map

// AddFake makes a device of this name until remove is called.
func AddFake(name string, s Fake) (remove func()) {
	fakes.Store(name, s)
	return func() { fakes.Delete(name) }
}

// FindFake returns the fake device of this name, if there is one.
func FindFake(name string) (Fake, bool) {
	found, _ := fakes.Load(name)
	s, ok := found.(Fake)
	return s, ok
}
