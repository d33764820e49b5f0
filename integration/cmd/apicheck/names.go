package main

import (
	"cmp"
	"fmt"
	"go/importer"
	"go/token"
	"go/types"
	"io"
	"os"
	"os/exec"
	"regexp"
	"slices"
	"strings"
)

var internal = regexp.MustCompile(`(^|/)internal(/|$)`)

// scanNames returns a line for each thing that the module's importable packages offer on linux/amd64.
func scanNames(root string) (lines []string, err error) {
	list := exec.Command("go", "list", "-deps", "-export", "-f",
		`{{.ImportPath}}|{{.Export}}|{{if and (not .DepOnly) .GoFiles (ne .Name "main")}}{{.Module.Path}}{{end}}`, "./...")
	list.Dir, list.Stderr = root, os.Stderr
	list.Env = append(list.Environ(), "CGO_ENABLED=0", "GOOS=linux", "GOARCH=amd64")
	out, err := list.Output()
	if err != nil {
		return nil, fmt.Errorf("go list: %w", err)
	}
	exports := map[string]string{}
	load := importer.ForCompiler(token.NewFileSet(), "gc", func(path string) (io.ReadCloser, error) { return os.Open(exports[path]) })
	for line := range strings.Lines(string(out)) { // A package follows those that it imports.
		fields := strings.Split(strings.TrimSpace(line), "|")
		path, module := fields[0], fields[2]
		if exports[path] = fields[1]; module == "" || internal.MatchString(path) {
			continue
		}
		pkg, err := load.Import(path)
		if err != nil {
			return nil, err
		}
		s := scanner{pkg: pkg, names: map[types.Object]string{}}
		for _, line := range s.scan() {
			lines = append(lines, strings.TrimPrefix(path, module+"/")+" "+line)
		}
	}
	// In order of package and name, a type's members follow it.
	key := func(line string) string { return recordLine.ReplaceAllString(line, "$1 $3 $2") }
	slices.SortFunc(lines, func(a, b string) int { return strings.Compare(key(a), key(b)) })
	return lines, nil
}

// A scanner describes one package. A limit on a name's use follows " // ", so that lifting it is no break.
type scanner struct {
	pkg   *types.Package
	names map[types.Object]string // the types that the package's record describes, and by what name
	queue []*types.Named          // the same types, in order
	lines []string
}

func (s *scanner) add(words ...string) { s.lines = append(s.lines, strings.Join(words, " ")) }

func (s *scanner) include(t *types.Named, name string) {
	if s.names[t.Obj()] == "" {
		s.names[t.Obj()], s.queue = name, append(s.queue, t)
	}
}

// hidden reports whether programs cannot name a type, though they may be handed its values.
func hidden(t types.Object) bool {
	return t.Pkg() != nil && (!t.Exported() || internal.MatchString(t.Pkg().Path()))
}

func (s *scanner) scan() []string {
	names := slices.DeleteFunc(slices.Clone(s.pkg.Scope().Names()), func(name string) bool { return !token.IsExported(name) })
	for _, name := range names { // A type may move to an internal package and leave an alias, and its record stays the same.
		if object, ok := s.pkg.Scope().Lookup(name).(*types.TypeName); ok {
			if t, ok := types.Unalias(object.Type()).(*types.Named); ok && (t.Obj() == object || hidden(t.Obj())) {
				s.include(t, name)
			} else {
				s.add("type", name, "=", s.describe(types.Unalias(object.Type())))
			}
		}
	}
	for _, name := range names {
		switch object := s.pkg.Scope().Lookup(name).(type) {
		case *types.Const:
			s.add("const", name, s.describe(object.Type()), "=", object.Val().ExactString())
		case *types.Var:
			s.add("var", name, s.describe(object.Type()))
		case *types.Func:
			s.add("func", name+strings.TrimPrefix(s.describe(object.Type()), "func"))
		}
	}
	for i := 0; i < len(s.queue); i++ { // It grows meanwhile.
		s.scanType(s.queue[i], s.names[s.queue[i].Obj()])
	}
	return s.lines
}

const needsPointer = " // through a pointer"

func (s *scanner) scanType(t *types.Named, name string) {
	byValue, all := types.NewMethodSet(t), types.NewMethodSet(types.NewPointer(t))
	if types.IsInterface(t) {
		all = byValue
	}
	for m := range all.Methods() {
		if method := m.Obj().Name(); m.Obj().Exported() {
			line := name + "." + method + strings.TrimPrefix(s.describe(m.Type()), "func")
			if byValue.Lookup(nil, method) == nil {
				line += needsPointer
			}
			s.add("method", line)
		}
	}
	if u, ok := t.Underlying().(*types.Struct); ok {
		s.add("type", s.describe(t), "struct")
		if types.Comparable(t) {
			s.add("comparable", name)
		}
		s.scanFields(t, u, map[*types.Var]bool{})
	} else if u, ok := t.Underlying().(*types.Interface); ok && slices.ContainsFunc(slices.Collect(u.Methods()), func(m *types.Func) bool { return !m.Exported() }) {
		s.add("type", s.describe(t), "interface with unexported methods")
		for _, other := range s.queue {
			if other != t && types.Implements(other, u) {
				s.add("implementation", s.describe(other), "of", name)
			} else if types.Implements(types.NewPointer(other), u) {
				s.add("implementation", s.describe(other), "of", name+needsPointer)
			}
		}
	} else { // An interface is spelled out, since a new method breaks the programs that implement it.
		s.add("type", s.describe(t), s.describe(t.Underlying()))
	}
}

// scanFields adds the fields of u, and of the structs that it embeds, that can be selected from t.
func (s *scanner) scanFields(t *types.Named, u *types.Struct, seen map[*types.Var]bool) {
	for field := range u.Fields() {
		selected, path, _ := types.LookupFieldOrMethod(t, true, field.Pkg(), field.Name())
		if selected != field || seen[field] {
			continue
		}
		if seen[field] = true; field.Exported() {
			line := s.names[t.Obj()] + "." + field.Name() + " " + s.describe(field.Type())
			if len(path) > 1 { // A literal cannot set it.
				line += " // promoted"
			}
			s.add("field", line)
		}
		inner := field.Type().Underlying()
		if pointer, ok := inner.(*types.Pointer); ok {
			inner = pointer.Elem().Underlying()
		}
		if inner, ok := inner.(*types.Struct); ok && field.Embedded() {
			s.scanFields(t, inner, seen)
		}
	}
}

var (
	parameterName = regexp.MustCompile(`(\(|, )(?:(chan )|[a-z_]\w* )`)
	singleResult  = regexp.MustCompile(`\) \(([^(),]+)\)`) // It has parentheses if it had a name.
	qualifiedName = regexp.MustCompile(`\w+\.\w+`)
)

// describe writes a type without the names of parameters, which may change. It includes the hidden types that it meets.
func (s *scanner) describe(t types.Type) string {
	packages := map[string]*types.Package{}
	text := types.TypeString(t, func(p *types.Package) string { packages[p.Name()] = p; return p.Name() })
	text = singleResult.ReplaceAllString(parameterName.ReplaceAllString(text, "$1$2"), ") $1")
	return qualifiedName.ReplaceAllStringFunc(text, func(qualified string) string {
		pkg, name, _ := strings.Cut(qualified, ".")
		if packages[pkg] != nil {
			if named, ok := types.Unalias(packages[pkg].Scope().Lookup(name).Type()).(*types.Named); ok {
				if hidden(named.Obj()) {
					s.include(named, name)
				}
				return cmp.Or(s.names[named.Obj()], qualified)
			}
		}
		return qualified
	})
}
