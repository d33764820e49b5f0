package main

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/goverbs/goverbs/cmd/internal/cmdtest"
	. "github.com/goverbs/goverbs/internal/testutil/errtest"
)

func loopback(t *testing.T) (a, b net.Conn) {
	t.Helper()
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	Check(t, err)
	defer listener.Close()
	a, err = net.Dial("tcp", listener.Addr().String())
	Check(t, err)
	b, err = listener.Accept()
	Check(t, err)
	t.Cleanup(func() { a.Close(); b.Close() })
	return a, b
}

func framed(k kind, body string) string {
	return "ibperf\x02" + string([]byte{byte(k), byte(len(body) >> 8), byte(len(body))}) + body
}

const sendLatPlan = `{"Test":"send-lat","Swap":false,"MinSize":2,"MaxSize":2,"Iters":1000,"Duration":0,"QPs":1,"CM":false,"SRD":false}`

// If this fails, the version must change.
func TestWireFormat(t *testing.T) {
	got, err := encode(parse(t, "send-lat").plan())
	Check(t, err)
	if want := "ibperf\x02\x02\x00\x71" + sendLatPlan; string(got) != want {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestPeersOpening(t *testing.T) {
	for _, c := range []struct{ sent, want string }{
		{framed(kindHeartbeat, "{}") + framed(kindPlan, sendLatPlan), ""},
		{"", "the peer hung up"},
		{"ibp", "the peer hung up"},
		{framed(kindPlan, sendLatPlan)[:30], "the peer hung up"},
		{"GET / HTTP/1.1\r\n", `the peer is not ibperf: it sent "GET / HTTP"`},
		{"ibperf\x03\x02\x00\x00", "version 3 of ibperf's exchange, and this end version 2"},
		{"ibperf\x02\x08\x00\x00", "unknown kind 8"},
		{"ibperf\x02\x02\x10\x01", "4097 bytes, over the limit of 4096"},
		{framed(kindServerCount, "{}"), "its count in place of its settings"},
		{framed(kindPlan, ""), "settings message is malformed"},
		{framed(kindPlan, `{"QPs":"many"}`), "settings message is malformed"},
		{framed(kindPlan, `{"Colour":1}`), "unknown field"},
		{framed(kindPlan, sendLatPlan+"{}"), "more after its end"},
		{framed(kindPlan, strings.Replace(sendLatPlan, "1000", "7", 1)), `this end runs "send-lat -s 2 -n 1000" and the peer "send-lat -s 2 -n 7"`},
		{framed(kindPlan, `{"Test":"a\nb"}`), "the settings differ"},
		{framed(kindFailure, `{"Reason":"no\n\u001b[31mroom"}`), "the peer failed: no  [31mroom"},
		{framed(kindFailure, `[]`), "failure message is malformed"},
	} {
		conn, peer := loopback(t)
		_, err := io.WriteString(peer, c.sent)
		Check(t, err)
		Check(t, peer.(*net.TCPConn).CloseWrite())
		link, ctx := newControl(t.Context(), conn, cmdtest.Timeout)
		err = link.agree(ctx, parse(t, "send-lat").plan())
		link.close(err)
		if c.want == "" {
			Check(t, err)
		} else {
			wantError(t, err, c.want)
		}
	}
}

func TestEverySharedSettingIsCompared(t *testing.T) {
	for _, pair := range [][2]string{
		{"send-bw", "read-bw"}, {"send-bw", "send-bw -s 1"}, {"send-lat", "send-lat -a"}, {"send-bw", "send-bw -n 1"},
		{"send-bw -D 1", "send-bw -D 2"}, {"send-bw", "send-bw -q 2"}, {"send-bw", "send-bw -R"}, {"atomic-bw", "atomic-bw -A CMP_AND_SWAP"},
	} {
		a, b := loopback(t)
		errs := make(chan error)
		for i, conn := range []net.Conn{a, b} {
			p := parse(t, pair[i]).plan()
			go func() {
				link, ctx := newControl(t.Context(), conn, cmdtest.Timeout)
				err := link.agree(ctx, p)
				link.close(err)
				errs <- err
			}()
		}
		for range 2 {
			if err := <-errs; err == nil || !strings.HasPrefix(err.Error(), "the settings differ") {
				t.Errorf("%q: got %v", pair, err)
			}
		}
	}
}

func TestLongFailureFitsAMessage(t *testing.T) {
	b, err := encode(&failure{printable(strings.Repeat("<", 2*maxBody))})
	Check(t, err)
	_, err = readFrame(bytes.NewReader(b))
	Check(t, err)
}

func TestSilentPeer(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		conn, peer := net.Pipe()
		go func() { _, _ = io.Copy(io.Discard, peer) }()
		link, ctx := newControl(t.Context(), conn, 5*time.Second)
		defer link.close(nil)
		wantError(t, link.await(ctx, &result{}), "no progress for 5s: the peer has fallen silent")
	})
}

func TestLivePeer(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		a, b := net.Pipe()
		link, ctx := newControl(t.Context(), a, 5*time.Second)
		defer link.close(nil)
		peer, _ := newControl(t.Context(), b, 5*time.Second)
		wantError(t, link.receive(ctx, &ready{}), "no progress for 5s while waiting for the peer's buffer address")
		time.Sleep(time.Minute)
		Check(t, context.Cause(ctx))
		peer.close(errors.New("no room"))
		wantError(t, link.await(ctx, &result{}), "the peer failed: no room")
	})
}

func TestResultIsChecked(t *testing.T) {
	o := parse(t, "atomic-bw -n 5 -q 2")
	b := &bandwidth{}
	Check(t, (&result{Size: 8, Iterations: 10, Bandwidth: b}).check(o, 8))
	wantError(t, (&result{Size: 4, Iterations: 10, Bandwidth: b}).check(o, 8), "for 4 bytes, not 8")
	wantError(t, (&result{Size: 8, Iterations: 5, Bandwidth: b}).check(o, 8), "has 5 messages")
	wantError(t, (&result{Size: 8, Iterations: -1, Bandwidth: b}).check(parse(t, "atomic-bw -D 1"), 8), "has -1 messages")
	wantError(t, (&result{Size: 8, Iterations: 10}).check(o, 8), "does not hold the figures")
	wantError(t, (&result{Size: 8, Iterations: 10, Bandwidth: b, Latency: &latency{}}).check(o, 8), "does not hold the figures")
	wantError(t, o.confirm(&result{Iterations: 10}, 9), "completed 10 messages, but the server counted 9")
}
