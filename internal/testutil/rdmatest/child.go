package rdmatest

import (
	"bytes"
	"flag"
	"os"
	"os/exec"
	"regexp"
	"testing"
)

const childEnv = "GOVERBS_CHILD"

// InChild reports whether this is a process of its own for a top-level test
// that changes its process for good. If not, it runs one, and fails the test if
// that fails. What the child runs counts as covered, and the counts that it
// logs are logged again.
func InChild(t *testing.T) bool {
	t.Helper()
	if os.Getenv(childEnv) == t.Name() {
		return true
	}
	self, err := os.Executable()
	if err != nil {
		t.Fatal(err)
	}
	// A test binary merges into its profile what its children leave in that directory.
	cmd := exec.CommandContext(t.Context(), self, "-test.v", "-test.run=^"+regexp.QuoteMeta(t.Name())+"$",
		"-test.gocoverdir="+flag.Lookup("test.gocoverdir").Value.String())
	cmd.Env = append(cmd.Environ(), childEnv+"="+t.Name())
	out, err := cmd.CombinedOutput()
	if err != nil || !bytes.Contains(out, []byte("--- PASS: "+t.Name()+" ")) {
		// The child's verdicts must not pass for this process's own.
		t.Fatalf("the child: %v\n%s", err, bytes.ReplaceAll(out, []byte("--- "), nil))
	}
	for _, line := range regexp.MustCompile(`count: .*`).FindAll(out, -1) {
		t.Logf("%s", line)
	}
	return false
}
