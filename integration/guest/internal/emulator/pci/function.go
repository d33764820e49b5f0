// Package pci makes a Go value appear in a QEMU guest as a PCI function with
// memory BARs, DMA and MSI-X.
package pci

import "encoding/binary"

var le = binary.LittleEndian

// A Device is the model behind a function. The bytes are in bus order.
type Device interface {
	Read(bar int, offset uint64, b []byte)
	Write(bar int, offset uint64, b []byte)
	// Switched tells that a switch has changed.
	Switched(Switch)
}

// Identity describes a function. BAR 5 is taken by the MSI-X table.
type Identity struct {
	Name           string
	Vendor, Device uint16
	Class          uint32
	BARSizes       [5]uint32 // powers of two, or zero
	Vectors        int
}

// Function is one PCI function. Its methods are for the calls of its Device and the steps
// given to After, during which the bus is locked.
type Function struct {
	Memory
	bus      *Bus
	name     string
	device   Device
	config   [256]byte
	writable [256]byte
	barSizes [6]uint32
	msix     msix
}

const (
	configBARs = 0x10
	configMSIX = 0x40
	configPCIe = 0x50
	msixBAR    = 5
)

// NewFunction builds the configuration space.
func NewFunction(id Identity, device Device) *Function {
	f := &Function{name: id.Name, device: device}
	c, w := f.config[:], f.writable[:]
	le.PutUint16(c[0:], id.Vendor)
	le.PutUint16(c[2:], id.Device)
	le.PutUint16(w[4:], 0x0547) // command
	le.PutUint16(c[6:], 0x0010) // status: has capabilities
	le.PutUint32(c[8:], id.Class<<8)
	le.PutUint16(c[0x2c:], id.Vendor)
	c[0x34] = configMSIX

	// QEMU's proxy treats every BAR as 32 bits wide.
	copy(f.barSizes[:], id.BARSizes[:])
	f.barSizes[msixBAR] = 2 * msixPending
	for i, size := range f.barSizes {
		le.PutUint32(w[configBARs+4*i:], -size)
	}

	c[configMSIX], c[configMSIX+1] = 0x11, configPCIe
	le.PutUint16(c[configMSIX+2:], uint16(id.Vectors-1))
	w[configMSIX+3] = msixEnabled | msixAllMasked
	le.PutUint32(c[configMSIX+4:], msixBAR)
	le.PutUint32(c[configMSIX+8:], msixPending|msixBAR)
	f.msix.init(id.Vectors)

	const gen3x16 = 16<<4 | 3
	c[configPCIe] = 0x10
	le.PutUint16(c[configPCIe+2:], 2) // version 2, an endpoint
	le.PutUint16(w[configPCIe+8:], 0x7fff)
	le.PutUint32(c[configPCIe+0x0c:], gen3x16)
	le.PutUint16(c[configPCIe+0x12:], gen3x16)

	for i := configSwitches; i < configCounters; i++ {
		w[i] = 0xff
	}
	return f
}

func (f *Function) writeConfig(offset int, b []byte) {
	for _, v := range b {
		old, mask := f.config[offset], f.writable[offset]
		f.config[offset] = old&^mask | v&mask
		if offset >= configSwitches && offset < configDelay && f.config[offset] != old {
			f.device.Switched(Switch(offset - configSwitches))
		}
		offset++
	}
	f.deliver()
}

// access serves a load or a store at a bus address.
func (f *Function) access(addr uint64, b []byte, write bool) {
	for bar, size := range f.barSizes {
		offset := addr - uint64(le.Uint32(f.config[configBARs+4*bar:]))
		switch {
		case offset >= uint64(size):
			continue
		case bar == msixBAR:
			f.accessTable(offset, b, write)
		case write:
			f.device.Write(bar, offset, b)
		default:
			f.device.Read(bar, offset, b)
		}
		return
	}
}
