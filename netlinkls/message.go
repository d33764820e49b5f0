package netlinkls

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/netlink"
	"github.com/goverbs/goverbs/mad/sa"
	"github.com/goverbs/goverbs/uverbs"
)

const (
	kindResolve    = abi.RDMA_NL_LS<<10 | abi.RDMA_NL_LS_OP_RESOLVE
	kindSetTimeout = abi.RDMA_NL_LS<<10 | abi.RDMA_NL_LS_OP_SET_TIMEOUT
	kindIPResolve  = abi.RDMA_NL_LS<<10 | abi.RDMA_NL_LS_OP_IP_RESOLVE

	// maxRequestSize is far above the 140 bytes of the longest that kernels send.
	maxRequestSize = 4096
)

var native = binary.NativeEndian

// failure returns the reply that makes the kernel ask the subnet administrator itself.
func failure(request netlink.Message) netlink.Message {
	return netlink.Message{Type: request.Type, Seq: request.Seq, Flags: abi.RDMA_NL_LS_F_ERR}
}

// A field says where an attribute of a request goes.
type field struct {
	size int
	set  func([]byte)
}

// decode fills in a request's header, and then those of its fields that are
// present. It refuses more than maxRequestSize bytes.
func decode(b, header []byte, fields map[uint16]field) error {
	if len(b) > maxRequestSize {
		return fmt.Errorf("the request has %d bytes: the limit is %d", len(b), maxRequestSize)
	}
	attrs, err := netlink.ParseAttrs(b, header)
	seen := map[uint16]bool{}
	for _, a := range attrs {
		id := a.Type &^ abi.RDMA_NLA_F_MANDATORY
		switch f, known := fields[id]; {
		case !known && id != a.Type:
			return fmt.Errorf("attribute %d is mandatory and unknown", id)
		case !known:
		case seen[id]:
			return fmt.Errorf("attribute %d is repeated", id)
		case len(a.Value) != f.size:
			return fmt.Errorf("attribute %d has %d bytes, want %d", id, len(a.Value), f.size)
		default:
			seen[id] = true
			f.set(a.Value)
		}
	}
	return err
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

// encodePaths leaves out the mandatory bit, as encodeGID does: the kernel would
// not recognise an attribute that had it.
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
		b = netlink.AppendAttr(b, abi.LS_NLA_TYPE_PATH_RECORD, abi.Bytes(&data))
	}
	return b, nil
}

func encodeGID(gid netip.Addr) ([]byte, error) {
	if !gid.Is6() || gid.IsUnspecified() {
		return nil, fmt.Errorf("the answer, %v, is not a GID", gid)
	}
	return netlink.AppendAttr(nil, abi.LS_NLA_TYPE_DGID, gid.AsSlice()), nil
}
