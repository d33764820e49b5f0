package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"time"

	"github.com/goverbs/goverbs/uverbs"
)

const (
	// done is the client's answer to the server's addresses.
	done = "done\x00"
	// finished says that a side needs nothing more. The C tools have hung up by then.
	finished = "over\x00"

	// lingerTime outlasts the C tools' seven retransmissions, which are 67 ms apart or a little more.
	lingerTime = time.Second

	isItAPingpong = "check that it is ibpingpong or an ibv_*_pingpong, and that both ends or neither use an SRQ"
)

// An exchange is the TCP connection over which two sides swap addresses.
type exchange struct {
	*options
	conn net.Conn
}

// withTimeout runs one step, which ends early if the context does or if --timeout passes.
func (x exchange) withTimeout(ctx context.Context, step func() error) error {
	if x.timeout > 0 {
		if err := x.conn.SetDeadline(time.Now().Add(x.timeout)); err != nil {
			return err
		}
		// A pending deadline would slow each wait for a completion; see timing.Sleep.
		defer func() { _ = x.conn.SetDeadline(time.Time{}) }()
	}
	defer context.AfterFunc(ctx, func() { _ = x.conn.Close() })()
	err := step()
	if ctx.Err() != nil {
		return ctx.Err()
	}
	return err
}

func (x exchange) write(ctx context.Context, b []byte) error {
	return x.withTimeout(ctx, func() error {
		if _, err := x.conn.Write(b); err != nil {
			return fmt.Errorf("the peer hung up (%w); see what it printed, and %s", err, isItAPingpong)
		}
		return nil
	})
}

func (x exchange) read(ctx context.Context, what string, size int) ([]byte, error) {
	b := make([]byte, size)
	return b, x.withTimeout(ctx, func() error {
		switch n, err := io.ReadFull(x.conn, b); {
		case errors.Is(err, os.ErrDeadlineExceeded):
			return fmt.Errorf("the peer at %s sent %d of the %d bytes of its %s in %v; %s", x.conn.RemoteAddr(), n, size, what, x.timeout, isItAPingpong)
		case err != nil:
			return fmt.Errorf("the peer at %s hung up after %d of the %d bytes of its %s; see what it printed, and %s", x.conn.RemoteAddr(), n, size, what, isItAPingpong)
		}
		return nil
	})
}

func (x exchange) records() int {
	if x.srq {
		return sharedRecords
	}
	return 1
}

func (x exchange) sendAddresses(ctx context.Context, local []address) error {
	all := make([]address, x.records())
	copy(all, local)
	var b []byte
	for _, a := range all {
		b = a.appendRecord(b)
	}
	return x.write(ctx, b)
}

// receiveAddresses returns an address for each QP.
func (x exchange) receiveAddresses(ctx context.Context) ([]address, error) {
	var remote []address
	for range x.records() {
		record, err := x.read(ctx, "address", recordSize)
		if err != nil {
			return nil, err
		}
		a, err := parseRecord(record)
		if err != nil {
			return nil, err
		}
		// Any one field may be zero in an address that is in use: on EFA, the first QP's number is.
		if !x.srq || a != (address{}) {
			remote = append(remote, a)
		}
	}
	if len(remote) != x.qps {
		return nil, fmt.Errorf("the peer has %d QPs and this side %d; give both ends the same -q", len(remote), x.qps)
	}
	return remote, nil
}

func (x exchange) expect(ctx context.Context, word string) error {
	got, err := x.read(ctx, "answer", len(word))
	if err == nil && string(got) != word {
		return fmt.Errorf("the peer answered %q, not %q; %s", got, word, isItAPingpong)
	}
	return err
}

// linger keeps the QPs alive while the peer may still need them: if its last acknowledgement was
// lost, it will send again. Another ibpingpong says when it has finished. A C peer does not, and
// is given time instead.
func (x exchange) linger(ctx context.Context) {
	if x.transport != uverbs.RC && x.transport != uverbs.SRD || x.write(ctx, []byte(finished)) == nil && x.expect(ctx, finished) == nil {
		return
	}
	select {
	case <-ctx.Done():
	case <-time.After(lingerTime):
	}
}
