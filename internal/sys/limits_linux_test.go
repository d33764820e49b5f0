package sys

import (
	"os"
	"strings"
	"testing"
)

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
