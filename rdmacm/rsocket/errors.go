package rsocket

import (
	"context"
	"errors"
	"fmt"
	"net"
	"syscall"
)

// ErrProtocol is why a connection has ended, or was never made, when the peer broke the protocol.
var ErrProtocol = errors.New("the peer broke the rsocket protocol")

const network = "rdma"

var (
	errWriteClosed = fmt.Errorf("this side has closed the connection for writing: %w", syscall.EPIPE)
	errPeerClosed  = fmt.Errorf("the peer has closed the connection: %w", syscall.EPIPE)
)

func violation(format string, args ...any) error {
	return fmt.Errorf("%w: %s", ErrProtocol, fmt.Sprintf(format, args...))
}

// opError wraps every error that leaves the package.
func opError(op string, source, addr net.Addr, err error) error {
	if err == nil {
		return nil
	}
	if _, ok := err.(net.Error); !ok && (errors.Is(err, syscall.ETIMEDOUT) || errors.Is(err, context.DeadlineExceeded)) { //nolint:errorlint // net.OpError does not unwrap.
		err = timeoutError{err}
	}
	return &net.OpError{Op: op, Net: network, Source: source, Addr: addr, Err: err}
}

// closedError is the error of a call to a nil or zero Conn or Listener.
func closedError(op string) error { return opError(op, nil, nil, net.ErrClosed) }

// timeoutError shows a wrapped timeout to net.OpError, which asks only the outermost error.
type timeoutError struct{ error }

func (timeoutError) Timeout() bool   { return true }
func (e timeoutError) Unwrap() error { return e.error }

// temporaryError is an error from Accept after which net/http and gRPC try again.
type temporaryError struct{ error }

func (temporaryError) Temporary() bool { return true }
func (temporaryError) Timeout() bool   { return false }
func (e temporaryError) Unwrap() error { return e.error }
