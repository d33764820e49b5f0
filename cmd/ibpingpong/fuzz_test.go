package main

import (
	"bytes"
	"net"
	"net/netip"
	"testing"
	"time"

	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
)

// recording is a connection that plays back what a peer sent, and refuses a read with no deadline.
type recording struct {
	net.Conn
	t        *testing.T
	left     *bytes.Reader
	deadline time.Time
}

func (r *recording) Read(b []byte) (int, error) {
	if r.deadline.IsZero() {
		r.t.Error("a read has no deadline")
	}
	return r.left.Read(b)
}

func (r *recording) SetDeadline(t time.Time) error { r.deadline = t; return nil }
func (*recording) RemoteAddr() net.Addr            { return new(net.TCPAddr) }
func (*recording) Close() error                    { return nil }

// FuzzExchange checks that no more is read than the addresses take, and that those accepted are the
// ones that were sent. With an SRQ, unused records follow the input.
func FuzzExchange(f *testing.F) {
	record := address{LID: 1, QP: 2, PSN: 3, GID: netip.MustParseAddr("192.0.2.1")}.appendRecord(nil)
	f.Add(false, uint8(1), append(record, done...))
	f.Add(false, uint8(1), address{PSN: 3, GID: netip.MustParseAddr("fe80::1")}.appendRecord(nil))
	f.Add(true, uint8(2), bytes.Repeat(record, 2))
	f.Add(false, uint8(1), bytes.Repeat([]byte("\x1b"), 1000))
	f.Fuzz(func(t *testing.T, srq bool, qps uint8, stream []byte) {
		if srq {
			stream = append(bytes.Clone(stream), bytes.Repeat(address{}.appendRecord(nil), sharedRecords)...)
		}
		conn := &recording{t: t, left: bytes.NewReader(stream)}
		x := exchange{options: &options{srq: srq, qps: int(qps), timeout: time.Hour}, conn: conn}
		remote, err := x.receiveAddresses(t.Context())
		rdmatest.CheckRefusal(t, err)
		taken := stream[:len(stream)-conn.left.Len()]
		if limit := x.records() * recordSize; len(taken) > limit || err == nil && (len(taken) != limit || len(remote) != x.qps) {
			t.Fatalf("%d bytes gave %d addresses and %v", len(taken), len(remote), err)
		}
		for _, a := range remote {
			if srq && a == (address{}) || a.GID.Is4In6() || !bytes.Contains(bytes.ToLower(taken), a.appendRecord(nil)) {
				t.Errorf("%+v was not sent", a)
			}
		}
		err = x.expect(t.Context(), done)
		if rdmatest.CheckRefusal(t, err); (err == nil) != bytes.HasPrefix(stream[len(taken):], []byte(done)) {
			t.Errorf("the answer gave %v", err)
		}
	})
}
