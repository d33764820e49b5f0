// Package wire packs structs into the big-endian bit fields of management
// datagrams.
//
// A field's tag gives its offset and width in bits, counted from the top bit
// of the first byte: `wire:"352,20"`. A field may be an unsigned integer, a
// bool, a netip.Addr, a byte array, a NUL-padded string, or a struct of these,
// whose own offsets start from its field's. Bits that belong to no field are
// reserved: written as zero and ignored when read.
package wire

import (
	"bytes"
	"encoding"
	"fmt"
	"net/netip"
	"reflect"
	"strings"
	"sync"
	"unsafe"

	"github.com/goverbs/goverbs/uverbs"
)

// Attribute is a pointer to a T that encodes and decodes itself.
type Attribute[T any] interface {
	*T
	encoding.BinaryMarshaler
	encoding.BinaryUnmarshaler
}

// Enum returns the name at index v, or else a text such as "Selector(7)".
func Enum[T ~uint8](v T, names ...string) string {
	if int(v) < len(names) && names[v] != "" {
		return names[v]
	}
	return fmt.Sprintf("%s(%d)", reflect.TypeFor[T]().Name(), uint8(v))
}

// A Layout is the wire form of a T.
type Layout[T any] struct {
	size   int
	fields func() []field
}

type field struct {
	name          string
	typ           reflect.Type
	kind          reflect.Kind
	at            uintptr // the offset in the Go struct
	offset, width int
}

// New returns the layout of a T in size bytes. Its first use panics if T's
// tags are malformed, overlap or do not fit.
func New[T any](size int) Layout[T] {
	return Layout[T]{size, sync.OnceValue(func() []field {
		t := reflect.TypeFor[T]()
		fields := flatten(t, field{name: t.Name(), width: size * 8})
		used := make([]bool, size*8)
		for _, f := range fields {
			for bit := f.offset; bit < f.offset+f.width; bit++ {
				if used[bit] {
					panic("wire: " + f.name + " overlaps another field")
				}
				used[bit] = true
			}
		}
		return fields
	})}
}

var addrType = reflect.TypeFor[netip.Addr]()

func flatten(t reflect.Type, parent field) []field {
	var fields []field
	for sf := range t.Fields() {
		f := field{name: parent.name + "." + sf.Name, typ: sf.Type, kind: sf.Type.Kind(), at: parent.at + sf.Offset}
		_, err := fmt.Sscanf(sf.Tag.Get("wire"), "%d,%d", &f.offset, &f.width)
		if err != nil || f.offset < 0 || f.width <= 0 || f.offset+f.width > parent.width {
			panic("wire: " + f.name + " has a bad tag")
		}
		f.offset += parent.offset
		switch {
		case sf.Type.Kind() == reflect.Struct && sf.Type != addrType:
			fields = append(fields, flatten(sf.Type, f)...)
		case f.holds(sf.Type):
			fields = append(fields, f)
		default:
			panic("wire: " + f.name + " has a tag that does not suit its type")
		}
	}
	return fields
}

func (f *field) holds(t reflect.Type) bool {
	aligned := f.offset%8 == 0 && f.width%8 == 0
	switch t.Kind() {
	case reflect.Bool:
		return f.width == 1
	case reflect.Uint8, reflect.Uint16, reflect.Uint32, reflect.Uint64:
		return f.width <= t.Bits()
	case reflect.Array:
		return aligned && t.Elem().Kind() == reflect.Uint8 && f.width == 8*t.Len()
	case reflect.String:
		return aligned
	default:
		return aligned && t == addrType && f.width == 128
	}
}

func (f *field) bytes(b []byte) []byte { return b[f.offset/8:][:f.width/8] }

// put ORs n into the field, working up from its low end a byte at a time.
func (f *field) put(b []byte, n uint64) {
	for end := f.offset + f.width; end > f.offset; {
		shift := -end & 7
		b[(end-1)/8] |= byte(n << shift)
		n >>= 8 - shift
		end -= 8 - shift
	}
}

func (f *field) get(b []byte) uint64 {
	end := f.offset + f.width
	b = b[f.offset>>3 : (end+7)>>3]
	var n uint64
	for _, c := range b[:len(b)-1] {
		n = n<<8 | uint64(c)
	}
	spare := -end & 7
	return (n<<(8-spare) | uint64(b[len(b)-1]>>spare)) & (1<<f.width - 1)
}

// Marshal encodes v. A value too large for its field is an error. The zero
// netip.Addr is the all-zero GID, and an IPv4 address is mapped into IPv6.
func (l Layout[T]) Marshal(v *T) ([]byte, error) {
	b := make([]byte, l.size)
	for _, f := range l.fields() {
		switch fv := reflect.NewAt(f.typ, unsafe.Add(unsafe.Pointer(v), f.at)).Elem(); f.kind {
		case reflect.Bool:
			if fv.Bool() {
				f.put(b, 1)
			}
		case reflect.Array:
			copy(f.bytes(b), fv.Bytes())
		case reflect.String:
			s := fv.String()
			if len(s) > f.width/8 || strings.ContainsRune(s, 0) {
				return nil, fmt.Errorf("%w: %s is %q: the limit is %d bytes, none of them NUL", uverbs.ErrInvalid, f.name, s, f.width/8)
			}
			copy(f.bytes(b), s)
		case reflect.Struct:
			addr, _ := reflect.TypeAssert[netip.Addr](fv)
			gid := addr.As16()
			copy(f.bytes(b), gid[:])
		default:
			n := fv.Uint()
			if n>>f.width != 0 {
				return nil, fmt.Errorf("%w: %s is %d: the limit is %d", uverbs.ErrInvalid, f.name, n, uint64(1)<<f.width-1)
			}
			f.put(b, n)
		}
	}
	return b, nil
}

// Unmarshal decodes b, which must be exactly the layout's size, into v. It stores
// without reflection, because every rdma_cm connection decodes a path record.
func (l Layout[T]) Unmarshal(b []byte, v *T) error {
	if len(b) != l.size {
		return fmt.Errorf("%s has %d bytes, want %d", reflect.TypeFor[T]().Name(), len(b), l.size)
	}
	fields := l.fields()
	for i := range fields {
		f := &fields[i]
		switch p := unsafe.Add(unsafe.Pointer(v), f.at); f.kind {
		case reflect.Bool, reflect.Uint8:
			*(*uint8)(p) = uint8(f.get(b))
		case reflect.Uint16:
			*(*uint16)(p) = uint16(f.get(b))
		case reflect.Uint32:
			*(*uint32)(p) = uint32(f.get(b))
		case reflect.Uint64:
			*(*uint64)(p) = f.get(b)
		case reflect.Array:
			copy(unsafe.Slice((*byte)(p), f.width/8), f.bytes(b))
		case reflect.String:
			text, _, _ := bytes.Cut(f.bytes(b), []byte{0})
			*(*string)(p) = string(text)
		case reflect.Struct:
			addr := (*netip.Addr)(p)
			if *addr = netip.AddrFrom16([16]byte(f.bytes(b))); *addr == netip.IPv6Unspecified() {
				*addr = netip.Addr{}
			}
		}
	}
	return nil
}

// Prefix decodes the start of b, which may be longer than the layout.
func (l Layout[T]) Prefix(b []byte) (v T, err error) {
	err = l.Unmarshal(b[:min(len(b), l.size)], &v)
	return v, err
}
