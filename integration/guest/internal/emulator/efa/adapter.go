// Package efa emulates enough of an Elastic Fabric Adapter for Linux's efa
// driver, and for the programs above it.
package efa

import (
	"encoding/binary"
	"fmt"

	"github.com/goverbs/goverbs/integration/guest/internal/emulator/pci"
)

var le = binary.LittleEndian

const (
	barRegisters = 0
	barSends     = 2 // send rings live on the adapter, maxSendRing bytes for each QP
	barDoorbells = 4 // a page for each QP, then one for each CQ

	pageSize = 4096

	// Offsets in a doorbell page. None is zero, so that ignoring them shows.
	doorbellSend    = 0x40
	doorbellReceive = 0x80
	doorbellCQ      = 0xc0
)

type gid [16]byte

// Fabric is a set of adapters that reach each other. The zero value is empty.
type Fabric struct{ adapters map[gid]*adapter }

type adapter struct {
	*pci.Function
	fabric    *Fabric
	gid       gid
	registers [0x80]byte
	commands  uint16 // how many are done

	pds, uars table[struct{}]
	eqs       table[eq]
	cqs       table[cq]
	qps       table[qp]
	ahs       table[ah]
	regions   table[region]
}

// Add makes an adapter.
func (f *Fabric) Add() *pci.Function {
	n := len(f.adapters)
	a := &adapter{fabric: f, gid: gid{0: 0xfe, 1: 0x80, 8: 2, 14: 0xef, 15: byte(n + 1)}}
	a.Function = pci.NewFunction(pci.Identity{
		Name:   fmt.Sprint("efa_", n),
		Vendor: 0x1d0f, Device: 0xefa1, Class: 0x020000, Vectors: 16,
		BARSizes: [5]uint32{barRegisters: pageSize, barSends: maxQPs * maxSendRing, barDoorbells: 1024 * pageSize},
	}, a)
	if f.adapters == nil {
		f.adapters = map[gid]*adapter{}
	}
	f.adapters[a.gid] = a
	return a.Function
}

func (a *adapter) Switched(s pci.Switch) {
	for _, q := range a.qps {
		if s == pci.Holding && q != nil {
			q.run()
		}
	}
}

func (a *adapter) Read(bar int, offset uint64, _ []byte) {
	a.Complain("load from %#x of BAR %d, which is only for stores", offset, bar)
}

func (a *adapter) Write(bar int, offset uint64, b []byte) {
	switch {
	case bar == barSends:
		if q := a.qps.get(uint32(offset / maxSendRing)); q != nil && offset%maxSendRing < uint64(len(q.sendRing)) {
			copy(q.sendRing[offset%maxSendRing:], b)
		} else {
			a.Complain("store at %#x, outside any send ring", offset)
		}
	case len(b) != 4:
		a.Complain("store of %d bytes at %#x of BAR %d", len(b), offset, bar)
	case bar == barDoorbells:
		a.doorbell(uint32(offset/pageSize), offset%pageSize, le.Uint32(b))
	case offset < uint64(len(a.registers)):
		copy(a.registers[offset:], b)
		switch offset {
		case regCommandCount:
			a.runCommands(le.Uint16(b))
		case regReadRequest: // the driver never loads: the value is sent to it
			answer, which := make([]byte, registerAnswerSize), uint16(get(le.Uint32(b), readOffset))
			*as[registerAnswer](answer) = registerAnswer{uint16(get(le.Uint32(b), readID)), which, a.register(which)}
			pci.Publish(a.At(le.Uint64(a.registers[regReadAnswer:]), len(answer)), answer, 0)
		case regControl:
			a.commands = 0
		}
	}
}

func (a *adapter) register(offset uint16) uint32 {
	switch offset {
	case regVersion, regController:
		return 1
	case regCaps:
		return put(48, capsAddressBits) | put(10, capsResetTime)
	case regStatus:
		return statusReady | put(uint32(a.registers[regControl]&controlReset), statusResetting)
	}
	return 0
}

func (a *adapter) doorbell(page uint32, offset uint64, value uint32) {
	q, c := a.qps.get(page), a.cqs.get(page-maxQPs)
	switch {
	case q != nil && offset == doorbellSend:
		q.ringSends(uint16(value))
	case q != nil && offset == doorbellReceive:
		q.posted = uint16(value)
	case c != nil && offset == doorbellCQ:
		c.doorbell(value)
	default:
		a.Complain("no doorbell at %#x of page %d", offset, page)
	}
}
