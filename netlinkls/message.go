package netlinkls

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"syscall"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/mad/sa"
	"github.com/goverbs/goverbs/uverbs"
)

// A message is one netlink message, without its length.
type message struct {
	kind  uint16
	flags uint16
	seq   uint32
	data  []byte
}

const (
	kindAck        = 2 // NLMSG_ERROR
	kindResolve    = abi.RDMA_NL_LS<<10 | abi.RDMA_NL_LS_OP_RESOLVE
	kindSetTimeout = abi.RDMA_NL_LS<<10 | abi.RDMA_NL_LS_OP_SET_TIMEOUT
	kindIPResolve  = abi.RDMA_NL_LS<<10 | abi.RDMA_NL_LS_OP_IP_RESOLVE

	flagRequest = 1 // NLM_F_REQUEST
	flagAck     = 4 // NLM_F_ACK

	attrHeaderSize = 4
	attrTypeMask   = abi.RDMA_NLA_F_MANDATORY - 1

	// maxRequestSize is far above the 140 bytes of the longest that kernels send.
	maxRequestSize = 4096
)

var native = binary.NativeEndian

func align(n int) int { return (n + 3) &^ 3 }

// failure returns the reply that sends the kernel to the administrator.
func (m message) failure() message {
	return message{kind: m.kind, seq: m.seq, flags: abi.RDMA_NL_LS_F_ERR}
}

// ackError returns the error in an acknowledgement. Some kernels report
// success with a positive number.
func (m message) ackError() error {
	if len(m.data) < 4 {
		return errors.New("the acknowledgement is cut short")
	}
	if code := int32(native.Uint32(m.data)); code < 0 {
		return syscall.Errno(-code)
	}
	return nil
}

// A field says where an attribute of a request goes.
type field struct {
	size int
	set  func([]byte)
}

// decode fills in a request's header, and then those of its fields that are
// present. It refuses more than maxRequestSize bytes. The attribute parser in
// package nl panics on an unpadded tail.
func decode(b, header []byte, fields map[uint16]field) error {
	switch {
	case len(b) > maxRequestSize:
		return fmt.Errorf("the request has %d bytes: the limit is %d", len(b), maxRequestSize)
	case len(b) < align(len(header)):
		return fmt.Errorf("the request has %d bytes, too few for its header", len(b))
	}
	copy(header, b)
	seen := map[uint16]bool{}
	for b = b[align(len(header)):]; len(b) > 0; {
		if len(b) < attrHeaderSize {
			return errors.New("an attribute's header is cut short")
		}
		size, flagged := int(native.Uint16(b)), native.Uint16(b[2:])
		kind := flagged & attrTypeMask
		f, known := fields[kind]
		switch {
		case size < attrHeaderSize || size > len(b):
			return fmt.Errorf("attribute %d claims %d bytes, of %d", kind, size, len(b))
		case !known && flagged&abi.RDMA_NLA_F_MANDATORY != 0:
			return fmt.Errorf("attribute %d is mandatory and unknown", kind)
		case !known:
		case seen[kind]:
			return fmt.Errorf("attribute %d is repeated", kind)
		case size-attrHeaderSize != f.size:
			return fmt.Errorf("attribute %d has %d bytes, want %d", kind, size-attrHeaderSize, f.size)
		default:
			seen[kind] = true
			f.set(b[attrHeaderSize:size])
		}
		b = b[min(align(size), len(b)):]
	}
	return nil
}

func addr(b []byte) netip.Addr {
	a, _ := netip.AddrFromSlice(b) // decode has checked the size.
	return a
}

func decodePathRequest(b []byte) (PathRequest, error) {
	var r PathRequest
	var header abi.LSResolveHeader
	err := decode(b, abi.Bytes(&header), map[uint16]field{
		abi.LS_NLA_TYPE_SERVICE_ID: {8, func(b []byte) { r.ServiceID = native.Uint64(b); r.Mask |= sa.PathServiceID }},
		abi.LS_NLA_TYPE_DGID:       {16, func(b []byte) { r.DGID = addr(b); r.Mask |= sa.PathDGID }},
		abi.LS_NLA_TYPE_SGID:       {16, func(b []byte) { r.SGID = addr(b); r.Mask |= sa.PathSGID }},
		abi.LS_NLA_TYPE_TCLASS:     {1, func(b []byte) { r.TClass = b[0]; r.Mask |= sa.PathTClass }},
		abi.LS_NLA_TYPE_PKEY:       {2, func(b []byte) { r.PKey = uverbs.PKey(native.Uint16(b)); r.Mask |= sa.PathPKey }},
		abi.LS_NLA_TYPE_QOS_CLASS:  {2, func(b []byte) { r.QoSClass = native.Uint16(b); r.Mask |= sa.PathQoSClass }},
	})
	name, _, _ := bytes.Cut(header.DeviceName[:], []byte{0})
	r.Device, r.Port, r.Use = string(name), int(header.PortNum), PathUse(header.PathUse)
	switch {
	case err != nil:
		return PathRequest{}, err
	case r.Use > UseManagement:
		return PathRequest{}, fmt.Errorf("unknown %v", r.Use)
	case !r.DGID.IsValid():
		return PathRequest{}, errors.New("the request has no DGID")
	}
	return r, nil
}

func decodeAddrRequest(b []byte) (AddrRequest, error) {
	var header abi.LSIPResolveHeader
	var ips []netip.Addr
	add := func(b []byte) { ips = append(ips, addr(b)) }
	err := decode(b, abi.Bytes(&header), map[uint16]field{abi.LS_NLA_TYPE_IPV4: {4, add}, abi.LS_NLA_TYPE_IPV6: {16, add}})
	switch {
	case err != nil:
		return AddrRequest{}, err
	case len(ips) != 1:
		return AddrRequest{}, fmt.Errorf("the request has %d addresses, want 1", len(ips))
	}
	return AddrRequest{InterfaceIndex: int(header.IfIndex), IP: ips[0]}, nil
}

// appendAttr leaves out the mandatory bit, with which the kernel would not
// recognise the attribute.
func appendAttr(b []byte, kind uint16, value []byte) []byte {
	b = native.AppendUint16(b, uint16(attrHeaderSize+len(value)))
	b = native.AppendUint16(b, kind)
	b = append(b, value...)
	return append(b, make([]byte, align(len(value))-len(value))...)
}

func encodePaths(paths []Path, use PathUse) ([]byte, error) {
	if err := checkUsable(paths, use); err != nil {
		return nil, err
	}
	var b []byte
	for i, p := range paths {
		record, err := p.Record.MarshalBinary()
		if err != nil {
			return nil, fmt.Errorf("path %d: %w", i, err)
		}
		data := abi.PathRecData{Flags: uint32(p.Flags)}
		copy(data.PathRec[:], record)
		b = appendAttr(b, abi.LS_NLA_TYPE_PATH_RECORD, abi.Bytes(&data))
	}
	return b, nil
}

func encodeGID(gid netip.Addr) ([]byte, error) {
	if !gid.Is6() || gid.IsUnspecified() {
		return nil, fmt.Errorf("the answer, %v, is not a GID", gid)
	}
	return appendAttr(nil, abi.LS_NLA_TYPE_DGID, gid.AsSlice()), nil
}
