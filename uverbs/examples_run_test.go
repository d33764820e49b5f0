package uverbs_test

import (
	"fmt"
	"testing"

	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
	"github.com/goverbs/goverbs/uverbs"
)

// The examples have no Output comments, because go test would then run them where there is no device.
func TestExamples(t *testing.T) {
	rdmatest.NeedRC(t)
	own := newSide(t, open(t, ""), uverbs.QPConfig{}).address()
	sender := own.GID.String()
	if !onRoCE() {
		sender = fmt.Sprint("LID ", own.LID)
	}
	for want, example := range map[string]func(){
		"hello\n":                                Example_sendReceive,
		"block 7\n":                              Example_write,
		"value, with 8 reads served at once\n":   Example_read,
		"was 5 and is 9\n":                       Example_atomics,
		"probe from " + sender + "\n":            Example_datagrams,
		"client 1 says one\nclient 2 says two\n": Example_sharedReceiveQueue,
	} {
		if got := rdmatest.Printed(t, example); got != want {
			t.Errorf("got %q, want %q", got, want)
		}
	}
}
