package mlx5

import (
	"fmt"

	"github.com/goverbs/goverbs/integration/guest/internal/emulator/pci"
)

const (
	logCommandSlots = 5
	logCommandSize  = 6
	mailboxData     = 512
	mailboxSize     = 576
)

type status uint8

const (
	ok           status = 0x00
	badOpcode    status = 0x02
	badParameter status = 0x03
	badResource  status = 0x05

	// Software that keeps the rules can meet these.
	noResources status = 0x0f
	badQPState  status = 0x10
	badCQSize   status = 0x40
)

type handler func(a *adapter, in, out record) status

// handlers holds the commands by name. Each file adds its own.
var handlers = map[string]handler{}

func handle(h handler, names ...string) {
	for _, name := range names {
		handlers[name] = h
	}
}

// Nearly every command has an object's number in the low 24 bits of its third word.
func number(r record) uint32       { return be.Uint32(r[8:]) & 0xffffff }
func setNumber(r record, n uint32) { be.PutUint32(r[8:], n) }
func modifier(in record) uint32    { return uint32(be.Uint16(in[6:])) }

// runCommands executes the slots of the command queue whose bits are set.
func (a *adapter) runCommands(slots uint32) {
	// The command that makes the command EQ is polled for, and must raise no event.
	listener := a.listener(eventCommand)
	for i := range 1 << logCommandSlots {
		if slots>>i&1 == 0 {
			continue
		}
		place := a.At(a.commandQueue+uint64(i)<<logCommandSize, 1<<logCommandSize)
		slot := append([]byte(nil), place...)
		in, out := make(record, be.Uint32(slot[4:])), make(record, be.Uint32(slot[56:]))
		a.walk(slot[16:32], be.Uint64(slot[8:]), in, func(guest, ours []byte) { copy(ours, guest) })
		a.execute(in, out)
		a.walk(slot[32:48], be.Uint64(slot[48:]), out, func(guest, ours []byte) { copy(guest, ours) })
		slot[63] = 0 // delivered, and software's again
		pci.Publish(place, slot, 60)
	}
	if listener != nil && listener == a.listener(eventCommand) {
		listener.post(eventCommand, be.AppendUint32(nil, slots))
	}
}

// walk pairs a message with its first 16 bytes and its chain of mailboxes.
func (a *adapter) walk(head []byte, next uint64, message []byte, move func(guest, ours []byte)) {
	move(head, message)
	for done := len(head); done < len(message); done += mailboxData {
		box := a.At(next, mailboxSize)
		move(box[:mailboxData], message[done:])
		next = be.Uint64(box[560:])
	}
}

func (a *adapter) execute(in, out record) {
	opcode := uint32(be.Uint16(in))
	name, known := commandNames[opcode]
	if !known {
		name = fmt.Sprintf("%#x", opcode)
	}
	result := badOpcode
	if h := handlers[name]; h != nil {
		result = h(a, in, out)
	}
	out[0] = byte(result)
	a.Count(pci.Commands)
	if result == badOpcode || result == badParameter || result == badResource {
		a.Complain("%s, modifier %#x, refused with status %#x", name, modifier(in), result)
	}
	a.Trace("%s %x -> status %#x, %x", name, in[4:min(16, len(in))], result, out[8:min(16, len(out))])
}

// succeed serves the commands that need no effect, and the queries that may answer with zeros.
func succeed(*adapter, record, record) status { return ok }
