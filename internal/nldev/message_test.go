package nldev

import (
	"bytes"
	"errors"
	"maps"
	"slices"
	"syscall"
	"testing"

	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
)

func message(kind uint16, seq uint32, body []byte) []byte {
	b := request(0, 0, seq, body)
	order.PutUint16(b[4:], kind)
	return b
}

var reply = message(0x1401, 7, appendAttr(appendUint32(nil, 1, 42), 2, []byte("rxe0\x00")))

func TestParse(t *testing.T) {
	stale := message(typeError, 6, []byte{0xff, 0xff, 0xff, 0xff})
	replies, done, err := parse(slices.Concat(stale, reply, message(typeDone, 7, make([]byte, 4))), 7)
	if err != nil || !done || len(replies) != 1 || replies[0].number(1) != 42 || replies[0].text(2) != "rxe0" {
		t.Errorf("got %v, %v, %v", replies, done, err)
	}
	if _, _, err := parse(stale, 6); !errors.Is(err, syscall.EPERM) {
		t.Errorf("got %v, want EPERM", err)
	}
	for n := 1; n < len(reply); n++ {
		if _, _, err := parse(reply[:n], 7); !errors.Is(err, errMalformed) {
			t.Errorf("the first %d bytes gave %v", n, err)
		}
	}
}

func TestSizeLimits(t *testing.T) {
	full := slices.Repeat(message(0x1401, 7, nil), maxDatagram/headerSize)
	if _, _, err := parse(slices.Concat(full, reply), 7); !errors.Is(err, syscall.EMSGSIZE) {
		t.Errorf("a long datagram gave %v", err)
	}
	if _, err := collect(func() ([]byte, error) { return full, nil }, 7, true); !errors.Is(err, errMalformed) {
		t.Errorf("an endless dump gave %v", err)
	}
}

func FuzzParse(f *testing.F) {
	f.Add(reply)
	f.Fuzz(func(t *testing.T, datagram []byte) {
		replies, _, err := parse(datagram, 7)
		if err != nil && replies != nil || len(replies) > len(datagram)/headerSize {
			t.Errorf("%d bytes gave %d replies and %v", len(datagram), len(replies), err)
		}
		rdmatest.CheckRefusal(t, err)
		for _, a := range replies {
			var body []byte
			for id, value := range a {
				if body = appendAttr(body, id, value); !bytes.Contains(datagram, value) || !bytes.HasPrefix(value, []byte(a.text(id))) || len(value) < 8 && a.number(id)>>(8*len(value)) != 0 {
					t.Errorf("attribute %d is %x, or %q, or %d", id, value, a.text(id), a.number(id))
				}
			}
			if again, err := parseAttrs(body); err != nil || !maps.EqualFunc(a, again, bytes.Equal) {
				t.Errorf("%v came back as %v, %v", a, again, err)
			}
		}
	})
}
