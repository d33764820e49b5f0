//go:build linux

package fakedev

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"slices"
	"strings"
	"syscall"
	"unsafe"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/sys"
)

var (
	le = binary.LittleEndian
	be = binary.BigEndian
)

// Call is a command as the kernel saw it.
type Call struct {
	// Name is such as "create QP" or "destroy PD".
	Name string
	// Args holds each input by name. Addresses, fds and user handles read as zeros, since they are
	// the caller's own. Each output gives its length, in two bytes.
	Args map[string][]byte
	Err  error
}

func destroys(name string) bool { return strings.HasPrefix(name, "destroy ") }

// role is what an attribute is for. The wire does not say.
type role uint8

const (
	input role = iota
	output
	// private is an input whose value means something only to the caller.
	private
	// reference is a handle, and descriptor an fd.
	reference
	descriptor
	created
)

type presence bool

const (
	optional presence = false
	needed   presence = true
)

type param struct {
	id       uint16
	name     string
	role     role
	presence presence
	// size is the length that it must have, if not zero.
	size uint16
}

type method struct {
	name   string
	run    func(*Kernel, *command) error
	params []param
}

var driverData = []param{{abi.UVERBS_ATTR_UHW_IN, "driver data", input, optional, 0}, {abi.UVERBS_ATTR_UHW_OUT, "driver response", output, optional, 0}}

func withDriverData(params ...param) []param { return append(params, driverData...) }

type argument struct {
	wire  *abi.IoctlAttr
	param *param
	// bytes is a copy of an input, or the caller's room for an output.
	bytes []byte
}

type command struct {
	Call
	args map[uint16]argument
}

const (
	headerSize = int(unsafe.Sizeof(abi.IoctlHdr{}))
	attrSize   = int(unsafe.Sizeof(abi.IoctlAttr{}))
)

// Ioctl implements [sys.Kernel].
func (k *Kernel) Ioctl(raw []byte) error {
	k.Lock()
	defer k.Unlock()
	c := &command{Call: Call{Args: map[string][]byte{}}, args: map[uint16]argument{}}
	c.Err = k.run(c, raw)
	if k.Called != nil {
		k.Called(c.Call)
	}
	return c.Err
}

func (k *Kernel) run(c *command, raw []byte) error {
	hdr := decode[abi.IoctlHdr](raw)
	id := sys.Method{Object: hdr.ObjectID, ID: hdr.MethodID}
	c.Name = fmt.Sprintf("method %#x of object %#x", id.ID, id.Object)
	m := coreMethods[id]
	if m == nil {
		m = k.Model.methods()[id]
	}
	switch {
	case int(hdr.Length) != len(raw) || len(raw) != headerSize+int(hdr.NumAttrs)*attrSize:
		return refuse(syscall.EINVAL, "%d attributes do not make a length of %d", hdr.NumAttrs, hdr.Length)
	case sys.DriverID(hdr.DriverID) != k.Model.Driver():
		return refuse(syscall.EINVAL, "the command is for driver %d", hdr.DriverID)
	case m == nil:
		return refuse(syscall.EPROTONOSUPPORT, "there is no %s", c.Name)
	}
	c.Name = m.name
	for at := headerSize; at < len(raw); at += attrSize {
		if err := k.parse(c, m, raw[at:at+attrSize]); err != nil {
			return err
		}
	}
	for _, p := range m.params {
		if p.presence == needed && !c.has(p.id) {
			return refuse(syscall.EINVAL, "%s lacks its %s", m.name, p.name)
		}
	}
	run := m.run
	if run == nil {
		var err error
		if run, err = c.unwrap(); err != nil {
			return err
		}
	}
	if k.hasContext == (id == getContext) {
		return refuse(syscall.EINVAL, "a context must be made first, and once")
	}
	if err := k.injected(c.Name); err != nil {
		return err
	}
	return run(k, c)
}

func (k *Kernel) parse(c *command, m *method, raw []byte) error {
	wire := (*abi.IoctlAttr)(unsafe.Pointer(&raw[0]))
	i := slices.IndexFunc(m.params, func(p param) bool { return p.id == wire.AttrID })
	switch {
	case i < 0 && wire.Flags&abi.UVERBS_ATTR_F_MANDATORY != 0:
		return refuse(syscall.EPROTONOSUPPORT, "%s has no attribute %#x", m.name, wire.AttrID)
	case i < 0:
		return nil
	}
	p := &m.params[i]
	a := argument{wire: wire, param: p}
	size := p.size
	switch {
	case c.has(p.id):
		return refuse(syscall.EINVAL, "%s: its %s is repeated", m.name, p.name)
	case (size != 0 || p.role >= reference) && wire.Len != size:
		return refuse(syscall.EINVAL, "%s: its %s has %d bytes, not %d", m.name, p.name, wire.Len, size)
	case p.role >= reference:
		a.bytes = bytes.Clone(raw[8:])
	case p.role != output && wire.Len <= 8:
		a.bytes = bytes.Clone(raw[8:][:wire.Len])
	case wire.Len > 0:
		if a.bytes = k.process.Memory(wire.Data, int(wire.Len)); a.bytes == nil {
			return refuse(syscall.EFAULT, "%s: its %s is at %#x", m.name, p.name, wire.Data)
		}
	}
	c.args[p.id] = a
	switch {
	case p.role == output && wire.Len > 0:
		c.Args[p.name] = le.AppendUint16(nil, wire.Len)
	case p.role == input && wire.Len > 0, p.role == reference:
		c.Args[p.name] = bytes.Clone(a.bytes)
	case p.role == private, p.role == descriptor:
		c.Args[p.name] = make([]byte, len(a.bytes))
	}
	return nil
}

func (c *command) has(id uint16) bool { return c.args[id].wire != nil }

// bytes returns an input, or the room for an output.
func (c *command) bytes(id uint16) []byte { return c.args[id].bytes }

// value returns an input of up to eight bytes, or zero if it is absent.
func (c *command) value(id uint16) uint64 { return decode[uint64](c.bytes(id)) }

// hide keeps part of an input out of the Call.
func (c *command) hide(id uint16, from, to int) {
	if a := c.args[id]; a.wire != nil && len(a.bytes) >= to {
		clear(c.Args[a.param.name][from:to])
	}
}

// reply fills as much of an output as there is room for.
func reply[T any](c *command, id uint16, v T) {
	if a := c.args[id]; a.wire != nil {
		clear(a.bytes[copy(a.bytes, abi.Bytes(&v)):])
		a.wire.Flags |= abi.UVERBS_ATTR_F_VALID_OUTPUT
	}
}

// decode reads a struct from b, as if zeros followed.
func decode[T any](b []byte) (v T) {
	copy(abi.Bytes(&v), b)
	return v
}

func zeros(b []byte) bool { return !slices.ContainsFunc(b, func(x byte) bool { return x != 0 }) }

func driverInput[T any](c *command) T { return decode[T](c.bytes(abi.UVERBS_ATTR_UHW_IN)) }

// driverReply is how drivers answer: they leave alone what they do not fill.
func driverReply[T any](c *command, v T) {
	if a := c.args[abi.UVERBS_ATTR_UHW_OUT]; a.wire != nil {
		copy(a.bytes, abi.Bytes(&v))
		a.wire.Flags |= abi.UVERBS_ATTR_F_VALID_OUTPUT
	}
}

func (c *command) driverRoom() int { return len(c.bytes(abi.UVERBS_ATTR_UHW_OUT)) }
