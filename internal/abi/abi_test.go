package abi_test

import (
	"debug/dwarf"
	"fmt"
	"go/ast"
	"go/constant"
	"go/importer"
	"go/parser"
	"go/token"
	"go/types"
	"os"
	"path/filepath"
	"reflect"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
)

// arches share one C layout for everything here, since both are LP64 with
// natural alignment. What can differ is Go's.
var arches = []string{"amd64", "arm64"}

func TestDeclarationsMatchKernelHeaders(t *testing.T) {
	kernel := newHeaders(t)
	names, err := filepath.Glob("*.go")
	if err != nil {
		t.Fatal(err)
	}
	source := map[string]string{}
	for _, name := range names {
		if !strings.HasSuffix(name, "_test.go") {
			text, err := os.ReadFile(name)
			if err != nil {
				t.Fatal(err)
			}
			source[name] = string(text)
		}
	}
	report := check(t, kernel, source)
	for _, fault := range report.faults {
		t.Error(fault)
	}
	if report.structs == 0 || report.fields == 0 || report.constants == 0 {
		t.Error("found nothing to check")
	}
	t.Logf("checked %d structs, %d fields and %d constants", report.structs, report.fields, report.constants)
}

func TestWrongDeclarationsAreCaught(t *testing.T) {
	rdmatest.Slow(t)
	const source = `package abi
const (
	IB_QPS_RTS      = 3
	IB_QPS_RTR      = 3
	IB_NO_SUCH_NAME = 0
	IB_UVERBS_DEVICE_ATOMIC_WRITE = 1 << 41
)
// Right is struct ib_uverbs_sge.
type Right struct { Addr uint64; Length, LKey uint32 }
// InUnion is struct ib_uverbs_attr.
type InUnion struct { _ uint64; DataS64 int64 }
// Swapped is struct ib_uverbs_sge.
type Swapped struct { Addr uint64; LKey, Length uint32 }
// Narrow is struct ib_uverbs_sge.
type Narrow struct { Addr, _ uint32; _ uint64 }
// Short is struct ib_uverbs_sge.
type Short struct { Addr uint64 }
// Misnamed is struct ib_uverbs_sge.
type Misnamed struct { Address, _ uint64 }
// BadTag is struct ib_uverbs_sge.
type BadTag struct { A uint64 "c:\"addr.low\""; _ uint64 }
// Pointer is struct ib_uverbs_sge.
type Pointer struct { Addr *byte; _ uint64 }
// Unknown is struct ib_no_such_struct.
type Unknown struct{}
// Orphan names no twin.
type Orphan struct{}
`
	want := []string{
		"BadTag.A: struct ib_uverbs_sge has no member addr.low",
		"IB_NO_SUCH_NAME: the headers do not define it",
		"IB_QPS_RTR: is 3, but not in C",
		"IB_UVERBS_DEVICE_ATOMIC_WRITE: is 2199023255552, but not in C",
		"Misnamed.Address: struct ib_uverbs_sge has no member Address",
		"Narrow.Addr: has offset 0 and size 4, but 0 and 8 in C",
		`Orphan: its comment lacks "is struct NAME"`,
		"Pointer.Addr: has type *byte, which is not made of fixed-size integers",
		"Short: has size 8, but 16 in C",
		"Swapped.LKey: has offset 8 and size 4, but 12 and 4 in C",
		"Swapped.Length: has offset 12 and size 4, but 8 and 4 in C",
		"Unknown: the headers do not define struct ib_no_such_struct",
	}
	if got := check(t, newHeaders(t), map[string]string{"wrong.go": source}).faults; !slices.Equal(got, want) {
		t.Errorf("found:\n%s\nwant:\n%s", strings.Join(got, "\n"), strings.Join(want, "\n"))
	}
}

type report struct {
	faults                     []string
	structs, fields, constants int // how many were checked, for one architecture
}

func (r *report) faultf(format string, args ...any) {
	r.faults = append(r.faults, fmt.Sprintf(format, args...))
}

// check holds a package's source, by file name, against the headers.
func check(t *testing.T, kernel headers, source map[string]string) report {
	fset := token.NewFileSet()
	var files []*ast.File
	for name, text := range source {
		file, err := parser.ParseFile(fset, name, text, parser.ParseComments)
		if err != nil {
			t.Fatal(err)
		}
		files = append(files, file)
	}
	twins := twinNames(files)
	var wanted []string
	for _, twin := range twins {
		wanted = append(wanted, twin)
	}
	cStructs := kernel.structs(t, wanted)

	var r report
	var constants []claim
	for _, arch := range arches {
		sizes := types.SizesFor("gc", arch)
		pkg, err := (&types.Config{Importer: importer.ForCompiler(fset, "source", nil), Sizes: sizes}).Check("abi", fset, files, nil)
		if err != nil {
			t.Fatal(err)
		}
		r.structs, r.fields, r.constants = 0, 0, 0
		for _, name := range pkg.Scope().Names() {
			switch object := pkg.Scope().Lookup(name).(type) {
			case *types.Const:
				r.constants++
				if c := (claim{name, object.Val().ExactString(), object.Val().Kind() == constant.String}); !slices.Contains(constants, c) {
					constants = append(constants, c)
				}
			case *types.TypeName:
				s, ok := object.Type().Underlying().(*types.Struct)
				switch twin := twins[name]; {
				case !ok, !object.Exported() && twin == "":
				case twin == "":
					r.faultf(`%s: its comment lacks "is struct NAME"`, name)
				case cStructs[twin] == nil:
					r.faultf("%s: the headers do not define struct %s", name, twin)
				default:
					r.checkStruct(name, s, sizes, cStructs[twin])
				}
			}
		}
	}
	r.faults = append(r.faults, kernel.refute(t, constants)...)
	slices.Sort(r.faults)
	r.faults = slices.Compact(r.faults)
	return r
}

var twinPattern = regexp.MustCompile(`\bis\s+struct\s+(\w+)`)

// twinNames maps each Go type to the C struct that its comment names.
func twinNames(files []*ast.File) map[string]string {
	twins := map[string]string{}
	for _, file := range files {
		for _, decl := range file.Decls {
			group, ok := decl.(*ast.GenDecl)
			if !ok || group.Tok != token.TYPE {
				continue
			}
			for _, spec := range group.Specs {
				spec := spec.(*ast.TypeSpec)
				if m := twinPattern.FindStringSubmatch(spec.Doc.Text() + group.Doc.Text()); m != nil {
					twins[spec.Name.Name] = m[1]
				}
			}
		}
	}
	return twins
}

func (r *report) checkStruct(name string, s *types.Struct, sizes types.Sizes, twin *dwarf.StructType) {
	r.structs++
	if size := sizes.Sizeof(s); size != twin.ByteSize {
		r.faultf("%s: has size %d, but %d in C", name, size, twin.ByteSize)
	}
	fields := slices.Collect(s.Fields())
	for i, offset := range sizes.Offsetsof(fields) {
		field := fields[i]
		if !plain(field.Type()) {
			r.faultf("%s.%s: has type %s, which is not made of fixed-size integers", name, field.Name(), field.Type())
		}
		if field.Name() == "_" {
			continue
		}
		r.fields++
		path, tagged := reflect.StructTag(s.Tag(i)).Lookup("c")
		if !tagged {
			path = field.Name()
		}
		found := members(twin, strings.Split(path, "."), tagged)
		if len(found) == 0 {
			r.faultf("%s.%s: struct %s has no member %s", name, field.Name(), twin.StructName, path)
		}
		for _, c := range found {
			if size := sizes.Sizeof(field.Type()); offset != c.offset || size != c.size {
				r.faultf("%s.%s: has offset %d and size %d, but %d and %d in C", name, field.Name(), offset, size, c.offset, c.size)
			}
		}
	}
}

// plain reports whether a type holds nothing but fixed-size integers.
func plain(t types.Type) bool {
	switch t := t.Underlying().(type) {
	case *types.Basic:
		return t.Info()&types.IsInteger != 0 && t.Kind() != types.Int && t.Kind() != types.Uint && t.Kind() != types.Uintptr
	case *types.Array:
		return plain(t.Elem())
	case *types.Struct:
		for field := range t.Fields() {
			if !plain(field.Type()) {
				return false
			}
		}
		return true
	}
	return false
}

type member struct{ offset, size int64 }

// members finds a path of member names in a C struct or union. The members of
// an anonymous member count as its parent's, and bit fields match nothing.
func members(t dwarf.Type, path []string, exact bool) []member {
	if len(path) == 0 {
		return []member{{0, max(t.Size(), 0)}}
	}
	var found []member
	switch t := t.(type) {
	case *dwarf.TypedefType:
		return members(t.Type, path, exact)
	case *dwarf.QualType:
		return members(t.Type, path, exact)
	case *dwarf.StructType:
		for _, field := range t.Field {
			rest := path
			if field.Name != "" {
				if field.BitSize != 0 || field.Name != path[0] && (exact || fold(field.Name) != fold(path[0])) {
					continue
				}
				rest = path[1:]
			}
			for _, m := range members(field.Type, rest, exact) {
				found = append(found, member{field.ByteOffset + m.offset, m.size})
			}
		}
	}
	return found
}

func fold(name string) string { return strings.ToLower(strings.ReplaceAll(name, "_", "")) }
