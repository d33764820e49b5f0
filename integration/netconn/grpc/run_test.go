package grpc_test

import (
	"testing"

	"github.com/goverbs/goverbs/internal/rdmatest"
)

// The example has no Output comment, because go test would then run it where there is no device.
func TestExample(t *testing.T) {
	rdmatest.NeedSoftRoCE(t)
	if got := rdmatest.Printed(t, Example); got != "unary\n5 messages of 200000 bytes came back\n" {
		t.Errorf("it printed %q", got)
	}
}
