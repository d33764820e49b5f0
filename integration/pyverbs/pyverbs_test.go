// Package pyverbs checks the emulated adapters with rdma-core's own tests.
package pyverbs

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/goverbs/goverbs/integration/guest"
	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
)

// Debian's modules fit only Debian's Python.
const python = "/usr/bin/python3"

// The package is unpacked, since installing it would bring rdma-core's services and udev rules.
// The mlx5 files test direct verbs, which neither goverbs nor the emulator has.
const unpack = `cd "$1"
	apt-get -qq download python3-pyverbs
	dpkg-deb -x ./*.deb .
	mv usr/share/doc/rdma-core/tests usr/lib/python3/dist-packages/pyverbs .
	gunzip tests/*.gz
	rm tests/test_mlx5_* tests/test_cuda_*
	` + python + ` -m compileall -q tests pyverbs
	chmod -R a+rX "$1" "$1/.."`

func TestRDMACoreSuite(t *testing.T) {
	rdmatest.Slow(t)
	if os.Getenv(rdmatest.DownloadEnv) == "" {
		t.Skip("needs Debian's python3-pyverbs, which make test-all downloads")
	}
	rdmatest.NeedProgram(t, python)
	dir := t.TempDir()
	rdmatest.Run(t, "sh", "-ec", unpack, "sh", dir)
	name, _, _ := strings.Cut(os.Getenv(rdmatest.KernelsEnv), ",")
	kernel, err := guest.FindKernel(t.Context(), name)
	if err != nil {
		t.Fatal(err)
	}
	for _, c := range []struct {
		adapter guest.Adapter
		device  string
		floor   int
	}{{guest.MLX5, "mlx5_0", 104}, {guest.MLX5RoCE, "mlx5_0", 106}, {guest.EFA, "efa_0", 62}} {
		if c.adapter == guest.MLX5RoCE && !rdmatest.Soaking() { // It takes minutes, and differs little from InfiniBand.
			continue
		}
		t.Run(string(c.adapter), func(t *testing.T) {
			var out strings.Builder
			status, err := guest.Run(t.Context(), guest.Config{
				Kernel: kernel, Adapters: []guest.Adapter{c.adapter}, Timeout: 12 * time.Minute, Stdout: &out, Stderr: &out,
				Env: []string{"PYTHONPATH=" + dir + ":" + filepath.Join(dir, "tests")},
			}, python, "testdata/run.py", "--dev", c.device)
			var passed, skipped, xrc int
			_, counts, _ := strings.Cut(out.String(), "\ncounts: ")
			if _, scanErr := fmt.Sscan(counts, &passed, &skipped, &xrc); status != 0 || err != nil || scanErr != nil || passed < c.floor {
				t.Fatalf("status %d, error %v, and %d passes where %d are wanted:\n%s", status, err, passed, c.floor, &out)
			}
			t.Logf("count: %d passed", passed)
			t.Logf("count: %d skipped", skipped)
			t.Logf("count: %d left out, for XRC", xrc)
		})
	}
}
