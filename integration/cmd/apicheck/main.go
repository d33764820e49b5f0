// Apicheck holds the module in the current folder to the record of its API, in integration/api: the exported
// names, by apidiff, and the commands' flags and JSON fields.
//
// It fails on any difference. With -record it adds what is new to the record, and still refuses a
// change that would break a program, unless the newest upgrade steps in CHANGELOG.md name it.
package main

import (
	"errors"
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"strings"
)

func main() {
	record := flag.Bool("record", false, "add what is new to the record")
	flag.Parse()
	if err := check(".", *record); err != nil {
		fmt.Fprintln(os.Stderr, "apicheck:", err)
		os.Exit(1)
	}
}

// A difference lists how the module has moved from its record.
type difference struct{ broken, added []string }

var (
	errBroken     = errors.New("programs must keep working, so undo these, or name them in the upgrade steps of CHANGELOG.md")
	errUnrecorded = errors.New("these will be kept for good; if that is meant, run make api and commit the record")
)

func check(root string, record bool) error {
	names, err := diffNames(root)
	if err != nil {
		return err
	}
	commands, err := diffCommands(root)
	if err != nil {
		return err
	}
	changelog, err := os.ReadFile(filepath.Join(root, "CHANGELOG.md"))
	if err != nil {
		return err
	}
	_, steps, _ := strings.Cut(string(changelog), "\n### Upgrading\n")
	steps, _, _ = strings.Cut(steps, "\n#")
	broken, added := commands.broken, append(names.added, commands.added...)
	for _, change := range names.broken { // such as "./uverbs.PortInfo.PKeys: removed"
		name, _, _ := strings.Cut(filepath.Base(strings.Fields(change)[0]), ":")
		if _, name, _ = strings.Cut(name, "."); strings.Contains(steps, "`"+name+"`") {
			added = append(added, change)
		} else {
			broken = append(broken, change)
		}
	}
	switch {
	case len(broken) > 0:
		return fmt.Errorf("%w:\n  %s", errBroken, strings.Join(broken, "\n  "))
	case len(added) == 0:
		return nil
	case !record:
		return fmt.Errorf("%w:\n  %s", errUnrecorded, strings.Join(added, "\n  "))
	}
	if len(names.added)+len(names.broken) > 0 {
		err = recordNames(root)
	}
	return errors.Join(err, recordCommands(root))
}
