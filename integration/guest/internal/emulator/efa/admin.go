package efa

import (
	"slices"

	"github.com/goverbs/goverbs/integration/guest/internal/emulator/pci"
)

type status byte

const (
	ok           status = 0
	noResources  status = 1
	badOpcode    status = 3
	badParameter status = 5
)

const (
	createQP = iota + 1
	modifyQP
	queryQP
	destroyQP
	createAH
	destroyAH
	registerMR
	deregisterMR
	createCQ
	destroyCQ
	getFeature
	setFeature
	getStats
	allocPD
	deallocPD
	allocUAR
	deallocUAR
	createEQ
	destroyEQ
)

// runCommands executes the admin queue up to a count. Commands and answers have 64 bytes.
func (a *adapter) runCommands(end uint16) {
	r := a.registers[:]
	depth := le.Uint16(r[regCommandCaps:])
	for ; a.commands != end; a.commands++ {
		at := uint64(a.commands%depth) * 64
		in, out := a.At(le.Uint64(r[regCommandBase:])+at, 64), make([]byte, 64)
		result := a.execute(in, out)
		a.Count(pci.Commands)
		if result != ok && result != noResources && in[2] != createAH {
			a.Complain("command %d refused with status %d", in[2], result)
		}
		a.Trace("command %d: %x -> %x", in[2], in[4:20], out[8:16])
		copy(out, in[:2])
		out[2], out[3] = byte(result), phase(uint32(a.commands), uint32(depth))
		pci.Publish(a.At(le.Uint64(r[regAnswerBase:])+at, 64), out, 0)
	}
	a.Interrupt(int(r[regAnswerCaps+3]))
}

// phase is 1 on the first lap of a ring, and then alternates.
func phase(count, depth uint32) byte { return byte(^(count / depth) & 1) }

func (a *adapter) execute(in, out []byte) (result status) {
	short, long := uint32(le.Uint16(in[4:])), le.Uint32(in[4:]) // the object that is meant
	if a.Is(pci.Exhausted) && slices.Contains([]byte{createQP, createAH, registerMR, createCQ, allocPD, allocUAR}, in[2]) {
		return noResources
	}
	switch in[2] {
	case getFeature:
		return a.describe(in[17], out[8:])
	case setFeature, getStats:
		return ok
	case allocPD:
		_, result = a.pds.add(new(struct{}), maxPDs, out)
	case deallocPD:
		return a.pds.remove(short)
	case allocUAR:
		_, result = a.uars.add(new(struct{}), maxPDs, out)
	case deallocUAR:
		return a.uars.remove(short)
	case createEQ:
		_, result = a.eqs.add(&eq{depth: short, vector: int(in[6]), base: le.Uint64(in[8:])}, maxEQs, out)
	case destroyEQ:
		return a.eqs.remove(short)
	case createCQ:
		return a.createCQ(in, out)
	case destroyCQ:
		return a.cqs.remove(short)
	case registerMR:
		return a.registerMR(in, out)
	case deregisterMR:
		return a.regions.remove(long - firstKey)
	case createAH:
		return a.createAH(gid(in[4:]), le.Uint16(in[20:]), out)
	case destroyAH:
		return a.destroyAH(short)
	case createQP:
		return a.createQP(in, out)
	case modifyQP:
		return a.qps.get(le.Uint32(in[8:])).modify(in)
	case queryQP:
		return a.qps.get(long).query(out)
	case destroyQP:
		return a.destroyQP(long)
	default:
		return badOpcode
	}
	return result
}
