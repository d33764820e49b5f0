// Package arm64 runs the providers' tests as arm64 programs, under qemu-user. That executes the
// assembly and finds what depends on amd64's layouts. It cannot show that a barrier is the right one.
package arm64

import (
	"bytes"
	"encoding/json"
	"errors"
	"io"
	"os"
	"os/exec"
	"runtime"
	"strings"
	"testing"

	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
)

const module = "github.com/goverbs/goverbs/"

// mustPass names, for each package, tests that must run and not skip. All its others run too.
var mustPass = map[string][]string{
	"internal/sys":              {"TestRegisterStores", "TestBurst", "TestBurstBlock"},
	"internal/testutil/fakedev": nil,
	"internal/provider/efa":     nil,
	"internal/provider/mlx5":    nil,
	"internal/provider/rxe":     nil,
	"internal/provider/siw":     nil,
	"uverbs":                    nil,
	// The C libraries stay native, in a child of the emulated test.
	"integration/internal/vendors": {"TestMLX5", "TestEFANewer", "TestOneWrongBitIsFound", "TestPostingAndPollingAllocateNothing"},
}

func TestProviders(t *testing.T) {
	rdmatest.Slow(t)
	if runtime.GOOS != "linux" || runtime.GOARCH != "amd64" || os.Getenv(rdmatest.DownloadEnv) == "" {
		t.Skip("takes minutes on linux/amd64, so only make test-all runs it")
	}
	// One release of each C library is enough here, and EFA's must be the one with writes.
	args := []string{"test", "-json", "-count=1", "-vet=off", "-ldflags=-w", "-skip", "^(TestMLX5Newer|TestEFA)$", "-exec", rdmatest.NeedProgram(t, "qemu-aarch64")}
	for path := range mustPass {
		args = append(args, module+path)
	}
	args = append(args, module+"internal/provider/...") // Any other provider's tests that need no guest.
	cmd := exec.CommandContext(t.Context(), "go", args...)
	var stderr bytes.Buffer
	cmd.Env, cmd.Stderr = append(cmd.Environ(), "GOARCH=arm64", "CGO_ENABLED=0"), &stderr
	out, runErr := cmd.Output()

	type id struct{ Package, Test string }
	passed, counts, output := map[id]bool{}, map[string]int{}, map[id]string{}
	for events := json.NewDecoder(bytes.NewReader(out)); ; {
		var e struct {
			id
			Action, Output string
			Elapsed        float64
		}
		if err := events.Decode(&e); errors.Is(err, io.EOF) {
			break
		} else if err != nil {
			t.Fatal(err)
		}
		e.Package = strings.TrimPrefix(e.Package, module)
		output[e.id] += e.Output
		switch {
		case e.Action == "fail" || e.Action == "build-fail":
			t.Errorf("%s %s failed:\n%s", e.Package, e.Test, output[e.id])
		case e.Action == "pass" && e.Test == "":
			t.Logf("%s: %d tests passed, in %.0f s", e.Package, counts[e.Package], e.Elapsed)
		case e.Action == "pass" && !strings.Contains(e.Test, "/"):
			passed[e.id] = true
			counts[e.Package]++
		}
	}
	if runErr != nil {
		t.Errorf("go test: %v\n%s", runErr, &stderr)
	}
	for path, tests := range mustPass {
		if counts[path] == 0 {
			t.Errorf("no test of %s passed", path)
		}
		for _, name := range tests {
			if !passed[id{path, name}] {
				t.Errorf("%s %s did not pass:\n%s", path, name, output[id{path, name}])
			}
		}
	}
}
