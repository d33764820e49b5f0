package main

import (
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
)

func TestRecordHoldsWhatWasOffered(t *testing.T) {
	rdmatest.Slow(t)
	if os.Getenv(rdmatest.DownloadEnv) == "" {
		t.Skip("needs apidiff, which make test-all downloads")
	}
	root := t.TempDir()
	write := func(path, text string) {
		t.Helper()
		path = filepath.Join(root, path)
		if err := errors.Join(os.MkdirAll(filepath.Dir(path), 0o755), os.WriteFile(path, []byte(text), 0o644)); err != nil {
			t.Fatal(err)
		}
	}
	want := func(record bool, want error, words ...string) {
		t.Helper()
		err := check(root, record)
		if !errors.Is(err, want) {
			t.Fatalf("got %v, want %v", err, want)
		}
		for _, word := range words {
			if !strings.Contains(err.Error(), word) {
				t.Errorf("%q lacks %q", err, word)
			}
		}
	}
	tool := func(spec, field string) string {
		return "package main\ntype flags struct{ N int `json:\"" + field + ",omitempty\"` }\n" +
			"func (flags) Var(string, int, string) {}\nfunc main() { flags{}.Var(\"" + spec + "\", 0, \"\") }\n"
	}
	write("go.mod", "module example.com/m\ngo 1.26\n")
	write("integration/api/.keep", "")
	write("CHANGELOG.md", "# Changes\n### Upgrading\n`Config.Old`\n### New\n`Config.Vector`\n")
	write("lib/lib.go", "package lib\ntype Config struct{ Depth, Old int }\n")
	write("cmd/tool/main.go", tool("s=BYTES", "size"))
	want(false, errUnrecorded, namesFile)
	want(true, nil)

	write("lib/lib.go", "package lib\ntype Config struct{ Depth, Vector int }\n")
	write("cmd/tool/main.go", tool("s,size=BYTES", "size"))
	want(false, errUnrecorded, "Config.Old: removed", "Config.Vector", "tool flag --size VALUE")
	want(true, nil)
	want(false, nil)

	write("lib/lib.go", "package lib\ntype Config struct{ Depth int64 }\n")
	write("cmd/tool/main.go", tool("size=BYTES", "bytes"))
	want(true, errBroken, "Config.Depth", "Config.Vector: removed", "tool flag -s VALUE: removed", "tool json flags.size: removed")
}
