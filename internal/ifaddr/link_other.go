//go:build !linux

package ifaddr

import "github.com/goverbs/goverbs/internal/sys"

func Links() ([]Link, error)         { return nil, sys.ErrPlatform }
func RunningMTU(uint32, [6]byte) int { return 0 }
