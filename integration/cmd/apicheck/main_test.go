package main

import (
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

// A project is a module in a temporary directory.
type project struct {
	*testing.T
	root string
}

func newProject(t *testing.T, steps string) project {
	p := project{t, t.TempDir()}
	p.write("go.mod", "module example.com/m\ngo 1.26\n")
	p.write("integration/api/.keep", "")
	p.write("CHANGELOG.md", "# Changes\n### Upgrading\n"+steps+"\n### New\n`Config.Vector`\n")
	return p
}

func (p project) write(path, text string) {
	p.Helper()
	path = filepath.Join(p.root, path)
	if err := errors.Join(os.MkdirAll(filepath.Dir(path), 0o755), os.WriteFile(path, []byte(text), 0o644)); err != nil {
		p.Fatal(err)
	}
}

// want runs the check, and returns its message.
func (p project) want(record bool, want error, words ...string) string {
	p.Helper()
	err := check(p.root, record)
	if !errors.Is(err, want) {
		p.Fatalf("got %v, want %v", err, want)
	} else if err == nil {
		return ""
	}
	for _, word := range words {
		if !strings.Contains(err.Error(), word) {
			p.Errorf("%q lacks %q", err, word)
		}
	}
	return err.Error()
}

func tool(spec, field string) string {
	return "package main\ntype flags struct{ N int `json:\"" + field + ",omitempty\"` }\n" +
		"func (flags) Var(string, int, string) {}\nfunc main() { flags{}.Var(\"" + spec + "\", 0, \"\") }\n"
}

func TestRecordHoldsWhatWasOffered(t *testing.T) {
	p := newProject(t, "`Config.Old`")
	p.write("lib/lib.go", "package lib\ntype Config struct{ Depth, Old int }\n")
	p.write("cmd/tool/main.go", tool("s=BYTES", "size"))
	p.want(false, errUnrecorded, "+ lib type Config struct")
	p.want(true, nil)

	p.write("lib/lib.go", "package lib\ntype Config struct{ Depth, Vector int }\n")
	p.write("cmd/tool/main.go", tool("s,size=BYTES", "size"))
	p.want(false, errUnrecorded, "- lib field Config.Old int", "+ lib field Config.Vector int", "+ tool flag --size VALUE")
	p.want(true, nil)
	p.want(false, nil)

	p.write("lib/lib.go", "package lib\ntype Config struct{ Depth int64 }\n")
	p.write("cmd/tool/main.go", tool("size=BYTES", "bytes"))
	p.want(true, errBroken, "- lib field Config.Depth int", "- lib field Config.Vector int", "- tool flag -s VALUE", "- tool json flags.size")
}

func TestEachBreakNeedsItsOwnStep(t *testing.T) {
	present := []string{"a/lib type Config struct", "tool flag --json"}
	for _, c := range []struct{ line, step, tooLittle string }{
		{"a/lib func Open() error", "`Open` is gone", "Open is gone, as are `OpenAll` and `other.Open`"},
		{"a/lib var ErrGone error", "`lib.ErrGone`", "`lib`"},
		{"a/lib field Config.Depth int", "`Config.Depth`", "`Config` loses `Depth`"},
		{"a/lib method Old.Close() error", "`Old`", "`Close`"},
		{"tool flag -s VALUE", "`tool -s`", "`other -s`\n`tool --size`"},
		{"tool json report.size", "`size` in the output of `tool --json`", "`size`\n`tool`"},
	} {
		if !hasStep(c.step, c.line, present) || hasStep(c.tooLittle, c.line, present) {
			t.Errorf("%s: want %q accepted, and %q refused", c.line, c.step, c.tooLittle)
		}
	}
}

func TestBreaksAreToldFromOtherChanges(t *testing.T) {
	changes := []struct{ before, after, broken string }{
		{"const A = 1", "const A = 2", "const A untyped int = 1"},
		{"const B = 1", "const B int = 1", "const B untyped int = 1"},
		{"var C <-chan []int", "var C chan<- []int", "var C <-chan []int"},
		{"func D(...int) {}", "func D([]int) {}", "func D(...int)"},
		{"func E[T any](T) {}", "func E[T comparable](T) {}", "func E[T any](T)"},
		{"type F uint8", "type F int8", "type F uint8"},
		{"type G struct{ n int }", "type G struct{ n []int }", "comparable G"},
		{"type H interface{ A() }", "type H interface{ A(); B() }", "type H interface{A()}"},
		{"type I int; func (I) M() {}", "type I int; func (*I) M() {}", "method I.M()"},
		{"type J struct{ j }; type j struct{ N int }", "type J struct{ j }; type j struct{}", "field J.N int // promoted"},
		{"type K struct{ N int }", "type K struct{ k }; type k struct{ N int }", "field K.N int"},
		{"var L l; type l int; func (l) M() {}", "var L l; type l int", "method l.M()"},
		{"type M interface{ m() }; type N int; func (N) m() {}", "type M interface{ m() }; type N int", "implementation N of M"},
		{"type O = int", "type O int", "type O = int"},
		{"var P map[string][2]*I", "var P map[string][3]*I", "var P map[string][2]*I"},

		{"func Q(a func(b int)) (c error) { return }", "func Q(x func(y int)) error { return nil }", ""},
		{"type R struct{ A, b int }", "type R struct{ C, A int }", ""},
		{"type S interface{ s() }", "type S interface{ s(); T() }", ""},
		{"type W int; func (*W) M(c chan int) {}", "type W int; func (W) M(chan int) {}", ""},
		{"type U struct{ N int }; func (*U) M(U) {}", "type U = moved.V", ""},
	}
	before, after, want := "package lib\n", "package lib\nimport \"example.com/m/internal/moved\"\n", map[string]bool{}
	for _, c := range changes {
		before, after = before+c.before+"\n", after+c.after+"\n"
		if c.broken != "" {
			want["- lib "+c.broken] = true
		}
	}
	p := newProject(t, "")
	p.write("internal/moved/moved.go", "package moved\ntype V struct{ N int }\nfunc (*V) M(V) {}\n")
	p.write("lib/lib.go", before)
	p.want(true, nil)
	p.write("lib/lib.go", after)
	for _, line := range strings.Split(p.want(true, errBroken), "\n")[1:] {
		if !want[line] {
			t.Errorf("%q is taken for a break", line)
		}
		delete(want, line)
	}
	for line := range want {
		t.Errorf("%q is not reported", line)
	}
}
