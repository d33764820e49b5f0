package sys

import (
	"os"
	"strings"
	"testing"
	"testing/fstest"
)

func TestAttributeSizeLimit(t *testing.T) {
	longest := strings.Repeat("1", MaxAttribute-1)
	if got, err := ReadAttribute(fstest.MapFS{"a": {Data: []byte(longest + "\n")}}.Open("a")); got != longest || err != nil {
		t.Errorf("the longest file gave %d bytes and %v", len(got), err)
	}
	if _, err := ReadAttribute(os.Open("/dev/zero")); err == nil || !strings.Contains(err.Error(), "more than 4096 bytes") {
		t.Errorf("an endless file gave %v", err)
	}
}

func TestAShortEventIsRefused(t *testing.T) {
	r, w, err := os.Pipe()
	if err != nil {
		t.Fatal(err)
	}
	defer r.Close()
	defer w.Close()
	if _, err := w.Write(make([]byte, 7)); err != nil {
		t.Fatal(err)
	}
	if got, err := ReadEvent(r.Fd(), make([]byte, 8)); got || err == nil || !strings.Contains(err.Error(), "7 bytes, not 8") {
		t.Errorf("got %v and %v", got, err)
	}
}
