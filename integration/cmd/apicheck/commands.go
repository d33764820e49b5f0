package main

import (
	"cmp"
	"go/ast"
	"go/parser"
	"go/token"
	"io/fs"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strconv"
	"strings"
)

// scanCommands returns a line for each flag and JSON field in the source of the commands that users run.
func scanCommands(root string) (lines []string, err error) {
	err = fs.WalkDir(os.DirFS(root), ".", func(path string, _ fs.DirEntry, err error) error {
		public := strings.HasPrefix(path, "cmd/") || strings.HasPrefix(path, "integration/cmd/rdmaguest/")
		if err != nil || !public || !strings.HasSuffix(path, ".go") || strings.HasSuffix(path, "_test.go") {
			return err
		}
		file, err := parser.ParseFile(token.NewFileSet(), filepath.Join(root, path), nil, 0)
		if err != nil {
			return err
		}
		for node := range ast.Preorder(file) {
			for _, offer := range offers(node) {
				lines = append(lines, filepath.Base(filepath.Dir(path))+" "+offer)
			}
		}
		return nil
	})
	slices.Sort(lines)
	return slices.Compact(lines), err
}

// offers returns the flags or the JSON fields that a piece of syntax declares.
func offers(node ast.Node) []string {
	switch n := node.(type) {
	case *ast.CallExpr:
		return flagsOf(n)
	case *ast.TypeSpec:
		return fieldsOf(n)
	case *ast.CompositeLit:
		return keysOf(n)
	}
	return nil
}

// fieldsOf returns a struct's fields that have a JSON tag, or all if its name begins with "json".
// The struct's name is part of the record, so that one field cannot stand in for another.
// Whoever renames the struct edits the record to match.
func fieldsOf(spec *ast.TypeSpec) (fields []string) {
	for node := range ast.Preorder(spec.Type) {
		field, ok := node.(*ast.Field)
		if !ok {
			continue
		}
		tag, tagged := "", false
		if field.Tag != nil {
			tag, tagged = reflect.StructTag(literal(field.Tag)).Lookup("json")
		}
		tag, _, _ = strings.Cut(tag, ",")
		for _, name := range field.Names {
			if tag != "-" && (tagged || strings.HasPrefix(spec.Name.Name, "json")) {
				fields = append(fields, "json "+spec.Name.Name+"."+cmp.Or(tag, name.Name))
			}
		}
	}
	return fields
}

// keysOf knows ibquery's record{{"Key", value}} and field{"Key", value}. Its other keys are the
// names of the library's fields.
func keysOf(lit *ast.CompositeLit) (keys []string) {
	name, ok := lit.Type.(*ast.Ident)
	if !ok || name.Name != "record" && name.Name != "field" {
		return nil
	}
	for node := range ast.Preorder(lit) {
		if pair, ok := node.(*ast.CompositeLit); ok && len(pair.Elts) == 2 && literal(pair.Elts[0]) != "" {
			keys = append(keys, "json "+literal(pair.Elts[0]))
		}
	}
	return keys
}

// flagsOf knows package cli's declarations, such as f.Var("s,size=BYTES", ...), and package flag's.
// It passes over a computed name, which only the flags that a command refuses have.
func flagsOf(call *ast.CallExpr) (flags []string) {
	method, ok := call.Fun.(*ast.SelectorExpr)
	if !ok || len(call.Args) < 3 {
		return nil
	}
	if pkg, ok := method.X.(*ast.Ident); ok && pkg.Name == "flag" {
		name := literal(call.Args[0])
		if strings.HasSuffix(method.Sel.Name, "Var") {
			name = literal(call.Args[1])
		}
		return []string{"flag -" + name}
	}
	names, _, takesValue := strings.Cut(literal(call.Args[0]), "=")
	if names == "" || !slices.Contains([]string{"Var", "Bool", "Count"}, method.Sel.Name) {
		return nil
	}
	for name := range strings.SplitSeq(names, ",") {
		if len(name) > 1 {
			name = "-" + name
		}
		if takesValue {
			name += " VALUE"
		}
		flags = append(flags, "flag -"+name)
	}
	return flags
}

// literal returns a string literal's value, or "" for any other expression.
func literal(e ast.Expr) string {
	lit, ok := e.(*ast.BasicLit)
	if !ok {
		return ""
	}
	text, _ := strconv.Unquote(lit.Value)
	return text
}
