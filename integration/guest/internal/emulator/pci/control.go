package pci

import "time"

// The guest's rdmaadapter script stages faults and reads counts through the end of the
// configuration space, which needs no driver.
const (
	configSwitches = 0xc0 // a byte each
	configDelay    = 0xc8 // in microseconds
	configLeaving  = 0xcc // a byte
	configCounters = 0xd0 // 32 bits each
)

// A Switch is a fault that the guest can turn on and off.
type Switch int

const (
	PortDown   Switch = iota
	Dropping          // the link loses all that it carries
	Holding           // programs' send queues stand still
	Exhausted         // the firmware makes no more objects
	Broken            // a fatal error
	Renumbered        // the subnet manager has given the port another LID
	Moved             // it has given the port another subnet prefix
	Virtual           // the port requires a GRH, which the driver learns only when it starts
)

// A Counter is something that the guest can have counted.
type Counter int

const (
	Commands Counter = iota
	BlueFlames
)

// Is reports whether a switch is on.
func (f *Function) Is(s Switch) bool { return f.config[configSwitches+s] != 0 }

// Leaving reports whether the guest is taking the function from its driver. The kernel then destroys a
// program's queues before it takes away the program's doorbells (uverbs_destroy_ufile_hw).
func (f *Function) Leaving() bool { return f.config[configLeaving] != 0 }

// Delay is the time from a program's doorbell to its work. With zero, the work is done within the store.
func (f *Function) Delay() time.Duration {
	return time.Duration(le.Uint32(f.config[configDelay:])) * time.Microsecond
}

// Count adds one to a counter.
func (f *Function) Count(c Counter) {
	word := f.config[configCounters+4*c:]
	le.PutUint32(word, le.Uint32(word)+1)
}
