// Package rsocket is net.Conn and net.Listener over RDMA, so that a server or a client written for
// TCP runs on RoCE, InfiniBand or iWARP unchanged.
//
// It speaks the stream protocol of librdmacm's rsockets, so the other end can be a C program, or
// one that runs under librspreload. Addresses are IP addresses and ports, but the ports are the
// connection manager's: a TCP client cannot reach an rsocket listener.
//
// The package opens the devices that it needs, shares them among connections, and closes them with
// the last. Each connection has its own protection domain and buffers.
//
// Errors are *net.OpError, apart from io.EOF, and match what they would on TCP: net.ErrClosed,
// os.ErrDeadlineExceeded, and syscall.ECONNREFUSED, ECONNRESET, EPIPE and ETIMEDOUT.
package rsocket
