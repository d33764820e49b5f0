package manual

import (
	"fmt"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"unicode"

	. "github.com/goverbs/goverbs/internal/testutil/errtest"
)

const root = "../.."

// A page is a Markdown file, with its fenced blocks apart from the rest.
type page struct {
	name   string // from the repository's root
	prose  []line
	blocks []block
}

type line struct {
	page   string
	number int
	text   string
}

func (l line) String() string { return fmt.Sprintf("%s:%d", l.page, l.number) }

// A block is fenced code. Its line is the opening fence.
type block struct {
	line
	language, code string
}

func readPage(t *testing.T, name string) page {
	t.Helper()
	text, err := os.ReadFile(filepath.Join(root, name))
	Check(t, err)
	p := page{name: name}
	var open *block
	for i, text := range strings.Split(string(text), "\n") {
		l := line{name, i + 1, text}
		language, fence := strings.CutPrefix(strings.TrimSpace(text), "```")
		switch {
		case fence && open == nil:
			open = &block{line: l, language: language}
		case fence:
			p.blocks, open = append(p.blocks, *open), nil
		case open != nil:
			open.code += text + "\n"
		default:
			p.prose = append(p.prose, l)
		}
	}
	if open != nil {
		t.Fatalf("%s: the block is not closed", open.line)
	}
	return p
}

// readPages returns the pages at the repository's root and all of docs/.
func readPages(t *testing.T) (pages []page) {
	t.Helper()
	names := []string{"README.md", "CONTRIBUTING.md", "CHANGELOG.md"}
	Check(t, fs.WalkDir(os.DirFS(root), "docs", func(name string, entry fs.DirEntry, err error) error {
		if err == nil && !entry.IsDir() {
			names = append(names, name)
		}
		return err
	}))
	for _, name := range names {
		pages = append(pages, readPage(t, name))
	}
	return pages
}

var (
	spanPattern    = regexp.MustCompile("`([^`]+)`")
	linkPattern    = regexp.MustCompile(`\]\(([^)]+)\)`)
	headingPattern = regexp.MustCompile(`^#+ (.*)`)
)

func matches(pattern *regexp.Regexp, text string) (found []string) {
	for _, match := range pattern.FindAllStringSubmatch(text, -1) {
		found = append(found, match[1])
	}
	return found
}

// spans returns what the text has in backquotes.
func spans(text string) []string { return matches(spanPattern, text) }

func links(text string) []string { return matches(linkPattern, spanPattern.ReplaceAllString(text, "")) }

// A row is a line of a table's body.
type row struct {
	line
	cells []string
}

// rows returns the rows of every table whose first column has this title. There must be some.
func (p page) rows(t *testing.T, title string) (rows []row) {
	t.Helper()
	inside := false
	for _, l := range p.prose {
		switch {
		case strings.HasPrefix(l.text, "| "+title+" |"):
			inside = true
		case !strings.HasPrefix(l.text, "|"):
			inside = false
		case inside && !strings.HasPrefix(l.text, "|-"):
			rows = append(rows, row{l, strings.Split(strings.Trim(l.text, "|"), " | ")})
		}
	}
	if len(rows) == 0 {
		t.Fatalf("%s has no table of %q", p.name, title)
	}
	return rows
}

// anchors returns the names that GitHub gives the page's headings.
func (p page) anchors() (anchors []string) {
	seen := map[string]int{}
	for _, l := range p.prose {
		for _, heading := range matches(headingPattern, l.text) {
			anchor := strings.Map(func(r rune) rune {
				switch {
				case r == ' ' || r == '-':
					return '-'
				case r == '_' || unicode.IsLetter(r) || unicode.IsDigit(r):
					return unicode.ToLower(r)
				}
				return -1
			}, heading)
			if seen[anchor]++; seen[anchor] > 1 {
				anchor = fmt.Sprintf("%s-%d", anchor, seen[anchor]-1)
			}
			anchors = append(anchors, anchor)
		}
	}
	return anchors
}

func TestLinksResolve(t *testing.T) {
	for _, p := range readPages(t) {
		for _, l := range p.prose {
			for _, link := range links(l.text) {
				if strings.Contains(link, "://") {
					continue
				}
				file, anchor, hasAnchor := strings.Cut(link, "#")
				target := p.name
				if file != "" {
					target = path.Join(path.Dir(p.name), file)
				}
				if _, err := os.Stat(filepath.Join(root, target)); err != nil {
					t.Errorf("%s: %v", l, err)
				} else if hasAnchor && !slices.Contains(readPage(t, target).anchors(), anchor) {
					t.Errorf("%s: %s has no heading #%s", l, target, anchor)
				}
			}
		}
	}
}

// wantListed wants the index's table of pages to lead to every page in a directory, and to no other.
func wantListed(t *testing.T, index, directory string) {
	t.Helper()
	var listed []string
	for _, r := range readPage(t, index).rows(t, "Page") {
		for _, link := range links(r.text) {
			listed = append(listed, link)
			if path.Dir(link) != directory {
				t.Errorf("%s: %s is not in %s", r.line, link, directory)
			}
		}
	}
	for _, p := range readPages(t) {
		if path.Dir(p.name) == directory && !slices.Contains(listed, p.name) {
			t.Errorf("the table of pages in %s lacks %s", index, p.name)
		}
	}
}

func TestTheREADMEListsEveryPage(t *testing.T) {
	wantListed(t, "README.md", "docs")
	wantListed(t, "CONTRIBUTING.md", "docs/contributing")
	for _, p := range readPages(t) {
		if !slices.Contains([]string{".", "docs", "docs/contributing"}, path.Dir(p.name)) {
			t.Errorf("no table of pages covers %s", p.name)
		}
	}
}

// TestPathsExist checks the repository's paths that a page has in backquotes.
func TestPathsExist(t *testing.T) {
	pathPattern := regexp.MustCompile(`^((?:cmd|docs|integration|internal|mad|rdmacm|uverbs)/[\w./-]*\w)$`)
	for _, p := range readPages(t) {
		for _, l := range p.prose {
			for _, span := range spans(l.text) {
				for _, name := range matches(pathPattern, span) {
					if _, err := os.Stat(filepath.Join(root, name)); err != nil {
						t.Errorf("%s: %v", l, err)
					}
				}
			}
		}
	}
}

// TestTheCodeNamesRealPages checks the pages to which comments, messages and scripts refer.
func TestTheCodeNamesRealPages(t *testing.T) {
	pagePattern := regexp.MustCompile(`\b(docs/[\w/-]+\.md)`)
	Check(t, filepath.WalkDir(root, func(name string, entry fs.DirEntry, err error) error {
		if err != nil || !slices.Contains([]string{".go", ".sh"}, filepath.Ext(name)) && entry.Name() != "Makefile" {
			return err
		}
		text, err := os.ReadFile(name)
		for _, page := range matches(pagePattern, string(text)) {
			if _, err := os.Stat(filepath.Join(root, page)); err != nil {
				t.Errorf("%s: %v", name, err)
			}
		}
		return err
	}))
}

func TestEveryCommandHasAPage(t *testing.T) {
	var listed []string
	for _, r := range readPage(t, "docs/commands.md").rows(t, "Command") {
		if len(links(r.cells[0])) > 0 {
			listed = append(listed, spans(r.cells[0])...)
		}
	}
	entries, err := os.ReadDir(filepath.Join(root, "cmd"))
	Check(t, err)
	for _, entry := range entries {
		if entry.Name() != "internal" && !slices.Contains(listed, entry.Name()) {
			t.Errorf("docs/commands.md does not lead to %s", entry.Name())
		}
	}
}

func TestMakeTargetsExist(t *testing.T) {
	makefile, err := os.ReadFile(filepath.Join(root, "Makefile"))
	Check(t, err)
	targets := matches(regexp.MustCompile(`(?m)^([a-z-]+):`), string(makefile))
	var mentioned []string
	for _, p := range readPages(t) {
		for _, l := range p.prose {
			for _, target := range matches(regexp.MustCompile("`make ([a-z-]+)"), l.text) {
				mentioned = append(mentioned, target)
				if !slices.Contains(targets, target) {
					t.Errorf("%s: the Makefile has no target %s", l, target)
				}
			}
		}
	}
	for _, target := range targets {
		if !slices.Contains(mentioned, target) {
			t.Errorf("no page mentions make %s", target)
		}
	}
}
