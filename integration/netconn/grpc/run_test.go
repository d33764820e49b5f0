package grpc_test

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/goverbs/goverbs/internal/rdmatest"
)

// The example has no Output comment, because go test would then run it where there is no device.
func TestExample(t *testing.T) {
	rdmatest.NeedGuest(t)
	stdout, file := os.Stdout, must(os.Create(filepath.Join(t.TempDir(), "output")))
	defer file.Close()
	os.Stdout = file
	Example()
	os.Stdout = stdout
	if got := string(must(os.ReadFile(file.Name()))); got != "unary\n5 messages of 200000 bytes came back\n" {
		t.Errorf("it printed %q", got)
	}
}
