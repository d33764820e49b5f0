package sys

import (
	"errors"
	"fmt"
	"math"
	"os"
	"runtime"
	"sync"
	"syscall"
	"unsafe"

	"github.com/goverbs/goverbs/internal/abi"
)

// Handle is the kernel's name for an object within one open device.
type Handle uint32

// Method names an ioctl method by its kind of object and its number.
type Method struct{ Object, ID uint16 }

type attrKind uint8

const (
	attrAbsent attrKind = iota
	attrIn
	attrOut
	attrValue
	attrRef
	attrNew
)

// Attr is one argument of a method. The zero Attr is left out of the command.
type Attr struct {
	id     uint16
	kind   attrKind
	value  uint64
	buf    []byte
	result *Handle
}

// In passes bytes to the kernel. With none, the attribute is left out.
func In(id uint16, b []byte) Attr { return bytesAttr(id, attrIn, b) }

// Out receives bytes from the kernel, zero where it writes none. With no room, the attribute is left out.
func Out(id uint16, b []byte) Attr { return bytesAttr(id, attrOut, b) }

func bytesAttr(id uint16, kind attrKind, b []byte) Attr {
	if len(b) == 0 {
		return Attr{}
	}
	return Attr{id: id, kind: kind, buf: b}
}

// Value passes a 64-bit constant.
func Value(id uint16, v uint64) Attr { return Attr{id: id, kind: attrValue, value: v} }

// Ref passes an existing object or fd.
func Ref(id uint16, h Handle) Attr { return Attr{id: id, kind: attrRef, value: uint64(h)} }

// New receives the handle or fd of the object that the method creates.
func New(id uint16, h *Handle) Attr { return Attr{id: id, kind: attrNew, result: h} }

const (
	hdrSize  = int(unsafe.Sizeof(abi.IoctlHdr{}))
	attrSize = int(unsafe.Sizeof(abi.IoctlAttr{}))
	// inlineSize is the longest input that travels inside its attribute.
	inlineSize = 8
)

// A command and its buffers are copied to a scratch mapping outside Go's heap, so that the kernel
// never sees the address of a stack, which may move. Each device keeps one mapping, and this pool
// serves concurrent commands.
var scratches sync.Pool

func (d *Device) releaseScratch(m *Mapping) {
	if !d.scratch.CompareAndSwap(nil, m) {
		scratches.Put(m)
	}
}

func (d *Device) acquireScratch(size int) (*Mapping, error) {
	m := d.scratch.Swap(nil)
	if m == nil {
		m, _ = scratches.Get().(*Mapping)
	}
	if m != nil && len(m.Bytes) >= size {
		return m, nil
	}
	m, err := MapAnonymous(max(size, os.Getpagesize()))
	if err == nil {
		runtime.AddCleanup(m, munmap, m.Bytes)
	}
	return m, err
}

func align8(n int) int { return (n + 7) &^ 7 }

// Call runs a method. Outputs are written only if it succeeds.
func (d *Device) Call(m Method, attrs ...Attr) error { return d.CallLists(m, false, attrs) }

// CallLists is Call with the attributes in several lists, since joining them would move them to the heap.
// A brief call is a raw system call. That is cheaper, but blocks the scheduler's P and the garbage
// collector, so the command must not sleep except to allocate memory.
func (d *Device) CallLists(m Method, brief bool, lists ...[]Attr) error {
	return d.explainLoss(d.call(m, brief, lists...))
}

func (d *Device) call(m Method, brief bool, lists ...[]Attr) error {
	count, payload := 0, 0
	for _, attrs := range lists {
		for i := range attrs {
			if a := &attrs[i]; len(a.buf) > math.MaxUint16 {
				return fmt.Errorf("an attribute of %d bytes does not fit a command: %w", len(a.buf), syscall.E2BIG)
			} else if a.kind != attrAbsent {
				count++
				payload += align8(len(a.buf))
			}
		}
	}
	length := hdrSize + count*attrSize
	scratch, err := d.acquireScratch(length + payload)
	if err != nil {
		return err
	}
	defer d.releaseScratch(scratch)
	mem := scratch.Bytes[:length+payload]
	*(*abi.IoctlHdr)(unsafe.Pointer(&mem[0])) = abi.IoctlHdr{
		Length: uint16(length), ObjectID: m.Object, MethodID: m.ID, NumAttrs: uint16(count), DriverID: uint32(d.driver),
	}
	wire := unsafe.Slice((*abi.IoctlAttr)(unsafe.Pointer(&scratch.Bytes[hdrSize])), count)
	encode(lists, wire, mem[length:])
	if brief && d.fd >= 0 {
		err = errnoErr(rawIoctl(d.fd, mem))
	} else {
		err = d.kernel.Ioctl(mem[:length])
	}
	switch {
	case err == nil:
		decode(lists, wire, mem[length:])
	case errors.Is(err, syscall.EPROTONOSUPPORT), errors.Is(err, syscall.ENOTTY):
		return fmt.Errorf("%w by this kernel or driver (%w)", errors.ErrUnsupported, err)
	}
	return err
}

// encode fills in wire, and copies the inputs that do not fit there to payload.
func encode(lists [][]Attr, wire []abi.IoctlAttr, payload []byte) {
	clear(payload)
	n, offset := 0, 0
	for _, attrs := range lists {
		for i := range attrs {
			a := &attrs[i]
			if a.kind == attrAbsent {
				continue
			}
			w := &wire[n]
			*w = abi.IoctlAttr{AttrID: a.id, Len: uint16(len(a.buf)), Flags: abi.UVERBS_ATTR_F_MANDATORY, Data: a.value}
			switch {
			case a.kind == attrValue:
				w.Len = inlineSize
			case a.kind == attrOut:
				w.Data = Address(payload[offset:])
			case len(a.buf) > inlineSize:
				copy(payload[offset:], a.buf)
				w.Data = Address(payload[offset:])
			case a.kind == attrIn:
				copy(abi.Bytes(&w.Data), a.buf)
			}
			n, offset = n+1, offset+align8(len(a.buf))
		}
	}
}

// decode copies the outputs back from what encode laid out.
func decode(lists [][]Attr, wire []abi.IoctlAttr, payload []byte) {
	n, offset := 0, 0
	for _, attrs := range lists {
		for i := range attrs {
			a := &attrs[i]
			switch a.kind {
			case attrAbsent:
				continue
			case attrOut:
				copy(a.buf, payload[offset:])
			case attrNew:
				*a.result = Handle(wire[n].Data)
			}
			n, offset = n+1, offset+align8(len(a.buf))
		}
	}
}
