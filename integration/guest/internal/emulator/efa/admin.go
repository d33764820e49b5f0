package efa

import (
	"slices"

	"github.com/goverbs/goverbs/integration/guest/internal/emulator/pci"
)

type status byte

// runCommands executes the admin queue up to a count.
func (a *adapter) runCommands(end uint16) {
	r := a.registers[:]
	depth := get(le.Uint32(r[regCommandCaps:]), commandDepth)
	for ; a.commands != end; a.commands++ {
		at := uint64(uint32(a.commands)%depth) * adminEntrySize
		in, out := a.At(le.Uint64(r[regCommandBase:])+at, adminEntrySize), make([]byte, adminEntrySize)
		header := as[commandHeader](in)
		result := a.execute(header.Opcode, in, out)
		a.Count(pci.Commands)
		if result != ok && result != noResources && header.Opcode != createAH {
			a.Complain("command %d refused with status %d", header.Opcode, result)
		}
		a.Trace("command %d: %x -> %x", header.Opcode, in[4:20], out[8:16])
		*as[answerHeader](out) = answerHeader{Command: header.Id, Status: byte(result), Flags: phase(uint32(a.commands), depth)}
		pci.Publish(a.At(le.Uint64(r[regAnswerBase:])+at, adminEntrySize), out, 0)
	}
	a.Interrupt(int(get(le.Uint32(r[regAnswerCaps:]), answerVector)))
}

// phase is 1 on the first lap of a ring, and then alternates. Every ring has it in a lowest bit.
func phase(count, depth uint32) byte { return byte(^(count / depth) & 1) }

func (a *adapter) execute(opcode byte, in, out []byte) (result status) {
	if a.Is(pci.Exhausted) && slices.Contains([]byte{createQP, createAH, registerMR, createCQ, allocPD, allocUAR}, opcode) {
		return noResources
	}
	var n uint32
	switch opcode {
	case getFeature:
		return a.describe(as[getFeatureCommand](in).Feature_common.Id, as[getFeatureAnswer](out).U[:])
	case setFeature, getStats:
		return ok
	case allocPD:
		n, result = a.pds.add(new(struct{}), maxPDs)
		as[allocPDAnswer](out).Pd = uint16(n)
	case deallocPD:
		return a.pds.remove(uint32(as[deallocPDCommand](in).Pd))
	case allocUAR:
		n, result = a.uars.add(new(struct{}), maxPDs)
		as[allocUARAnswer](out).Uar = uint16(n)
	case deallocUAR:
		return a.uars.remove(uint32(as[deallocUARCommand](in).Uar))
	case createEQ:
		c := as[createEQCommand](in)
		n, result = a.eqs.add(&eq{depth: uint32(c.Depth), vector: int(c.Msix_vec), base: c.Ba.value()}, maxEQs)
		as[createEQAnswer](out).Eqn = uint16(n)
	case destroyEQ:
		return a.eqs.remove(uint32(as[destroyEQCommand](in).Eqn))
	case createCQ:
		return a.createCQ(as[createCQCommand](in), as[createCQAnswer](out))
	case destroyCQ:
		return a.cqs.remove(uint32(as[destroyCQCommand](in).Cq_idx))
	case registerMR:
		return a.registerMR(as[registerMRCommand](in), as[registerMRAnswer](out))
	case deregisterMR:
		return a.regions.remove(as[deregisterMRCommand](in).L_key - firstKey)
	case createAH:
		c := as[createAHCommand](in)
		as[createAHAnswer](out).Ah, result = a.createAH(c.Dest_addr, c.Pd)
	case destroyAH:
		return a.destroyAH(uint32(as[destroyAHCommand](in).Ah))
	case createQP:
		return a.createQP(as[createQPCommand](in), as[createQPAnswer](out))
	case modifyQP:
		c := as[modifyQPCommand](in)
		return a.qps.get(c.Qp_handle).modify(c)
	case queryQP:
		return a.qps.get(as[queryQPCommand](in).Qp_handle).query(as[queryQPAnswer](out))
	case destroyQP:
		return a.destroyQP(as[destroyQPCommand](in).Qp_handle)
	default:
		return badOpcode
	}
	return result
}
