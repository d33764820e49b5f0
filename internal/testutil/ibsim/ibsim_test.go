package ibsim

import (
	"encoding/binary"
	"errors"
	"fmt"
	"testing"

	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
	"github.com/goverbs/goverbs/mad"
	"github.com/goverbs/goverbs/mad/sa"
	"github.com/goverbs/goverbs/uverbs"
)

func TestLocalEqualsSmpquery(t *testing.T) {
	rdmatest.NeedProgram(t, "smpquery")
	s := Start(t)
	for _, node := range []string{"hca1", "hca4", "hca5", "leaf2"} {
		info, port := Fields(s.Run(t, node, "smpquery", "-D", "nodeinfo", "0")), Fields(s.Run(t, node, "smpquery", "-D", "portinfo", "0"))
		l := s.Local(t, node)
		gid := l.GID.As16()
		got := fmt.Sprintf("%d %d 0x%016x 0x%016x %t", l.LID, l.SMLID, binary.BigEndian.Uint64(gid[:]), binary.BigEndian.Uint64(gid[8:]), l.Active)
		if want := fmt.Sprintf("%s %s %s %s true", port["Lid"], port["SMLid"], port["GidPrefix"], info["PortGuid"]); got != want {
			t.Errorf("%s: got %s, want %s", node, got, want)
		}
	}
}

func TestCloseFreesTheSlot(t *testing.T) {
	s := Start(t)
	for range 20 {
		tr := s.Transport(t, "hca2")
		c, err := mad.NewClient(tr, &mad.ClientConfig{Timeout: hangTimeout})
		if err != nil {
			t.Fatal(err)
		}
		if _, err := sa.NewClient(c).ClassPortInfo(t.Context()); err != nil || tr.Sent(mad.ClassSA) != 1 {
			t.Fatalf("got %v after %d datagrams", err, tr.Sent(mad.ClassSA))
		}
		if err := c.Close(); err != nil {
			t.Fatal(err)
		}
		if _, err := tr.Receive(t.Context()); !errors.Is(err, uverbs.ErrClosed) {
			t.Fatalf("Receive after Close: %v", err)
		}
	}
}

func TestAFailedSendIsNotCounted(t *testing.T) {
	tr := Start(t).Transport(t, "hca2")
	data, err := (&mad.Message{Header: mad.Header{Class: mad.ClassSA, ClassVersion: 2, Method: mad.MethodGet}}).MarshalBinary()
	if err != nil {
		t.Fatal(err)
	}
	if err := tr.Close(); err != nil {
		t.Fatal(err)
	}
	if err := tr.Send(mad.Packet{Addr: mad.Addr{LID: 1}, Data: data}); !errors.Is(err, uverbs.ErrClosed) || tr.Sent(mad.ClassSA) != 0 {
		t.Errorf("Send after Close gave %v, and counted %d datagrams", err, tr.Sent(mad.ClassSA))
	}
}
