package peer

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"strconv"
	"syscall"
	"time"
)

// AcceptOne waits for one TCP client, on any of this machine's addresses, and then stops listening.
func AcceptOne(ctx context.Context, port uint16) (net.Conn, error) {
	listener, err := new(net.ListenConfig).Listen(ctx, "tcp", hostPort("", port))
	if err != nil {
		return nil, fmt.Errorf("%w; choose another port with -p", err)
	}
	defer listener.Close()
	defer context.AfterFunc(ctx, func() { _ = listener.Close() })()
	conn, err := listener.Accept()
	if err != nil {
		return nil, cmp.Or(ctx.Err(), err)
	}
	return conn, nil
}

// Dial connects to a server over TCP. A timeout of zero sets no limit.
func Dial(ctx context.Context, host string, port uint16, timeout time.Duration) (net.Conn, error) {
	conn, err := (&net.Dialer{Timeout: timeout}).DialContext(ctx, "tcp", hostPort(host, port))
	if errors.Is(err, syscall.ECONNREFUSED) {
		err = fmt.Errorf("%w; start the server first, with the same -p", err)
	}
	return conn, err
}

// IP returns the IP address of one end of a TCP connection.
func IP(a net.Addr) netip.Addr {
	tcp, _ := a.(*net.TCPAddr)
	return tcp.AddrPort().Addr().Unmap()
}

func hostPort(host string, port uint16) string {
	return net.JoinHostPort(host, strconv.Itoa(int(port)))
}
