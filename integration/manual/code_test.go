package manual

import (
	"errors"
	"fmt"
	"go/ast"
	"go/importer"
	"go/parser"
	"go/token"
	"go/types"
	"io"
	"os"
	"os/exec"
	"path"
	"slices"
	"strings"
	"sync"
	"testing"

	. "github.com/goverbs/goverbs/internal/testutil/errtest"
)

const module = "github.com/goverbs/goverbs/"

// imports are the packages that a page may name without importing them.
var imports = []string{
	"context", "crypto/tls", "errors", "fmt", "io", "log", "net", "net/netip", "os", "runtime", "syscall", "time", "bufio",
	module + "uverbs", module + "uverbs/work", module + "negotiation", module + "rdmacm", module + "rdmacm/rsocket",
	module + "mad", module + "mad/cm", module + "mad/perf", module + "mad/sa", module + "mad/smp", module + "netlinkls",
	module + "integration/guest", module + "internal/testutil/rdmatest", module + "internal/provider", module + "internal/sys",
	module + "internal/testutil/fakedev",
}

// variables are those that a page may use without declaring them.
const variables = `
var (
	ctx           context.Context
	dev           *uverbs.Device
	pd            *uverbs.PD
	cq            *uverbs.CQ
	qp            *uverbs.QP
	mr            *uverbs.MR
	remote        work.Remote
	route         *rdmacm.Route
	req           *rdmacm.Request
	conn          *rdmacm.Conn
	administrator *sa.Client
)
`

// A compiler type-checks against the packages as the go command builds them.
type compiler struct {
	files    *token.FileSet
	importer types.Importer
}

var sharedCompiler = sync.OnceValues(func() (*compiler, error) {
	list := exec.Command("go", append([]string{"list", "-deps", "-export", "-f", "{{.ImportPath}} {{.Export}}"}, imports...)...)
	list.Stderr = os.Stderr
	out, err := list.Output()
	if err != nil {
		return nil, fmt.Errorf("go list: %w", err)
	}
	exports := map[string]string{}
	for l := range strings.Lines(string(out)) {
		name, file, _ := strings.Cut(strings.TrimSpace(l), " ")
		exports[name] = file
	}
	files := token.NewFileSet()
	return &compiler{files, importer.ForCompiler(files, "gc", func(name string) (io.ReadCloser, error) {
		if exports[name] == "" {
			return nil, errors.New("it is not among this test's imports")
		}
		return os.Open(exports[name])
	})}, nil
})

func newCompiler(t *testing.T) *compiler {
	t.Helper()
	c, err := sharedCompiler()
	Check(t, err)
	return c
}

// compile checks a whole file, or else a fragment: statements, which need not use what they declare.
func (c *compiler) compile(b block) (*types.Package, error) {
	source := fmt.Sprintf("//line /%s:%d\n%s", b.page, b.number+1, b.code)
	fragment := !strings.HasPrefix(b.code, "package ")
	if fragment {
		source = "package fragment\nimport (\"" + strings.Join(imports, `"; "`) + "\")\n" + variables + "func _() {\n" + source + "}\n"
	}
	file, err := parser.ParseFile(c.files, "", source, 0)
	if err != nil {
		return nil, err
	}
	var errs []error
	config := types.Config{Importer: c.importer, Error: func(err error) {
		unused := strings.Contains(err.Error(), "declared and not used") || strings.Contains(err.Error(), "imported and not used")
		if !fragment || !unused {
			errs = append(errs, err)
		}
	}}
	pkg, _ := config.Check("page", c.files, []*ast.File{file}, nil) // Error has had them all.
	return pkg, errors.Join(errs...)
}

// joinProgram joins a program that a page shows in parts: a block with a package line, and every Go block after it.
func joinProgram(blocks []block) (joined []block) {
	program := -1
	for _, b := range blocks {
		if b.language == "go" && strings.HasPrefix(b.code, "package ") {
			program = len(joined)
		} else if b.language == "go" && program >= 0 {
			joined[program].code += fmt.Sprintf("//line /%s:%d\n%s", b.page, b.number+1, b.code)
			continue
		}
		joined = append(joined, b)
	}
	return joined
}

func TestGoBlocksCompile(t *testing.T) {
	c := newCompiler(t)
	compiled := 0
	for _, p := range readPages(t) {
		for _, b := range joinProgram(p.blocks) {
			// Go must not slip by under another label, or none.
			if languages := []string{"go", "sh", "text", "dockerfile", "yaml"}; !slices.Contains(languages, b.language) {
				t.Errorf("%s: the block's language is %q, want one of %q", b.line, b.language, languages)
			}
			if b.language == "go" {
				compiled++
				if _, err := c.compile(b); err != nil {
					t.Error(err)
				}
			}
		}
	}
	if compiled == 0 {
		t.Error("there is no Go in the manual")
	}
}

func TestWrongBlocksDoNotCompile(t *testing.T) {
	for _, code := range []string{
		"_, err := qp.Drain()",
		"_, err := pd.NewQP(uverbs.QPConfig{Reads: 1})",
		"err := qp.Drain(ctx)",
		"unknown.Close()",
		"qp.Close(",
		"package main\nfunc main() { unused := 1 }",
		"package main\nfunc main() { fmt.Println() }",
	} {
		if _, err := newCompiler(t).compile(block{line: line{page: "page.md"}, code: code + "\n"}); err == nil {
			t.Errorf("%q compiled", code)
		}
	}
}

// A scope finds names such as uverbs.QP.Close, QPConfig.Tag and qp.Close.
type scope struct {
	packages map[string]*types.Package
	starts   map[string][]types.Type // the variables, and our packages' types
}

func newScope(t *testing.T) scope {
	t.Helper()
	fragment, err := newCompiler(t).compile(block{line: line{page: "empty"}})
	Check(t, err)
	s := scope{map[string]*types.Package{}, map[string][]types.Type{}}
	for _, pkg := range append(fragment.Imports(), fragment) {
		s.packages[path.Base(pkg.Path())] = pkg
		if pkg == fragment || strings.HasPrefix(pkg.Path(), module) && !strings.Contains(pkg.Path(), "/internal/") {
			for _, name := range pkg.Scope().Names() {
				s.starts[name] = append(s.starts[name], pkg.Scope().Lookup(name).Type())
			}
		}
	}
	return s
}

// knows reports whether a name begins with something in the scope.
func (s scope) knows(name string) bool {
	first, _, _ := strings.Cut(name, ".")
	return s.packages[first] != nil || s.starts[first] != nil
}

func (s scope) has(name string) bool {
	parts := strings.Split(name, ".")
	if pkg := s.packages[parts[0]]; pkg != nil && len(parts) > 1 {
		object := pkg.Scope().Lookup(parts[1])
		return object != nil && object.Exported() && hasMembers(object.Type(), parts[2:])
	}
	return s.packages[name] != nil ||
		slices.ContainsFunc(s.starts[parts[0]], func(t types.Type) bool { return hasMembers(t, parts[1:]) })
}

func hasMembers(t types.Type, names []string) bool {
	for _, name := range names {
		member, _, _ := types.LookupFieldOrMethod(t, true, nil, name)
		if member == nil {
			return false
		}
		t = member.Type()
	}
	return true
}
