//go:build !linux

package ifaddr

import (
	"net/netip"

	"github.com/goverbs/goverbs/internal/sys"
)

// A Watcher needs Linux.
type Watcher struct{}

func Watch(func(Test), func()) (*Watcher, error) { return nil, sys.ErrPlatform }
func (*Watcher) CatchUp()                        {}
func (*Watcher) Missing() Test                   { return noneLost }
func (*Watcher) Close() error                    { return nil }

func list() ([]assignment, error)                          { return nil, sys.ErrPlatform }
func Links() ([]Link, error)                               { return nil, sys.ErrPlatform }
func RunningMTU(uint32, [6]byte) int                       { return 0 }
func InterfaceName(uint32) (string, error)                 { return "", nil }
func SourceAddress(netip.Addr, string) (netip.Addr, error) { return netip.Addr{}, sys.ErrPlatform }
