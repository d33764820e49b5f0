// Apicheck holds the module in the current folder to the record of its API, in api/: the exported
// names, by apidiff, and the commands' flags and JSON fields.
//
// It fails on any difference. With -record it adds what is new to the record, and still refuses a
// change that would break a program.
package main

import (
	"errors"
	"flag"
	"fmt"
	"os"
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
	errBroken     = errors.New("programs must keep working, so undo these")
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
	broken, added := append(names.broken, commands.broken...), append(names.added, commands.added...)
	switch {
	case len(broken) > 0:
		return fmt.Errorf("%w:\n  %s", errBroken, strings.Join(broken, "\n  "))
	case len(added) == 0:
		return nil
	case !record:
		return fmt.Errorf("%w:\n  %s", errUnrecorded, strings.Join(added, "\n  "))
	}
	if len(names.added) > 0 {
		err = recordNames(root)
	}
	return errors.Join(err, recordCommands(root))
}
