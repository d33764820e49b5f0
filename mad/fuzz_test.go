//go:build linux

package mad

import (
	"bytes"
	"context"
	"errors"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
	"github.com/goverbs/goverbs/internal/umad"
)

// outbox is a transport that keeps what is sent.
type outbox struct {
	Transport
	sent []Packet
}

func (o *outbox) Send(p Packet) error {
	o.sent = append(o.sent, p)
	return nil
}

// FuzzReceive gives a Port any header and datagram, through a pipe in place of the kernel's file.
// The packet must be what was written, a reply must go back where it came from, and a Server must
// be able to refuse any request.
func FuzzReceive(f *testing.F) {
	const limit = 1024
	path := filepath.Join(f.TempDir(), "umad0")
	if err := syscall.Mkfifo(path, 0o600); err != nil {
		f.Fatal(err)
	}
	file, err := umad.Open(path)
	if err != nil {
		f.Fatal(err)
	}
	defer file.Close()
	port := &Port{file: file, limit: limit}

	for _, m := range []Message{
		{Header: Header{Class: ClassSubnetDirected, Method: MethodGet}},
		{Header: Header{Class: ClassSA, Method: MethodGetTable}, Data: make([]byte, 500)},
		{Header: Header{Class: ClassVendor, Method: MethodSet}, Data: make([]byte, limit)},
	} {
		data, err := m.MarshalBinary()
		if err != nil {
			f.Fatal(err)
		}
		f.Add(abi.Bytes(&abi.UserMADHdr{LID: [2]byte{0, 7}, QPN: [4]byte{3: 1}, GRHPresent: 1, HopLimit: 9, GID: [16]byte{0xfe, 0x80, 15: 1}}), data)
		f.Add(abi.Bytes(&abi.UserMADHdr{Status: uint32(syscall.ETIMEDOUT)}), data[:headerSize])
	}
	f.Fuzz(func(t *testing.T, head, data []byte) {
		var in abi.UserMADHdr
		copy(abi.Bytes(&in), head)
		data = data[:min(len(data), 2*limit)] // More would take a second read.
		if err := file.Write(in, data); err != nil {
			t.Fatal(err)
		}
		p, err := port.Receive(t.Context())
		if err != nil {
			t.Fatal(err)
		}
		rdmatest.CheckRefusal(t, p.Err)
		if in.Status == 0 && len(data) > limit {
			if data = data[:Size]; !errors.Is(p.Err, ErrTooLarge) {
				t.Errorf("a long message gave %v", p.Err)
			}
		} else if (p.Err == nil) != (in.Status == 0) {
			t.Errorf("status %d gave %v", in.Status, p.Err)
		}
		if !bytes.Equal(p.Data, data) {
			t.Fatalf("%x arrived as %x", data, p.Data)
		}
		req, err := parse(p.Data)
		if rdmatest.CheckRefusal(t, err); err != nil || p.Err != nil || req.isResponse() {
			return
		}

		var replies outbox
		busy := Server{Handler: func(context.Context, Addr, *Message) (*Message, error) { return nil, StatusBusy }}
		err = busy.handle(t.Context(), &replies, p.Addr, req)
		if rdmatest.CheckRefusal(t, err); req.Method == MethodSend || req.Method == MethodTrap {
			return
		}
		if err != nil || len(replies.sent) != 1 {
			t.Fatalf("%+v got %d replies and %v", req.Header, len(replies.sent), err)
		}
		resp, err := parse(replies.sent[0].Data)
		if err != nil || len(replies.sent[0].Data) != Size || resp.TID != req.TID || resp.Status != StatusBusy || !resp.isResponse() {
			t.Fatalf("%+v got %+v, %v", req.Header, resp, err)
		}
		out, err := kernelHeader(replies.sent[0], resp)
		rdmatest.CheckRefusal(t, err)
		if err == nil && (out.LID != in.LID || out.SL != in.SL || out.PKeyIndex != in.PKeyIndex || in.QPN != [4]byte{} && out.QPN != in.QPN ||
			in.GRHPresent != 0 && (out.GID != in.GID || out.GIDIndex != in.GIDIndex || out.FlowLabel != in.FlowLabel)) {
			t.Errorf("a request from %+v is answered to %+v", in, out)
		}
	})
}
