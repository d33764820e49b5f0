package manual

import (
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	. "github.com/goverbs/goverbs/internal/testutil/errtest"
	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
)

func callRows(t *testing.T) []row {
	t.Helper()
	return readPage(t, "docs/libibverbs.md").rows(t, "C")
}

func TestCallsLeadToOurNames(t *testing.T) {
	s := newScope(t)
	for _, r := range callRows(t) {
		names := spans(r.cells[1])
		if len(names) == 0 && !strings.HasPrefix(r.cells[1], "**Missing") && !strings.HasPrefix(r.cells[1], "Not needed") {
			t.Errorf("%s: the row names nothing of ours, and does not say that it is missing or not needed", r.line)
		}
		for _, name := range names {
			if !s.has(name) {
				t.Errorf("%s: there is no %s", r.line, name)
			}
		}
	}
}

// publicFunctions asks the C compiler what a header declares.
func publicFunctions(t *testing.T, gcc, header string) []string {
	t.Helper()
	if _, err := os.Stat("/usr/include/" + header); err != nil {
		t.Skipf("needs libibverbs-dev and librdmacm-dev: %v", err)
	}
	list := filepath.Join(t.TempDir(), "declarations")
	compile := exec.Command(gcc, "-fsyntax-only", "-aux-info", list, "-x", "c", "-")
	compile.Stdin = strings.NewReader("#include <" + header + ">\n")
	if out, err := compile.CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, out)
	}
	declarations, err := os.ReadFile(list)
	Check(t, err)
	names := matches(regexp.MustCompile(regexp.QuoteMeta(header)+`:.*?\*/ .*?(\w+) \(`), string(declarations))
	if len(names) == 0 {
		t.Fatalf("found no function in %s", header)
	}
	return slices.DeleteFunc(names, func(name string) bool { return name[0] == '_' || strings.HasPrefix(name, "verbs_") })
}

// TestEveryCallIsListed also refuses a C name that the headers lack. A * in the table stands for any text.
func TestEveryCallIsListed(t *testing.T) {
	gcc := rdmatest.NeedProgram(t, "gcc")
	functions := slices.Concat(publicFunctions(t, gcc, "infiniband/verbs.h"), publicFunctions(t, gcc, "rdma/rdma_cma.h"))
	unlisted := slices.Clone(functions)
	for _, r := range callRows(t) {
		for _, pattern := range spans(r.cells[0]) {
			fits := func(function string) bool {
				ok, err := path.Match(pattern, function)
				Check(t, err)
				return ok
			}
			if !slices.ContainsFunc(functions, fits) {
				t.Errorf("%s: the headers have no %s", r.line, pattern)
			}
			unlisted = slices.DeleteFunc(unlisted, fits)
		}
	}
	// The page is of Debian 12's rdma-core. What later releases add is only reported.
	if verbs, err := os.ReadFile("/usr/include/infiniband/verbs.h"); err == nil && strings.Contains(string(verbs), "ibv_wr_flush") {
		t.Logf("this rdma-core is later than 44, and also has %q", unlisted)
	} else if len(unlisted) > 0 {
		t.Errorf("docs/libibverbs.md lacks %q", unlisted)
	}
}
