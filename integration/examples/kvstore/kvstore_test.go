package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
	"github.com/goverbs/goverbs/rdmacm"
	"github.com/goverbs/goverbs/uverbs"
)

func TestManyClients(t *testing.T) {
	rdmatest.SlowOn(t, rdmatest.MLX5)
	rdmatest.NeedRC(t)
	crowd(t, anyPort, receives+4, 14)
}

func TestManyClientsOnIWARP(t *testing.T) {
	rdmatest.Slow(t)
	crowd(t, rdmatest.NeedSIW(t).Addr.String()+":0", 3, 20)
}

func TestManyClientsUnderTheRaceDetector(t *testing.T) {
	rdmatest.Slow(t)
	rdmatest.NeedRace(t)
	rdmatest.NeedRC(t)
	crowd(t, anyPort, 3, 14)
}

// crowd has clients fight over three keys, while each also keeps one of its own, whose value it knows.
func crowd(t *testing.T, address string, clients, steps int) {
	r := start(t, address, limits{keys: clients + 3, clients: clients, timeout: time.Minute})
	var all []*client
	for range clients {
		all = append(all, r.dial())
	}
	var values atomic.Int64
	var wg sync.WaitGroup
	for id, c := range all {
		wg.Go(func() {
			random := rand.New(rand.NewPCG(1, uint64(id)))
			own := fmt.Sprint("own", id)
			var mine []byte
			for step := range steps {
				shared, version := fmt.Sprint("shared", random.IntN(3)), uint64(id*steps+step)
				var got []byte
				var err error
				switch choice := random.IntN(16); {
				case choice < 4:
					err = c.put(r.ctx, shared, valueOf(shared, version))
				case choice < 5:
					err = c.delete(r.ctx, shared)
				case choice < 11:
					if got, err = c.get(r.ctx, shared); err == nil && !whole(shared, got) {
						t.Errorf("client %d got %d bytes that were never put under %s", id, len(got), shared)
					}
				case choice < 13:
					mine = valueOf(own, version)
					err = c.put(r.ctx, own, mine)
				default:
					if got, err = c.get(r.ctx, own); !bytes.Equal(got, mine) {
						t.Errorf("client %d did not get what it last put: %v", id, err)
					}
				}
				if err != nil && !errors.Is(err, errNotFound) {
					t.Errorf("client %d, step %d: %v", id, step, err)
					return
				}
				if got != nil {
					values.Add(1)
				}
			}
		})
	}
	wg.Wait()
	if values.Load() < int64(clients*steps/5) {
		t.Errorf("only %d values were read", values.Load())
	}
	if log := r.takeLog(); log != "" {
		t.Errorf("the server logged %s", log)
	}
	t.Logf("%d clients made %d requests, and checked %d values", clients, clients*steps, values.Load())
}

func TestAValueOutlastsItsKeyWhileItIsRead(t *testing.T) {
	rdmatest.NeedRC(t)
	r := start(t, anyPort, limits{keys: 2, clients: 2, timeout: time.Minute})
	reader, writer := r.dial(), r.dial()
	for name, lose := range map[string]func() error{
		"replaced": func() error { return writer.put(r.ctx, "a", valueOf("a", 2)) },
		"deleted":  func() error { return writer.delete(r.ctx, "a") },
	} {
		r.check(writer.put(r.ctx, "a", valueOf("a", 1)))
		reply, err := reader.call(r.ctx, header{Code: codeGet}, "a")
		r.check(err)
		r.check(lose())
		for version := range uint64(8) { // twice as many as there are slots
			r.check(writer.put(r.ctx, "b", valueOf("b", version)))
		}
		r.check(read(r.ctx, reader.qp, reader.value.Slice(0, int(reply.Length)), reply.Value))
		if !bytes.Equal(reader.value.Bytes()[:reply.Length], valueOf("a", 1)) {
			t.Errorf("a value changed under its reader once it was %s", name)
		}
	}
}

func TestLimits(t *testing.T) {
	rdmatest.NeedRC(t)
	r := start(t, anyPort, limits{keys: 2, clients: 1, timeout: time.Minute})
	c := r.dial()
	longKey, longValue := strings.Repeat("k", maxKey), bytes.Repeat([]byte("goverbs!"), maxValue/8)
	r.check(c.put(r.ctx, longKey, longValue))
	r.check(c.put(r.ctx, "", nil))
	_, missing := c.get(r.ctx, "third")
	_, crowded := dial(r.ctx, r.address)
	for want, err := range map[string]error{
		"no such key":                    missing,
		"too many clients":               crowded,
		"the store is full":              c.put(r.ctx, "third", []byte("x")),
		"key is longer than 200 bytes":   c.put(r.ctx, longKey+"k", nil),
		"value is longer than 16384 byt": c.put(r.ctx, "", append(longValue, 0)),
	} {
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
	r.wantValue(c, longKey, longValue)
	r.wantValue(c, "", nil)
	r.check(c.put(r.ctx, "", []byte("a full store still replaces")))
	r.wantValue(c, "", []byte("a full store still replaces"))
	r.check(c.delete(r.ctx, longKey))
	r.check(c.put(r.ctx, "third", []byte("x")))
}

func TestACancelledCallEndsTheConnection(t *testing.T) {
	rdmatest.NeedRC(t)
	r := start(t, anyPort, limits{keys: 2, clients: 2, timeout: time.Minute})
	c := r.dial()
	ctx, cancel := context.WithCancel(r.ctx)
	cancel()
	r.store.mu.Lock() // No reply can come.
	err := c.put(ctx, "a", valueOf("a", 1))
	r.store.mu.Unlock()
	if !errors.Is(err, context.Canceled) {
		t.Errorf("the cancelled call: %v", err)
	}
	if err := c.put(r.ctx, "b", valueOf("b", 1)); !errors.Is(err, uverbs.ErrClosed) {
		t.Errorf("the next call: %v", err)
	}
	r.awaitSessions(0)
	if got, err := r.dial().get(r.ctx, "a"); !errors.Is(err, errNotFound) {
		t.Errorf("the abandoned put left %d bytes, %v", len(got), err)
	}
}

func TestShutdownUnderLoad(t *testing.T) {
	rdmatest.NeedRC(t)
	round := func(t *testing.T) {
		r := start(t, host+":7471", limits{keys: 1, clients: 5, timeout: time.Minute})
		idle := r.dial()
		r.check(idle.put(r.ctx, "a", valueOf("a", 0)))
		var steps atomic.Uint64
		var wg sync.WaitGroup
		for range 4 {
			c := r.dial()
			wg.Go(func() {
				for c.put(r.ctx, "a", valueOf("a", steps.Add(1))) == nil {
					if got, err := c.get(r.ctx, "a"); err == nil && !whole("a", got) {
						t.Error("a client got a value that was never put")
					}
				}
			})
		}
		r.await("traffic", func() bool { return steps.Load() > 20 })
		r.check(r.stop())
		wg.Wait()
		r.await("the idle client to be told", func() bool { return errors.Is(idle.conn.Err(), rdmacm.ErrDisconnected) })
		r.check(r.ctx.Err())
	}
	t.Run("first", round)
	before := openFiles(t)
	t.Run("again on the same port", round)
	// A closed connection keeps the connection manager's files until the peer has answered.
	for deadline := time.Now().Add(time.Minute); openFiles(t) > before; time.Sleep(5 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("%d files are open, and %d were before", openFiles(t), before)
		}
	}
}
