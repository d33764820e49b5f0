//go:build linux

package main

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"log"
	"strings"
	"sync"
	"testing"
	"unicode"

	"github.com/goverbs/goverbs/internal/testutil/fakedev"
	"github.com/goverbs/goverbs/internal/testutil/fakedev/mlx5test"
	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
	"github.com/goverbs/goverbs/rdmacm"
	"github.com/goverbs/goverbs/uverbs"
)

// FuzzServer gives the server a client whose two adverts have any bits changed and any lengths, and
// whose message is any text. If both are left alone, the text must come back.
func FuzzServer(f *testing.F) {
	const size = 64
	f.Add([]byte{}, int8(0), int8(0), []byte("rdma-ping-0: \x1b[2J\x00D"))
	f.Add([]byte{13: 1}, int8(0), int8(0), []byte{})
	f.Add([]byte{15: size}, int8(0), int8(0), []byte{})
	f.Add([]byte{8: 1}, int8(0), int8(0), []byte{})
	f.Add([]byte{31: size}, int8(0), int8(0), []byte("a"))
	f.Add([]byte{}, int8(-1), int8(0), []byte{})
	f.Add([]byte{}, int8(0), int8(1), []byte{})
	f.Fuzz(func(t *testing.T, flips []byte, firstExtra, secondExtra int8, text []byte) {
		mlx5test.Install(t, "mlx5_9", fakedev.MLX5{})
		var printed strings.Builder
		client, server := sessionPair(t, size, log.New(&printed, "", 0))
		copy(client.text.Bytes(), text)
		outbox, err := client.qp.PD().Alloc(2*advertSize, uverbs.MRConfig{})
		if err != nil {
			t.Fatal(err)
		}

		ctx, cancel := context.WithCancel(t.Context())
		var pinging sync.WaitGroup
		honest := firstExtra%advertSize == 0 && secondExtra%advertSize == 0 && len(bytes.Trim(flips, "\x00")) == 0
		pinging.Go(func() {
			for i, a := range []advert{{client.text.Remote(0), size}, {client.echo.Remote(0), size}} {
				_, err := binary.Encode(outbox.Bytes(), binary.BigEndian, a)
				for at, flip := range flips[min(i*advertSize, len(flips)):min((i+1)*advertSize, len(flips))] {
					outbox.Bytes()[at] ^= flip
				}
				length := advertSize + int([]int8{firstExtra, secondExtra}[i]%advertSize)
				err = errors.Join(err, client.qp.SendOne(0, outbox.Slice(0, length), 0))
				if _, receiveErr := client.receive(ctx); err != nil || receiveErr != nil {
					cancel()
					return
				}
			}
		})
		err = server.pong(ctx)
		cancel()
		pinging.Wait()

		rdmatest.CheckRefusal(t, err)
		if line := strings.TrimSuffix(printed.String(), "\n"); strings.ContainsFunc(line, unicode.IsControl) {
			t.Errorf("the server printed %q", line)
		}
		if want := untilZero(client.text.Bytes()); honest && (err != nil || !bytes.Equal(untilZero(client.echo.Bytes()), want)) {
			t.Errorf("%q came back as %q, %v", want, client.echo.Bytes(), err)
		}
	})
}

// sessionPair connects two sessions without the connection manager.
func sessionPair(t *testing.T, size int, out *log.Logger) (client, server *session) {
	var pair [2]*session
	for i := range pair {
		s, err := newSession(&options{server: i == 1, verbose: true, size: size, initiatorDepth: 1}, out, &rdmacm.Link{Device: "mlx5_9", Port: 1})
		if err != nil {
			t.Fatal(err)
		}
		t.Cleanup(func() { s.Dev.Close() })
		pair[i], s.conn = s, new(rdmacm.Conn)
	}
	first, firstErr := pair[0].qp.Endpoint()
	second, secondErr := pair[1].qp.Endpoint()
	if err := errors.Join(firstErr, secondErr, pair[0].qp.Connect(second, nil), pair[1].qp.Connect(first, nil)); err != nil {
		t.Fatal(err)
	}
	return pair[0], pair[1]
}
