package manual

import (
	"go/ast"
	"go/parser"
	"go/token"
	"io/fs"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"

	. "github.com/goverbs/goverbs/internal/testutil/errtest"
)

// source is what the repository's Go files say.
type source struct {
	// words holds every identifier, and every word of a string.
	words map[string]bool
	// messages holds the strings outside tests, with those that + joins as one.
	messages []string
}

var wordPattern = regexp.MustCompile(`\w+`)

var readSource = sync.OnceValues(func() (source, error) {
	s := source{words: map[string]bool{}}
	err := filepath.WalkDir(root, func(name string, _ fs.DirEntry, err error) error {
		if err != nil || filepath.Ext(name) != ".go" || strings.Contains(name, "testdata") {
			return err
		}
		file, err := parser.ParseFile(token.NewFileSet(), name, nil, parser.SkipObjectResolution)
		if err != nil {
			return err
		}
		for node := range ast.Preorder(file) {
			if identifier, ok := node.(*ast.Ident); ok {
				s.words[identifier.Name] = true
			} else if text, ok := constantString(node); ok {
				for _, word := range wordPattern.FindAllString(text, -1) {
					s.words[word] = true
				}
				if !strings.HasSuffix(name, "_test.go") {
					s.messages = append(s.messages, text)
				}
			}
		}
		return nil
	})
	return s, err
})

func constantString(node ast.Node) (string, bool) {
	switch node := node.(type) {
	case *ast.BasicLit:
		text, err := strconv.Unquote(node.Value)
		return text, err == nil
	case *ast.BinaryExpr:
		x, xOK := constantString(node.X)
		y, yOK := constantString(node.Y)
		return x + y, xOK && yOK && node.Op == token.ADD
	}
	return "", false
}

// A Go name has a capital that is followed by a small letter, or else a dot before a capital.
var goName = regexp.MustCompile(`^[*&]?(\w+(?:\.[A-Z]\w*)+|[A-Z]+[a-z]\w*)(?:[({].*[)}])?$`)

// TestNamesExist looks up a qualified name exactly, and any other among the source's words.
func TestNamesExist(t *testing.T) {
	src, err := readSource()
	Check(t, err)
	s := newScope(t)
	for _, p := range readPages(t) {
		for _, l := range p.prose {
			for _, span := range spans(l.text) {
				for _, name := range matches(goName, span) {
					found := !slices.ContainsFunc(strings.Split(name, "."), func(word string) bool { return !src.words[word] })
					if s.knows(name) {
						found = s.has(name)
					}
					if !found {
						t.Errorf("%s: there is no %s", l, name)
					}
				}
			}
		}
	}
}

// TestQuotedMessagesExist wants each quotation within one string of the source. An ellipsis stands for what varies.
func TestQuotedMessagesExist(t *testing.T) {
	src, err := readSource()
	Check(t, err)
	for _, r := range readPage(t, "docs/troubleshooting.md").rows(t, "The message has") {
		quotations := spans(r.cells[0])
		if len(quotations) == 0 {
			t.Errorf("%s: the row quotes nothing", r.line)
		}
		for _, quotation := range quotations {
			pattern := regexp.MustCompile(strings.ReplaceAll(regexp.QuoteMeta(quotation), "…", ".+"))
			if !slices.ContainsFunc(src.messages, pattern.MatchString) {
				t.Errorf("%s: nothing in the source says %q", r.line, quotation)
			}
		}
	}
}
