package main

import (
	"bytes"
	"context"
	"encoding/binary"
	"fmt"
	"hash/fnv"
	"math/rand/v2"
	"os"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
)

var (
	host    = rdmatest.Device().Addr.String()
	anyPort = host + ":0"
)

// A rig is a running server.
type rig struct {
	*server
	t       *testing.T
	ctx     context.Context
	address string
	stop    func() error

	logMu sync.Mutex
	log   []string
}

func start(t *testing.T, address string, l limits) *rig {
	t.Helper()
	ctx, cancel := context.WithTimeout(context.Background(), 5*time.Minute)
	t.Cleanup(cancel)
	r := &rig{t: t, ctx: ctx}
	var err error
	r.server, err = listen(address, l, func(format string, args ...any) {
		r.logMu.Lock()
		defer r.logMu.Unlock()
		r.log = append(r.log, fmt.Sprintf(format, args...))
	})
	r.check(err)
	r.address = r.listener.Addr().String()
	serving, stop := context.WithCancel(ctx)
	result := make(chan error, 1)
	go func() { result <- r.serve(serving) }()
	r.stop = sync.OnceValue(func() error { stop(); return <-result })
	t.Cleanup(func() {
		if err := r.stop(); err != nil {
			t.Errorf("serve: %v", err)
		}
		if got, want := len(r.store.free)+len(r.store.keys), l.keys+l.clients; got != want {
			t.Errorf("%d slots are free or named by a key, of %d", got, want)
		}
	})
	return r
}

func (r *rig) check(err error) {
	r.t.Helper()
	if err != nil {
		r.t.Fatal(err)
	}
}

func (r *rig) dial() *client {
	r.t.Helper()
	c, err := dial(r.ctx, r.address)
	r.check(err)
	r.t.Cleanup(func() { r.check(c.close()) })
	return c
}

func (r *rig) await(what string, done func() bool) {
	r.t.Helper()
	for !done() {
		if r.ctx.Err() != nil {
			r.t.Fatalf("still waiting for %s; the log is %q", what, r.takeLog())
		}
		time.Sleep(5 * time.Millisecond)
	}
}

func (r *rig) awaitSessions(n int) {
	r.t.Helper()
	r.await(fmt.Sprint(n, " sessions"), func() bool {
		r.mu.Lock()
		defer r.mu.Unlock()
		return len(r.sessions) == n
	})
}

// awaitLog returns the next that the server logs.
func (r *rig) awaitLog() (text string) {
	r.t.Helper()
	r.await("a line in the log", func() bool { text = r.takeLog(); return text != "" })
	return text
}

func (r *rig) takeLog() string {
	r.logMu.Lock()
	defer r.logMu.Unlock()
	text := strings.Join(r.log, "\n")
	r.log = nil
	return text
}

func (r *rig) wantValue(c *client, key string, want []byte) {
	r.t.Helper()
	if got, err := c.get(r.ctx, key); err != nil || !bytes.Equal(got, want) {
		r.t.Fatalf("get %.20q: %d bytes, %v; want the %d that were put", key, len(got), err, len(want))
	}
}

// valueOf returns a value whose length and every byte follow from its key and its version, with
// which it starts.
func valueOf(key string, version uint64) []byte {
	h := fnv.New64a()
	h.Write([]byte(key))
	random := rand.New(rand.NewPCG(h.Sum64(), version))
	length := min(8+random.IntN(maxValue*9/8), maxValue)
	b := binary.BigEndian.AppendUint64(make([]byte, 0, length+8), version)
	for len(b) < length {
		b = binary.LittleEndian.AppendUint64(b, random.Uint64())
	}
	return b[:length]
}

func whole(key string, value []byte) bool {
	return len(value) >= 8 && bytes.Equal(value, valueOf(key, binary.BigEndian.Uint64(value)))
}

func openFiles(t *testing.T) int {
	t.Helper()
	files, err := os.ReadDir("/proc/self/fd")
	if err != nil {
		t.Fatal(err)
	}
	return len(files)
}
