//go:build linux

package rsocket_test

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"os"
	"runtime"
	"runtime/metrics"
	"syscall"
	"testing"
	"time"

	. "github.com/goverbs/goverbs/internal/testutil/errtest"
	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
	"github.com/goverbs/goverbs/rdmacm/rsocket"
	"github.com/goverbs/goverbs/uverbs"
)

func threads(t *testing.T) int {
	list, err := os.ReadDir("/proc/self/task")
	Check(t, err)
	return len(list)
}

func liveHeap() int64 {
	runtime.GC()
	runtime.GC() // Some of it is freed by clean-ups.
	sample := []metrics.Sample{{Name: "/gc/heap/live:bytes"}}
	metrics.Read(sample)
	return int64(sample[0].Value.Uint64())
}

// wakings counts how often any goroutine has been made to run, from the runtime's sample of one in eight.
func wakings() (n uint64) {
	sample := []metrics.Sample{{Name: "/sched/latencies:seconds"}}
	metrics.Read(sample)
	for _, count := range sample[0].Value.Float64Histogram().Counts {
		n += 8 * count
	}
	return n
}

func cpuTime(t *testing.T) time.Duration {
	var usage syscall.Rusage
	Check(t, syscall.Getrusage(syscall.RUSAGE_SELF, &usage))
	return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
}

func TestManyConnections(t *testing.T) {
	rdmatest.SlowOn(t, rdmatest.MLX5RoCE)
	rdmatest.NeedRC(t)
	n := 50 // Each takes dozens of an emulated firmware's commands.
	if rdmatest.On(rdmatest.SoftRoCE) {
		rdmatest.NeedKernel(t, "6.12")
		if n = 600; rdmatest.Soaking() { // Either is more than the management QP has receives for.
			n = 1000
		}
	}
	noLeaks(t)
	config := tiny
	config.HandshakeTimeout, config.KeepAlive = hangTimeout, uverbs.None
	resources := rdmatest.Run(t, "rdma", "resource", "show")
	threadsBefore, heapBefore := threads(t), liveHeap()
	ln := listen(t, local, rsocket.ListenConfig{Config: config})

	clients, servers := make([]*rsocket.Conn, n), make([]*rsocket.Conn, n)
	rdmatest.Concurrently(t, 2*n, func(i int) (err error) {
		if i < n {
			servers[i], err = ln.AcceptConn()
		} else if clients[i-n], err = (&rsocket.Dialer{Config: config}).Dial(testContext(t), ln.Addr().String()); err != nil && ln.Close() == nil {
			t.Log("the first dial to fail:", err)
		}
		return err
	})
	// The servers wait in Read, and the clients are in no call.
	echoed := make([]func() error, n)
	for i, c := range servers {
		echoed[i] = background(func() error { return errors.Join(ErrOf(io.Copy(c, c)), c.Close()) })
	}
	rdmatest.Concurrently(t, n, func(i int) error {
		var got uint32
		err := errors.Join(binary.Write(clients[i], binary.BigEndian, uint32(i)), binary.Read(clients[i], binary.BigEndian, &got))
		if err == nil && int(got) != i {
			return fmt.Errorf("client %d got client %d's bytes", i, got)
		}
		return err
	})
	t.Logf("each end has %d bytes of heap, 8,192 of them its buffers", (liveHeap()-heapBefore)/int64(2*n))
	eventually(t, "the ends are idle for a second", func() bool {
		woken, used := wakings(), cpuTime(t)
		time.Sleep(time.Second)
		woken, used = wakings()-woken, cpuTime(t)-used
		t.Logf("in a second, about %d goroutines ran, for %v", woken, used)
		return woken < 100 && used < 100*time.Millisecond
	})

	rdmatest.Concurrently(t, n, func(i int) error { return errors.Join(clients[i].Close(), echoed[i]()) })
	Check(t, ln.Close())
	// The runtime never ends a thread, so this is the peak.
	grown := threads(t) - threadsBefore
	if t.Logf("%d more threads", grown); grown > 20 {
		t.Error("that is too many")
	}
	if now := rdmatest.Run(t, "rdma", "resource", "show"); now != resources {
		t.Errorf("the kernel had\n%sand has\n%s", resources, now)
	}
	clear(clients)
	clear(servers)
	clear(echoed)
	// The runtime keeps its records of goroutines and files. The buffers alone would be 16 KB a connection.
	eventually(t, "the memory is freed", func() bool { return liveHeap()-heapBefore < int64(n)*5<<10+1<<20 })
}
