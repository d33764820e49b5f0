package rdmatest

import (
	"cmp"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
)

// CProgramsEnv names the directory in which the test driver has called [CompileC].
const CProgramsEnv = "GOVERBS_C_PROGRAMS"

// CProgram returns, in the guest, the path of a program built from the
// package's testdata/NAME.c and rdma-core. Compiling is slow under emulation,
// so the test driver does it beforehand.
func CProgram(t testing.TB, name string) string {
	t.Helper()
	NeedDevice(t)
	NeedProgram(t, "gcc")
	path, err := CompileC(filepath.Join("testdata", name+".c"), cmp.Or(os.Getenv(CProgramsEnv), os.TempDir()))
	if err != nil {
		t.Fatal(err)
	}
	return path
}

// CompileC builds a C file into a directory, unless it is there, and returns the program's path.
func CompileC(source, dir string) (string, error) {
	source, err := filepath.Abs(source)
	if err != nil {
		return "", err
	}
	path := filepath.Join(dir, strings.TrimSuffix(source, ".c"))
	if _, err := os.Stat(path); err == nil {
		return path, nil
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return "", err
	}
	if out, err := exec.Command("gcc", "-o", path, source, "-Wl,--as-needed", "-lrdmacm", "-libverbs").CombinedOutput(); err != nil {
		return "", fmt.Errorf("compiling %s: %w\n%s", source, err, out)
	}
	return path, nil
}
