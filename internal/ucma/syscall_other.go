//go:build !linux

package ucma

import "github.com/goverbs/goverbs/internal/sys"

func openNode() (int, error)        { return 0, sys.ErrPlatform }
func write(int, mode, []byte) error { return sys.ErrPlatform }
