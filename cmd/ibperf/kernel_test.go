package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"runtime"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/goverbs/goverbs/cmd/internal/cmdtest"
	. "github.com/goverbs/goverbs/internal/testutil/errtest"
	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

// packets returns how many packets a record's traffic takes, with acknowledgements, if none is sent twice.
func packets(o *options, r record) int64 {
	n := (r.Size+int(r.MTU)-1)/int(r.MTU) + 1
	if o.pingPong() {
		n *= 2
	}
	return int64(n) * r.Iterations
}

// checkTraffic holds the reported counts against the kernel's, if it keeps any.
func checkTraffic(t *testing.T, o *options, all []record, kernel *counters) {
	t.Helper()
	if kernel == nil {
		return
	}
	var wantPackets, wantRecvs int64
	for _, r := range all {
		wantPackets += packets(o, r)
		if o.op == work.SendMessage && o.latency {
			wantRecvs += 2 * r.Iterations
		} else if o.op == work.SendMessage {
			wantRecvs += r.Iterations
		}
	}
	// The connection manager's datagrams count too, and so does what is sent again or acknowledged midway.
	exact := !o.cm && kernel.get("duplicate_request")+kernel.get("send_rnr_err") == 0 && o.largest() <= 64<<10
	if got := kernel.get("sent_pkts"); got < wantPackets || exact && got != wantPackets {
		t.Errorf("the device sent %d packets, want %d", got, wantPackets)
	}
	if got := kernel.get("rdma_recvs"); got < wantRecvs || !o.cm && got != wantRecvs {
		t.Errorf("the device filled %d receives, want %d", got, wantRecvs)
	}
}

func checkFigures(t *testing.T, o *options, r record) {
	t.Helper()
	if o.iters != 0 && r.Iterations != o.iters*int64(o.qps) || r.Seconds < o.duration.Seconds() {
		t.Errorf("ran %d messages in %v s", r.Iterations, r.Seconds)
	}
	if traceless := o.op == work.Read || o.name == "write-bw"; traceless && r.ServerCount != 0 || !traceless && r.ServerCount != r.Iterations {
		t.Errorf("the server counted %d of %d", r.ServerCount, r.Iterations)
	}
	if l := r.Latency; o.latency {
		timed := l.Mean * float64(r.Iterations) / 1e6
		if l.Halved {
			timed *= 2
		}
		if l.Halved != (o.name == "send-lat" || o.name == "write-lat") || l.Min <= 0 || l.Min > l.P50 || l.P50 > l.P99 || l.P99 > l.Max || timed > r.Seconds {
			t.Errorf("%+v cannot be right for a run of %v s", l, r.Seconds)
		}
	} else if b := r.Bandwidth; !cmp.Equal(b.Average*r.Seconds, float64(r.Iterations)*float64(r.Size), nearly) || b.Peak < b.Average {
		t.Errorf("%+v does not follow from %+v", b, r.result)
	}
}

func TestEveryOperation(t *testing.T) {
	rdmatest.SlowOn(t, rdmatest.MLX5RoCE)
	end := rdmatest.NeedRC(t)
	here6, gid6 := end.Addr6.String(), cmdtest.GID(t, end.Device, end.Addr6)
	dev, err := uverbs.Open(end.Device)
	Check(t, err)
	reads := dev.Attr().MaxInitiatorDepth
	Check(t, dev.Close())
	// Without a routing header there is no traffic class.
	class := func(n int) string {
		if rdmatest.On(rdmatest.MLX5) {
			n = 0
		}
		return fmt.Sprintf(` "tclass":%d,`, n)
	}
	for _, c := range []struct{ args, host, want string }{
		{"send-lat -n 20", here(), `"operation":"send" "inline":true "rx_depth":512 "events":false`},
		{"send-lat -D 0.2 -e -r 1 -I 0 -s 5000 -F", "localhost", `"inline":false "rx_depth":1, "events":true "size":5000`},
		{"send-lat -n 20 -e -R --tclass 32", here(), `"rdma_cm":true` + class(32)},
		{"send-bw -n 250 -s 64 -I 64 -q 3", here(), `"qps":3 "inline":true "cq_mod":100 "completions":9}`},
		{"send-bw -D 0.2 -e -s 1K -t 8 -r 32 -l 4 -Q 8", here(), `"tx_depth":8 "post_list":4 "cq_mod":8`},
		{"send-bw -n 30 -e -s 100 -t 1 -r 1 -q 2", here(), `"completions":60}`},
		{"write-lat -n 20 -p 7000", here(), `"operation":"write" "inline":true`},
		{"write-lat -D 0.2 -s 3000 -m 1024 -S 3 --tclass 64", here(), `"inline":false "mtu":1024` + class(64)},
		{"write-bw -n 10 -e", here6, fmt.Sprintf(`"size":65536 "gid":"%s" "completions":10}`, gid6.Addr)},
		{fmt.Sprintf("write-bw -n 50 -s 8 -t 10 -l 8 -Q 4 -x %d -i 1 -d %s", gid6.Index, end.Device), here(), fmt.Sprintf(`"gid_index":%d, "completions":13}`, gid6.Index)},
		{"write-bw -D 0.2 -s 512 -m 256 -q 2 -l 16", here(), `"mtu":256 "cq_mod":16`},
		{"read-lat -n 20 -s 9000", here(), `"operation":"read" "outstanding_reads":1,`},
		{"read-lat -D 0.2 -e", here(), `"events":true`},
		{"read-bw -n 40 -s 8K -o 4", here(), `"outstanding_reads":4,`},
		{"read-bw -D 0.2 -e -s 64 -R -q 3 -d " + end.Device, here6, fmt.Sprintf(`"outstanding_reads":%d, "gid":"%s"`, reads, gid6.Addr)},
		{"atomic-lat -n 20", here(), `"operation":"fetch-and-add" "size":8,`},
		{"atomic-lat -D 0.2 -e -A CMP_AND_SWAP", here(), `"operation":"compare-and-swap"`},
		{"atomic-bw -n 150 -q 3 -l 8 -A CMP_AND_SWAP -o 2", here(), `"server_count":450 "completions":57}`},
		{"atomic-bw -D 0.2 -e -q 2", here(), `"operation":"fetch-and-add"`},
	} {
		t.Run(c.args, func(t *testing.T) {
			o, kernel, args := parse(t, c.args), countersOf(t, rdmatest.Device().Device), c.args+" --json "
			server, client := bothHere(t, args, args+c.host)
			got := records(t, client)
			if len(got) != 1 {
				t.Fatal(client)
			}
			if diff := cmp.Diff(got[0].result, records(t, server)[0].result); diff != "" {
				t.Errorf("the server reports another result: %s", diff)
			}
			for field := range strings.FieldsSeq(c.want) {
				if !strings.Contains(client, field) {
					t.Errorf("want %s in %s", field, client)
				}
			}
			checkFigures(t, o, got[0])
			checkTraffic(t, o, got, kernel)
		})
	}
}

func TestAllSizes(t *testing.T) {
	rdmatest.SlowOn(t, rdmatest.MLX5)
	rdmatest.NeedRC(t)
	for _, args := range []string{"send-bw -a -n 1 -e -I 64", "write-lat -a -n 1 -I 64"} {
		o, kernel := parse(t, args), countersOf(t, rdmatest.Device().Device)
		server, client := bothHere(t, args, args+" --json "+here())
		all := records(t, client)
		if len(all) != 23 || strings.Count(server, "\n") != 3+23 {
			t.Fatal(client, server)
		}
		for i, r := range all {
			if r.Size != 2<<i || r.Inline != (r.Size <= 64) {
				t.Errorf("row %d is %+v", i, r.result)
			}
			checkFigures(t, o, r)
		}
		checkTraffic(t, o, all, kernel)
	}
}

func TestTwoDevicesWithProgress(t *testing.T) {
	rdmatest.Slow(t)
	rdmatest.NeedRC(t)
	a, b := rdmatest.NeedPair(t)
	sender, receiver := countersOf(t, a.Device), countersOf(t, b.Device)
	const args = "send-bw -D 0.5 -e -s 64 -t 4 --report_gbits --progress 50ms -d "
	server, client := both(t, args+b.Device, args+a.Device+" "+b.Addr.String())
	_, row, found := strings.Cut(client.Stdout, "BW average[Gb/sec]   MsgRate[Mpps]\n")
	if client.Status != 0 || !found || !strings.HasSuffix(server.Succeeds(), row) {
		t.Fatal(client, server)
	}
	if !strings.HasPrefix(client.Stderr, "send-bw, 64 bytes: ") {
		t.Errorf("no progress in %s", client)
	}
	if receiver != nil {
		if got := receiver.get("rdma_recvs"); fmt.Sprint(got) != strings.Fields(row)[1] || sender.get("sent_pkts") < got {
			t.Errorf("%s sent %d packets and %s received %d messages, but the row is %q", a.Device, sender.get("sent_pkts"), b.Device, got, row)
		}
	}
	server, client = both(t, "send-bw -R", "send-bw -R -d "+rdmatest.Device().Device+" "+b.Addr.String())
	client.Fails(1, "through "+b.Device, "leave out -d")
	server.Fails(1, "the peer failed", "leave out -d")
}

func TestBothEndsSayWhy(t *testing.T) {
	rdmatest.SlowOn(t, rdmatest.MLX5)
	rdmatest.NeedRC(t)
	for _, c := range []struct{ server, client, want string }{
		{"write-bw", "read-bw", "the settings differ"},
		{"write-bw", "write-bw -I 9999", "MaxInline is 9999"},
		{"send-bw -c SRD", "send-bw -c SRD", rdmatest.Device().Device + " has no SRD QPs; use -c rc"},
		{"send-bw -x 7", "send-bw", "no GID at index 7"},
		{"send-bw -R -q 65 -r 65536", "send-bw -R -q 65", "lower -q, -t or -r"}, // more than an mlx5's CQ holds
	} {
		server, client := both(t, c.server, c.client+" "+here())
		server.Fails(1, c.want)
		client.Fails(1, c.want)
	}
	start(t, "send-bw -d absent").Wait().Fails(1, "absent")
	start(t, "send-bw "+here()).Wait().Fails(1, "start the server first")
	start(t, "write-lat -e").Wait().Fails(2, "leave out -e")
}

func TestStrangerAtThePort(t *testing.T) {
	rdmatest.SlowOn(t, rdmatest.MLX5)
	rdmatest.NeedRC(t)
	server := serve(t, "send-bw")
	conn, err := net.Dial("tcp", here()+":18515")
	Check(t, err)
	_, err = io.WriteString(conn, "hello, who is there?\n")
	Check(t, err)
	Check(t, conn.Close())
	server.Wait().Fails(1, "the peer is not ibperf")

	server = serve(t, "send-bw")
	start(t, "send-bw").Wait().Fails(1, "choose another port")
	server.Signal(os.Interrupt)
	server.Wait().Fails(130)
}

// trafficFrom returns a test of whether the first device has begun to carry a run's messages.
func trafficFrom(t *testing.T) func() bool {
	if kernel := countersOf(t, rdmatest.Device().Device); kernel != nil {
		return func() bool { return kernel.get("sent_pkts") > 40 }
	}
	adapter := rdmatest.Control(t, rdmatest.Device())
	before := adapter.BlueFlames()
	return func() bool { return adapter.BlueFlames() > before+20 }
}

func TestPeerEndsMidRun(t *testing.T) {
	rdmatest.SlowOn(t, rdmatest.MLX5RoCE)
	rdmatest.NeedRC(t)
	for _, c := range []struct {
		args       string
		serverEnds bool
		signal     os.Signal
		want       string
	}{
		{"write-lat", true, os.Kill, "the peer hung up or died"},
		{"read-bw -e -s 64", false, os.Kill, "the peer hung up or died"},
		{"send-lat -e -R", false, os.Kill, "the peer hung up or died"},
		{"send-bw -e -R -s 64", true, os.Interrupt, "the peer failed: interrupted"},
	} {
		traffic, args := trafficFrom(t), c.args+" -D 1h --progress 0s "
		server := serve(t, args)
		ended, left := start(t, args+here()), server
		ended.Until("traffic", traffic)
		if c.serverEnds {
			ended, left = left, ended
		}
		ended.Signal(c.signal)
		left.Wait().Fails(1, c.want)
		ended.Wait()
	}
}

// join connects a side in this process to the peer at the other end of conn.
func join(t *testing.T, args string, conn net.Conn) (*side, *control, context.Context) {
	t.Helper()
	s := newSide(parse(t, args))
	c, ctx := newControl(t.Context(), conn, cmdtest.Timeout)
	t.Cleanup(func() { c.close(nil); s.Close() })
	Check(t, c.agree(ctx, s.plan()))
	Check(t, s.connect(ctx, c))
	s.prepare(s.largest())
	return s, c, ctx
}

func dial(t *testing.T) net.Conn {
	t.Helper()
	conn, err := net.Dial("tcp", here()+":18515")
	Check(t, err)
	return conn
}

func TestServerThatNeverAnswers(t *testing.T) {
	rdmatest.SlowOn(t, rdmatest.MLX5)
	rdmatest.NeedRC(t)
	listener, err := net.Listen("tcp", here()+":18515")
	Check(t, err)
	defer listener.Close()
	client := start(t, "send-lat -e --timeout 3s --progress 0s "+here())
	conn, err := listener.Accept()
	Check(t, err)
	_, c, ctx := join(t, "send-lat", conn)
	wantError(t, c.await(ctx, &result{}), "the peer failed: no progress for 3s")
	c.close(nil)
	client.Wait().Fails(1, "no progress for 3s after 0 messages")
}

func TestClientThatMiscounts(t *testing.T) {
	rdmatest.SlowOn(t, rdmatest.MLX5)
	rdmatest.NeedRC(t)
	for _, c := range []struct {
		args string
		size int
		want string
	}{
		{"atomic-bw -n 5 -e", 8, "completed 5 messages, but the server counted 1"},
		{"send-bw -n 5 -e -s 8", 7, "a message of 7 bytes, not 8"},
	} {
		t.Run(c.args, func(t *testing.T) {
			server := serve(t, c.args)
			s, link, ctx := join(t, c.args+" -Q 1 "+here(), dial(t))
			s.prepare(c.size)
			Check(t, s.post(0, 1))
			if s.atomic() {
				Check(t, s.awaitSends(ctx, 0))
				Check(t, link.send(&result{Size: 8, Iterations: 5, Bandwidth: &bandwidth{}}))
			}
			<-ctx.Done()
			link.close(nil)
			server.Wait().Fails(1, c.want)
		})
	}
}

func TestLoopsDoNotAllocate(t *testing.T) {
	rdmatest.NeedNoCover(t)
	rdmatest.NeedRC(t)
	// A few allocations come before and after the loops.
	const iters, few = 100, 50
	for _, test := range []string{"send-lat -e", "send-bw -e -s 64 -t 1", "write-bw -s 64 -Q 1", "atomic-lat"} {
		t.Run(test, func(t *testing.T) {
			args := fmt.Sprintf("%s -n %d ", test, iters)
			server, client := newSide(parse(t, args)), newSide(parse(t, args+here()))
			defer server.Close()
			defer client.Close()
			ctx, cancel := context.WithTimeout(t.Context(), cmdtest.Timeout)
			defer cancel()
			// The TCP connection is closed first, because its heartbeats allocate.
			connect := func(s *side, conn net.Conn) error {
				c, ctx := newControl(ctx, conn, cmdtest.Timeout)
				defer c.close(nil)
				return s.connect(ctx, c)
			}
			a, b := loopback(t)
			served := make(chan error, 1)
			go func() { served <- connect(server, a) }()
			Check(t, errors.Join(connect(client, b), <-served))
			server.prepare(server.largest())
			client.prepare(client.largest())

			var before, after runtime.MemStats
			runtime.ReadMemStats(&before)
			go func() { served <- server.serve(ctx, iters) }()
			r, err := client.measure(ctx)
			Check(t, errors.Join(err, <-served))
			runtime.ReadMemStats(&after)
			if n := after.Mallocs - before.Mallocs; n > few || r.Iterations != iters {
				t.Errorf("%d allocations in %d iterations", n, r.Iterations)
			}
		})
	}
}
