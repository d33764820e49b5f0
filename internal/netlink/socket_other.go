//go:build !linux

package netlink

import "github.com/goverbs/goverbs/internal/sys"

func Dial(int) (*Conn, error)          { return nil, sys.ErrPlatform }
func (*Conn) Close() error             { return sys.ErrPlatform }
func (*Conn) send([]byte) error        { return sys.ErrPlatform }
func (*Conn) Receive() ([]byte, error) { return nil, sys.ErrPlatform }
