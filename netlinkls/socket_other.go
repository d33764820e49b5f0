//go:build !linux

package netlinkls

import "github.com/goverbs/goverbs/internal/sys"

func subscribe() (socket, error) { return nil, sys.ErrPlatform }
