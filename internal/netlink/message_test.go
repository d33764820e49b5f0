package netlink

import (
	"bytes"
	"errors"
	"reflect"
	"slices"
	"syscall"
	"testing"

	. "github.com/goverbs/goverbs/internal/testutil/errtest"
	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
)

var reply = Message{Type: 0x1401, Seq: 7, Data: AppendAttr(AppendUint32(nil, 1, 42), 2, []byte("rxe0\x00"))}.Marshal()

func status(kind uint16, seq uint32, errno syscall.Errno) []byte {
	return Message{Type: kind, Seq: seq, Data: order.AppendUint32(nil, -uint32(errno))}.Marshal()
}

// dumpOf returns the replies to request seq from a kernel that sends one datagram over and over.
func dumpOf(datagram []byte, seq uint32) ([]Message, error) {
	return collect(func() ([]byte, error) { return datagram, nil }, seq, true, 4*maxDatagram)
}

func TestParse(t *testing.T) {
	stale := status(TypeError, 6, syscall.EPERM)
	replies, err := dumpOf(slices.Concat(stale, reply, status(TypeDone, 7, 0)), 7)
	if err != nil || len(replies) != 1 {
		t.Fatalf("got %v, %v", replies, err)
	}
	if a := Must(ParseAttrs(replies[0].Data, nil)); a.Uint(1) != 42 || a.Text(2) != "rxe0" || a.Uint(3) != 0 {
		t.Errorf("got %v", a)
	}
	if _, err := dumpOf(stale, 6); !errors.Is(err, syscall.EPERM) {
		t.Errorf("got %v, want EPERM", err)
	}
	for n := 1; n < len(reply); n++ {
		if _, err := dumpOf(reply[:n], 7); !errors.Is(err, ErrMalformed) {
			t.Errorf("the first %d bytes gave %v", n, err)
		}
	}
	if _, err := dumpOf(Message{Type: 0x1401, Flags: FlagInterrupted}.Marshal(), 0); !errors.Is(err, ErrInterrupted) {
		t.Errorf("a list that may lack an entry gave %v", err)
	}
}

func TestBadAttributes(t *testing.T) {
	attr := AppendUint32(nil, 1, 42)
	for n := 1; n < len(attr); n++ {
		if _, err := ParseAttrs(attr[:n], nil); !errors.Is(err, ErrMalformed) {
			t.Errorf("the first %d bytes gave %v", n, err)
		}
	}
	if _, err := ParseAttrs(attr, make([]byte, len(attr)+1)); !errors.Is(err, ErrMalformed) {
		t.Errorf("a short header gave %v", err)
	}
}

func TestADumpEndsWithItsStatus(t *testing.T) {
	for _, kind := range []uint16{TypeDone, TypeError} {
		if replies, err := dumpOf(status(kind, 7, 0), 7); replies != nil || err != nil {
			t.Errorf("type %d: got %v, %v", kind, replies, err)
		}
		if _, err := dumpOf(status(kind, 7, syscall.ENOMEM), 7); !errors.Is(err, syscall.ENOMEM) {
			t.Errorf("type %d: a failure gave %v", kind, err)
		}
		if _, err := dumpOf(Message{Type: kind}.Marshal(), 0); !errors.Is(err, ErrMalformed) {
			t.Errorf("type %d: no status gave %v", kind, err)
		}
	}
}

func TestSizeLimits(t *testing.T) {
	full := slices.Repeat(Message{Type: 0x1401, Seq: 7}.Marshal(), maxDatagram/headerSize)
	if _, err := dumpOf(slices.Concat(full, reply), 7); !errors.Is(err, syscall.EMSGSIZE) {
		t.Errorf("a long datagram gave %v", err)
	}
	if _, err := dumpOf(full, 7); !errors.Is(err, errTooLong) {
		t.Errorf("an endless dump gave %v", err)
	}
}

func FuzzParse(f *testing.F) {
	f.Add(reply)
	f.Fuzz(func(t *testing.T, datagram []byte) {
		messages, err := Parse(datagram)
		if err != nil && messages != nil || len(messages) > len(datagram)/headerSize {
			t.Errorf("%d bytes gave %d messages and %v", len(datagram), len(messages), err)
		}
		rdmatest.CheckRefusal(t, err)
		for _, m := range messages {
			rdmatest.CheckRefusal(t, m.Err())
			attrs, err := ParseAttrs(m.Data, nil)
			rdmatest.CheckRefusal(t, err)
			var data []byte
			for _, a := range attrs {
				data = AppendAttr(data, a.Type, a.Value)
				value, text, n := attrs.Bytes(a.Type), attrs.Text(a.Type), attrs.Uint(a.Type)
				if !bytes.Contains(datagram, a.Value) || !bytes.HasPrefix(value, []byte(text)) || len(value) < 8 && n>>(8*len(value)) != 0 {
					t.Errorf("attribute %d is %x, or %q, or %d", a.Type, value, text, n)
				}
			}
			if again, err := ParseAttrs(data, nil); err != nil || !reflect.DeepEqual(attrs, again) {
				t.Errorf("%v came back as %v, %v", attrs, again, err)
			}
		}
	})
}
