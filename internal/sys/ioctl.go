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

// A command, and copies of all that it points to, are built outside Go's heap, so that the kernel
// never sees the address of a stack, which may move.
// A device keeps one such mapping for good, and the pool serves commands that overlap.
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
// A brief call keeps its processor and holds up the collector, so it must wait for nothing but memory.
func (d *Device) CallLists(m Method, brief bool, lists ...[]Attr) error {
	if err := d.call(m, brief, lists...); err != nil {
		return d.explainLoss(err)
	}
	return nil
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
	clear(mem[length:])

	*(*abi.IoctlHdr)(unsafe.Pointer(&mem[0])) = abi.IoctlHdr{
		Length: uint16(length), ObjectID: m.Object, MethodID: m.ID, NumAttrs: uint16(count), DriverID: uint32(d.driver),
	}
	eachAttr(lists, mem, length, encode)
	if brief && d.fd >= 0 {
		err = errnoErr(ioctlNow(d.fd, mem))
	} else {
		err = d.kernel.Ioctl(mem[:length])
	}
	switch {
	case err == nil:
		eachAttr(lists, mem, length, decode)
	case errors.Is(err, syscall.EPROTONOSUPPORT), errors.Is(err, syscall.ENOTTY):
		return fmt.Errorf("%w by this kernel or driver (%w)", errors.ErrUnsupported, err)
	}
	return err
}

type direction bool

const (
	encode direction = false
	decode direction = true
)

// eachAttr copies between the attributes and the command in mem, whose payload begins at offset.
func eachAttr(lists [][]Attr, mem []byte, offset int, dir direction) {
	at := hdrSize
	for _, attrs := range lists {
		for i := range attrs {
			a := &attrs[i]
			if a.kind == attrAbsent {
				continue
			}
			switch wire := (*abi.IoctlAttr)(unsafe.Pointer(&mem[at])); {
			case dir == encode:
				a.encode(wire, mem[offset:offset+len(a.buf)])
			case a.kind == attrOut:
				copy(a.buf, mem[offset:])
			case a.kind == attrNew:
				*a.result = Handle(wire.Data)
			}
			at += attrSize
			offset += align8(len(a.buf))
		}
	}
}

func (a *Attr) encode(wire *abi.IoctlAttr, payload []byte) {
	*wire = abi.IoctlAttr{AttrID: a.id, Len: uint16(len(a.buf)), Flags: abi.UVERBS_ATTR_F_MANDATORY, Data: a.value}
	switch {
	case a.kind == attrValue:
		wire.Len = inlineSize
	case a.kind == attrIn && len(a.buf) <= inlineSize:
		copy(abi.Bytes(&wire.Data), a.buf)
	case a.kind == attrIn:
		copy(payload, a.buf)
		wire.Data = Address(payload)
	case a.kind == attrOut:
		wire.Data = Address(payload)
	}
}

// Invoke runs one of the older commands, which have no method of their own.
func (d *Device) Invoke(command uint32, in, out, driverIn, driverOut []byte) error {
	if len(driverIn)+len(driverOut) == 0 {
		if done, err := d.invokeByWrite(command, in, out); done {
			return d.explainLoss(err)
		}
	}
	return d.invokeBriefly(command, false, in, out, driverIn, driverOut)
}

// invokeBriefly is Invoke by ioctl, for a call that may be brief, as in CallLists.
func (d *Device) invokeBriefly(command uint32, brief bool, in, out, driverIn, driverOut []byte) error {
	return d.CallLists(Method{abi.UVERBS_OBJECT_DEVICE, abi.UVERBS_METHOD_INVOKE_WRITE}, brief, []Attr{
		Value(abi.UVERBS_ATTR_WRITE_CMD, uint64(command)),
		In(abi.UVERBS_ATTR_CORE_IN, in), Out(abi.UVERBS_ATTR_CORE_OUT, out),
		In(abi.UVERBS_ATTR_UHW_IN, driverIn), Out(abi.UVERBS_ATTR_UHW_OUT, driverOut),
	})
}
