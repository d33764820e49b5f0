// Apicheck compares the module in the current directory with the record of its API, in integration/api:
// a line for each exported name, and for each flag and JSON field of the commands.
//
// It enforces the promise of compatibility. A program that follows the user docs keeps working: the
// names, flags and JSON fields that they show stay. The comment on an exported name and a command's
// help count as user docs. One is broken only where users gain, with the upgrade step in CHANGELOG.md.
// Everything else changes freely, and no code is kept only so that old programs run. What users stored
// keeps opening, whole, unchanged or through tested migrations: TestEndpointFormats, in uverbs, holds
// uverbs.Endpoint to that, as text and as bytes.
//
// Any difference fails. With -record, apicheck updates the record instead, but still refuses to drop or
// change a line that has no upgrade step. A step is a line under the first "### Upgrading" heading of
// CHANGELOG.md. It gives in backquotes the Go name, such as `PortInfo.PKeys`, or else the command and
// its flag or field, such as `ibperf --size`.
package main

import (
	"errors"
	"flag"
	"fmt"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
)

// Each line of a record is "OWNER KIND NAME", where the owner is a package or a command, and then any details.
const namesFile, commandsFile = "integration/api/names.txt", "integration/api/commands.txt"

var (
	errBroken = errors.New("a program that follows the user docs keeps working, so these names, flags and JSON fields stay; " +
		"break one only where users gain, and give it an upgrade step in CHANGELOG.md")
	errUnrecorded = errors.New("the record differs, and programs may rely on what it gains; if that is meant, run make api and commit the record")
)

func main() {
	record := flag.Bool("record", false, "update the record")
	flag.Parse()
	if err := check(".", *record); err != nil {
		fmt.Fprintln(os.Stderr, "apicheck:", err)
		os.Exit(1)
	}
}

func check(root string, record bool) error {
	names, namesErr := scanNames(root)
	commands, commandsErr := scanCommands(root)
	changelog, err := os.ReadFile(filepath.Join(root, "CHANGELOG.md"))
	if err := errors.Join(namesErr, commandsErr, err); err != nil {
		return err
	}
	_, steps, _ := strings.Cut(strings.ReplaceAll(string(changelog), "\r", ""), "\n### Upgrading\n")
	steps, _, _ = strings.Cut(steps, "\n#")

	var broken, changed []string
	records := map[string][]string{namesFile: names, commandsFile: commands}
	for _, file := range []string{namesFile, commandsFile} {
		text, err := os.ReadFile(filepath.Join(root, file))
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
		recorded, present := strings.FieldsFunc(string(text), func(r rune) bool { return r == '\n' || r == '\r' }), records[file]
		for _, line := range missing(recorded, present) {
			unlimited, _, _ := strings.Cut(line, " // ")
			if changed = append(changed, "- "+line); !slices.Contains(present, unlimited) && !hasStep(steps, line, present) {
				broken = append(broken, "- "+line)
			}
		}
		for _, line := range missing(present, recorded) {
			changed = append(changed, "+ "+line)
		}
	}
	switch {
	case len(broken) > 0:
		return fmt.Errorf("%w:\n%s", errBroken, strings.Join(broken, "\n"))
	case len(changed) == 0:
		return nil
	case !record:
		return fmt.Errorf("%w:\n%s", errUnrecorded, strings.Join(changed, "\n"))
	}
	for file, lines := range records {
		err = errors.Join(err, os.WriteFile(filepath.Join(root, file), []byte(strings.Join(lines, "\n")+"\n"), 0o644))
	}
	return err
}

// missing returns those of lines that from lacks.
func missing(lines, from []string) []string {
	return slices.DeleteFunc(slices.Clone(lines), func(line string) bool { return slices.Contains(from, line) })
}

var (
	recordLine = regexp.MustCompile(`^(\S+) (\S+) ([\w.-]+)`)
	backquoted = regexp.MustCompile("`[^`]*`")
	word       = regexp.MustCompile(`[\w.-]+`)
)

// hasStep reports whether an upgrade step names what a line of the record describes.
// The step for a type that is gone also covers its fields and methods.
func hasStep(steps, line string, present []string) bool {
	m := recordLine.FindStringSubmatch(line)
	if m == nil {
		return false
	}
	owner, kind, name := m[1], m[2], m[3]
	has := func(words string) bool {
		return slices.ContainsFunc(present, func(line string) bool { return strings.HasPrefix(line, owner+words) })
	}
	outer, inner, nested := strings.Cut(name, ".")
	if nested && kind == "json" { // Users never see the struct's name.
		name = inner
	} else if nested && !has(" type "+outer+" ") {
		name = outer
	}
	isCommand := kind == "flag" || has(" flag ") // A package that the commands share has JSON fields too.
	for step := range strings.Lines(steps) {
		words := word.FindAllString(strings.Join(backquoted.FindAllString(step, -1), ""), -1)
		named := slices.Contains(words, name) || slices.Contains(words, path.Base(owner)+"."+name)
		if named && (!isCommand || slices.Contains(words, owner)) {
			return true
		}
	}
	return false
}
