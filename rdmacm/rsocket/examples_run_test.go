//go:build linux

package rsocket_test

import (
	"testing"

	"github.com/goverbs/goverbs/internal/testutil/cmtest"
	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
)

// The examples have no Output comments, because go test would then run them where there is no device.
func TestExamples(t *testing.T) {
	cmtest.AddAddress(t, rdmatest.NeedRC(t), "192.0.2.1/32")
	noLeaks(t)
	for want, example := range map[string]func(){
		"echo\n": Example,
		"hello, one, by HTTP/1.1\nhello, two, by HTTP/1.1\n": Example_http,
		"hello, TLS, by HTTP/2.0\n":                          Example_tls,
	} {
		if got := rdmatest.Printed(t, example); got != want {
			t.Errorf("got %q, want %q", got, want)
		}
	}
}
