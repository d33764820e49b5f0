package link

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"sync"

	"github.com/goverbs/goverbs/rdmacm/rsocket"
)

// A socketJob writes the pattern to an rsocket and ends its stream, while it reads and checks the
// peer's. Then it closes.
type socketJob struct {
	Config      rsocket.Config
	Write, Read int
	// Abrupt closes after the last write, and reads nothing. Mute writes nothing, not even the end.
	Abrupt, Mute bool
}

func (t *task) runSocket(ctx context.Context) {
	conn, err := t.openSocket(ctx)
	if t.failed("open", err) {
		return
	}
	defer context.AfterFunc(ctx, func() { conn.Close() })()
	var reading sync.WaitGroup
	if !t.Socket.Abrupt {
		reading.Go(func() { t.failed("read", t.consume(conn)) })
	}
	if !t.Socket.Mute {
		t.failed("write", t.produce(conn))
	}
	reading.Wait()
	t.failed("close", conn.Close())
}

func (t *task) openSocket(ctx context.Context) (*rsocket.Conn, error) {
	if !t.Server {
		return (&rsocket.Dialer{Config: t.Socket.Config}).Dial(ctx, t.serverAddress().String())
	}
	listener, err := (&rsocket.ListenConfig{Config: t.Socket.Config}).Listen(t.serverAddress().String())
	if err != nil {
		return nil, err
	}
	defer listener.Close()
	defer context.AfterFunc(ctx, func() { listener.Close() })()
	t.report(report{Ready: true})
	return listener.AcceptConn()
}

func (t *task) produce(conn *rsocket.Conn) error {
	rng := rand.New(rand.NewPCG(t.Seed, 0))
	for at := 0; at < t.Socket.Write; {
		n, err := conn.Write(pattern()[at%period:][:min(1+rng.IntN(1<<rng.IntN(17)), t.Socket.Write-at)])
		if at += n; err != nil {
			return err
		}
	}
	if t.Socket.Abrupt {
		return nil
	}
	return conn.CloseWrite()
}

func (t *task) consume(conn *rsocket.Conn) error {
	buf := make([]byte, 30_000)
	for at := 0; ; {
		n, err := conn.Read(buf)
		if !bytes.Equal(buf[:n], pattern()[at%period:][:n]) {
			return fmt.Errorf("WRONG DATA: in the %d bytes from %d", n, at)
		}
		switch at += n; {
		case errors.Is(err, io.EOF) && at != t.Socket.Read:
			return fmt.Errorf("WRONG DATA: the stream ended after %d bytes of %d", at, t.Socket.Read)
		case errors.Is(err, io.EOF):
			return nil
		case err != nil:
			return err
		}
	}
}
