package main

import (
	"bufio"
	"encoding/json"
	"errors"
	"io"
	"regexp"
	"strings"
	"time"
)

// An event is a line from go test -json.
type event struct {
	Action, Package, Test, Output string
	ImportPath, FailedBuild       string
	Elapsed                       float64
}

// record enters a stream of events in the ledger, copying the output to echo.
func (l *ledger) record(events io.Reader, where place, echo io.Writer) error {
	builds := map[string]string{}
	for decoder := json.NewDecoder(bufio.NewReader(events)); ; {
		var e event
		if err := decoder.Decode(&e); errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		if _, err := io.WriteString(echo, e.Output); err != nil {
			return err
		}
		if e.Package == "" {
			builds[e.ImportPath] += e.Output
			continue
		}
		r := l.at(testID{e.Package, e.Test}, where)
		if !strings.HasPrefix(e.Output, "=== ") {
			r.output += e.Output
		}
		switch s := status(e.Action); s {
		case passed, failed, skipped:
			if r.status != failed { // no later run undoes a failure
				r.status = s
			}
			r.elapsed += time.Duration(e.Elapsed * float64(time.Second))
			if e.FailedBuild != "" {
				r.output = builds[e.FailedBuild] + r.output
			}
		}
	}
}

// runPattern returns a -test.run pattern for just these tests. Below each,
// the user's own pattern still chooses among the subtests.
func runPattern(ids []testID, user string) string {
	var alternatives []string
	for _, id := range ids {
		names := strings.Split(id.name, "/")
		for _, levels := range splitPattern(user) {
			var path []string
			for i, name := range names {
				if i < len(levels) {
					if ok, err := regexp.MatchString(levels[i], name); err == nil && !ok {
						break
					}
				}
				path = append(path, "^"+regexp.QuoteMeta(name)+"$")
			}
			if len(path) == len(names) {
				alternatives = append(alternatives, strings.Join(append(path, levels[min(len(path), len(levels)):]...), "/"))
			}
		}
	}
	return strings.Join(alternatives, "|")
}

// splitPattern divides a -run pattern as package testing does: into
// alternatives at |, and those into levels at /, outside any brackets. Spaces
// stand for the underscores that replace them in names.
func splitPattern(pattern string) [][]string {
	pattern = strings.ReplaceAll(pattern, " ", "_")
	var alternatives [][]string
	var levels []string
	start, depth, inClass := 0, 0, false
	for i := 0; i < len(pattern); i++ {
		switch c := pattern[i]; {
		case c == '\\':
			i++
		case inClass || c == '[':
			inClass = c != ']'
		case c == '(':
			depth++
		case c == ')':
			depth--
		case depth == 0 && (c == '/' || c == '|'):
			levels, start = append(levels, pattern[start:i]), i+1
			if c == '|' {
				alternatives, levels = append(alternatives, levels), nil
			}
		}
	}
	return append(alternatives, append(levels, pattern[start:]))
}
