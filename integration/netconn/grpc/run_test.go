package grpc_test

import (
	"testing"

	"github.com/goverbs/goverbs/internal/testutil/cmtest"
	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
)

// The example has no Output comment, because go test would then run it where there is no device.
func TestExample(t *testing.T) {
	rdmatest.Slow(t)
	cmtest.AddAddress(t, rdmatest.NeedRC(t), "192.0.2.1/32")
	if got := rdmatest.Printed(t, Example); got != "unary\n5 messages of 200000 bytes came back\n" {
		t.Errorf("it printed %q", got)
	}
}
