package netlinkls

import (
	"context"
	"fmt"
	"net/netip"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/mad"
	"github.com/goverbs/goverbs/mad/sa"
	"github.com/goverbs/goverbs/uverbs"
)

// A PathResolver finds paths. It is called concurrently, and should return
// when its context ends. After an error the kernel asks the administrator.
type PathResolver interface {
	// ResolvePath returns paths flagged for the request's use, as
	// [PathSet.For] does, and at most 64. The server only reads them, so they
	// may be shared among calls.
	ResolvePath(context.Context, PathRequest) ([]Path, error)
}

// PathResolverFunc makes a function a [PathResolver].
type PathResolverFunc func(context.Context, PathRequest) ([]Path, error)

// ResolvePath calls f.
func (f PathResolverFunc) ResolvePath(ctx context.Context, r PathRequest) ([]Path, error) {
	return f(ctx, r)
}

// An AddrResolver finds the GID of an IP address. It is called as a
// [PathResolver] is. The kernel has no fallback for these requests. Answered
// or not, each takes the whole timeout of the program that caused it.
type AddrResolver interface {
	ResolveAddr(context.Context, AddrRequest) (gid netip.Addr, err error)
}

// AddrResolverFunc makes a function an [AddrResolver].
type AddrResolverFunc func(context.Context, AddrRequest) (netip.Addr, error)

// ResolveAddr calls f.
func (f AddrResolverFunc) ResolveAddr(ctx context.Context, r AddrRequest) (netip.Addr, error) {
	return f(ctx, r)
}

// A PathUse says what the kernel wants a path for.
type PathUse uint8

// The uses.
const (
	// UseAll wants every path of a connection. Kernels send it for all
	// reversible queries, which include those of the connection manager.
	UseAll PathUse = abi.LS_RESOLVE_PATH_USE_ALL
	// UseUnidirectional wants one outbound path, for datagrams.
	UseUnidirectional PathUse = abi.LS_RESOLVE_PATH_USE_UNIDIRECTIONAL
	// UseManagement wants reversible paths for management datagrams. Linux 6.1
	// and 6.12 never send it.
	UseManagement PathUse = abi.LS_RESOLVE_PATH_USE_GMP
)

func (u PathUse) String() string {
	if u > UseManagement {
		return fmt.Sprintf("PathUse(%d)", uint8(u))
	}
	return [...]string{"all", "unidirectional", "management"}[u]
}

// A PathRequest asks for the paths between two ports. Numbers are in host
// order.
type PathRequest struct {
	Device string
	Port   int
	Use    PathUse

	// Mask says which of the fields below the kernel gave. The rest are zero.
	Mask       sa.PathMask
	SGID, DGID netip.Addr
	ServiceID  uint64
	PKey       uverbs.PKey
	TClass     uint8 // the traffic class
	QoSClass   uint16
}

// Query returns the request as arguments for [sa.Client.Path].
func (r PathRequest) Query() (mad.PathRecord, sa.PathMask) {
	query := mad.PathRecord{
		SGID: r.SGID, DGID: r.DGID, ServiceID: r.ServiceID,
		PKey: r.PKey, TClass: r.TClass, QoSClass: r.QoSClass, NumbPath: 1,
	}
	mask := r.Mask | sa.PathNumbPath
	if r.Use != UseUnidirectional {
		query.Reversible = true
		mask |= sa.PathReversible
	}
	return query, mask
}

func (r PathRequest) String() string {
	return fmt.Sprintf("path from %s port %d to %v (%v)", r.Device, r.Port, r.DGID, r.Use)
}

// An AddrRequest asks for the GID of an IP address.
type AddrRequest struct {
	InterfaceIndex int // of the IPoIB interface that leads to it
	IP             netip.Addr
}

func (r AddrRequest) String() string {
	return fmt.Sprintf("GID of %v through interface %d", r.IP, r.InterfaceIndex)
}
