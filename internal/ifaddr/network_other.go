//go:build !linux

package ifaddr

import (
	"net/netip"

	"github.com/goverbs/goverbs/internal/sys"
)

// SameNetwork fails on this platform.
func SameNetwork(_, _ netip.Addr) (bool, error) { return false, sys.ErrPlatform }
