package netlinkls

import (
	"cmp"
	"errors"
	"fmt"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/mad"
)

// PathFlags say what a path is for.
type PathFlags uint32

// The flags. Every path is either primary or alternate.
const (
	FlagManagement     PathFlags = abi.IB_PATH_GMP
	FlagPrimary        PathFlags = abi.IB_PATH_PRIMARY
	FlagAlternate      PathFlags = abi.IB_PATH_ALTERNATE
	FlagOutbound       PathFlags = abi.IB_PATH_OUTBOUND
	FlagInbound        PathFlags = abi.IB_PATH_INBOUND
	FlagInboundReverse PathFlags = abi.IB_PATH_INBOUND_REVERSE // inbound, once reversed

	flagsManagement = FlagManagement | FlagOutbound | FlagInboundReverse
)

// A Path is one record of an answer.
type Path struct {
	Flags  PathFlags
	Record mad.PathRecord
}

// Paths are the three paths between two ports. Any may be nil.
type Paths struct {
	// Management carries the connection manager's messages, and the data too
	// unless the others are given. It must be Reversible.
	Management *mad.PathRecord
	// Outbound leads from this port to the peer.
	Outbound *mad.PathRecord
	// Inbound leads from the peer to this port, so its DLID is this port's.
	Inbound *mad.PathRecord
}

// A PathSet is the six paths that a connection can have. One is enough.
//
// Linux 6.1 and 6.12 drop the alternates, and take only the DLIDs of a
// connection's outbound and inbound paths.
type PathSet struct {
	Primary, Alternate Paths
}

// For picks the paths that a use calls for, and flags them:
//
//   - [UseAll] gets all that there are, the primary ones first.
//   - [UseUnidirectional] gets the primary outbound path.
//   - [UseManagement] gets the management paths.
//
// Where one is needed, a management path replaces a missing outbound path,
// and a reversible outbound path for a missing management one.
func (s PathSet) For(use PathUse) ([]Path, error) {
	switch use {
	case UseUnidirectional:
		record := cmp.Or(s.Primary.Outbound, s.Primary.Management)
		if record == nil {
			return nil, errors.New("the set has no primary path, outbound or for management")
		}
		return []Path{{FlagPrimary | FlagOutbound, *record}}, nil
	case UseAll, UseManagement:
		primary, err := s.Primary.pick(use, FlagPrimary)
		if err != nil {
			return nil, fmt.Errorf("PathSet.Primary: %w", err)
		}
		if s.Alternate == (Paths{}) {
			return primary, nil
		}
		alternate, err := s.Alternate.pick(use, FlagAlternate)
		if err != nil {
			return nil, fmt.Errorf("PathSet.Alternate: %w", err)
		}
		return append(primary, alternate...), nil
	}
	return nil, fmt.Errorf("unknown %v", use)
}

func (p Paths) pick(use PathUse, rank PathFlags) ([]Path, error) {
	management := cmp.Or(p.Management, p.Outbound)
	if management == nil || !management.Reversible {
		return nil, errors.New("no Reversible path for management")
	}
	paths := []Path{{rank | flagsManagement, *management}}
	if use == UseAll && p.Outbound != nil {
		paths = append(paths, Path{rank | FlagOutbound, *p.Outbound})
	}
	if use == UseAll && p.Inbound != nil {
		paths = append(paths, Path{rank | FlagInbound, *p.Inbound})
	}
	return paths, nil
}

const (
	maxPaths    = 64 // in one answer
	kernelTakes = 3  // paths that the kernel keeps, of those that suit the use
)

// checkUsable refuses an answer that the kernel would accept but could not use.
// It would fail the query or leave the route unset, and not ask the administrator.
func checkUsable(paths []Path, use PathUse) error {
	if len(paths) > maxPaths {
		return fmt.Errorf("the answer has %d paths: the limit is %d", len(paths), maxPaths)
	}
	// The kernel takes the paths that have all of suits. One of them must have all of needed.
	suits, needed := FlagPrimary|flagsManagement, FlagPrimary|flagsManagement
	switch use {
	case UseAll:
		suits, needed = FlagPrimary, FlagPrimary|FlagManagement
	case UseUnidirectional:
		suits, needed = FlagPrimary|FlagOutbound, FlagPrimary|FlagOutbound
	}
	taken, found := 0, false
	for i, p := range paths {
		if p.Flags&suits != suits || taken == kernelTakes {
			continue
		}
		taken++
		switch {
		case p.Flags&(FlagManagement|FlagOutbound|FlagInbound) == 0:
			return fmt.Errorf("path %d, flagged %#x, is not for management, outbound or inbound", i, p.Flags)
		case p.Record.DLID == 0:
			return fmt.Errorf("path %d has no DLID", i)
		}
		found = found || p.Flags&needed == needed
	}
	if !found {
		return fmt.Errorf("the kernel would take no path with the flags %#x: see PathSet.For", needed)
	}
	return nil
}
