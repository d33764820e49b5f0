//go:build !linux

package ifaddr

import "github.com/goverbs/goverbs/internal/sys"

// A Watcher needs Linux.
type Watcher struct{}

func Watch(func(Test), func()) (*Watcher, error) { return nil, sys.ErrPlatform }
func (*Watcher) CatchUp()                        {}
func (*Watcher) Missing() Test                   { return noneLost }
func (*Watcher) Close() error                    { return nil }

func list() ([]assignment, error) { return nil, sys.ErrPlatform }
