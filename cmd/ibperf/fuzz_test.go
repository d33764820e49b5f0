package main

import (
	"bytes"
	"errors"
	"io"
	"reflect"
	"strings"
	"testing"

	. "github.com/goverbs/goverbs/internal/testutil/errtest"
	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
)

// FuzzFrames reads a peer's stream to its end. Whatever decodes must survive being sent on, and
// whatever is shown of it must be fit for a terminal.
func FuzzFrames(f *testing.F) {
	f.Add(framed(kindHeartbeat, "{}") + framed(kindPlan, sendLatPlan) + framed(kindFailure, `{"Reason":"no\u001b"}`))
	f.Add(framed(kindEndpoint, `{"Endpoint":"v1,RC,qp=17,psn=5,qkey=0,lid=0,mtu=4096,reads=8/128,gid=192.0.2.1"}`) + framed(kindCMPort, `{"Port":1}`))
	f.Add(framed(kindReady, `{"Target":{"Addr":4096,"Key":7},"Receives":512}`) + framed(kindServerCount, `{"Count":1000}`))
	f.Add(framed(kindResult, `{"size":2,"iters":1000,"seconds":0.5,"latency_usec":{"half_round_trip":true}}`))
	f.Add(framed(kindServerCount, "{"+strings.Repeat(" ", maxBody-2)+"}") + framed(kindServerCount, "{"+strings.Repeat(" ", maxBody-1)+"}"))
	f.Fuzz(func(t *testing.T, stream string) {
		o := parse(t, "send-lat")
		for r := strings.NewReader(stream); ; {
			before := r.Len()
			frame, err := readFrame(r)
			rdmatest.CheckRefusal(t, err)
			if taken := before - r.Len(); taken > headerSize+maxBody || err == nil && taken != headerSize+len(frame.body) {
				t.Fatalf("a message of %d bytes took %d", len(frame.body), taken)
			}
			if err != nil {
				return
			}
			m := blank(frame.kind)
			if err := frame.decode(m); err != nil {
				rdmatest.CheckRefusal(t, errors.New(strings.Map(narrow, err.Error())))
				continue
			}
			roundTrip(t, m)
			switch m := m.(type) {
			case *failure:
				rdmatest.CheckRefusal(t, errors.New("failed: "+strings.Map(narrow, printable(m.Reason))))
			case *result:
				if err := m.check(o, 2); err == nil {
					Check(t, printer{options: o, w: io.Discard}.row(m))
				}
			}
		}
	})
}

// narrow makes each character one byte, since printable limits characters.
func narrow(r rune) rune {
	if r > 0xa0 {
		return '?'
	}
	return r
}

func blank(k kind) message {
	return [len(kindNames)]message{new(heartbeat), new(failure), new(plan), new(endpoint), new(cmPort), new(ready), new(result), new(serverCount)}[k]
}

func roundTrip(t *testing.T, m message) {
	b, err := encode(m)
	Check(t, err)
	if len(b) > headerSize+maxBody { // JSON has escaped a long text.
		return
	}
	frame, err := readFrame(bytes.NewReader(b))
	Check(t, err)
	again := blank(m.kind())
	if err := frame.decode(again); err != nil || !reflect.DeepEqual(m, again) {
		t.Errorf("%+v came back as %+v, %v", m, again, err)
	}
}
