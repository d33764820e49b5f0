package cli

import (
	"fmt"
	"io"
	"slices"
	"strings"
	"text/tabwriter"
	"unicode/utf8"
)

// Flags is a command's set of flags.
//
// A flag is declared by a spec: a letter, a long name or both, and then, if it
// takes a value, the value's name in the help. Examples are "s,size=BYTES",
// "json" and "v". A malformed or repeated spec panics.
type Flags struct {
	synopsis, about string
	flags           []*flag
}

type flag struct {
	short, long, arg string
	help             string
	value            Value
	given            bool
}

// NewFlags returns an empty set. The help starts with "Usage: ", the synopsis
// and about, which may have several lines.
func NewFlags(synopsis, about string) *Flags {
	return &Flags{synopsis: synopsis, about: about}
}

// Var declares a flag that takes a value. If it is given twice, the last wins,
// unless the value is a [List].
func (f *Flags) Var(spec string, value Value, help string) { f.add(spec, true, value, help) }

// Bool declares a flag that takes no value and sets *p.
func (f *Flags) Bool(spec string, p *bool, help string) {
	f.add(spec, false, Parser(func(string) error { *p = true; return nil }), help)
}

// Count declares a flag that takes no value and adds one to *p each time.
func (f *Flags) Count(spec string, p *int, help string) {
	f.add(spec, false, Parser(func(string) error { *p++; return nil }), help)
}

func (f *Flags) add(spec string, takesValue bool, value Value, help string) {
	names, arg, _ := strings.Cut(spec, "=")
	fl := &flag{arg: arg, help: help, value: value}
	ok := takesValue == (arg != "")
	for name := range strings.SplitSeq(names, ",") {
		slot := &fl.long
		if len(name) == 1 {
			slot = &fl.short
		}
		ok = ok && name != "" && name[0] != '-' && name != "help" && name != "version" && *slot == "" && f.find(name) == nil
		*slot = name
	}
	if !ok {
		panic(fmt.Sprintf("cli: malformed or repeated flag %q", spec))
	}
	f.flags = append(f.flags, fl)
}

func (f *Flags) find(name string) *flag {
	for _, fl := range f.flags {
		if name != "" && (fl.short == name || fl.long == name) {
			return fl
		}
	}
	return nil
}

// Given reports whether the flag with this letter or long name was on the
// command line. It panics if there is no such flag.
func (f *Flags) Given(name string) bool {
	fl := f.find(name)
	if fl == nil {
		panic(fmt.Sprintf("cli: no flag %q", name))
	}
	return fl.given
}

// Parse reads args as getopt_long does, and returns the operands. For --help,
// and for -h unless that is declared, it writes the help to stdout and returns
// [ErrHelp], as it does with the version for --version. A mistake in args is a [UsageError].
//
// It refuses an argument of more than 4096 bytes.
func (f *Flags) Parse(args []string, stdout io.Writer) ([]string, error) {
	for _, arg := range args {
		if len(arg) > maxArgument {
			return nil, Usagef("the argument %.40q... has %d bytes, and the limit is %d", arg, len(arg), maxArgument)
		}
	}
	help := &flag{long: "help", help: "show this help"}
	if f.find("h") == nil {
		help.short = "h"
	}
	help.value = Parser(func(string) error { return ErrHelp })
	version := &flag{long: "version", help: "show the version", value: help.value}
	p := parser{Flags{f.synopsis, f.about, append(slices.Clip(f.flags), version, help)}, args}

	var operands []string
	for len(p.args) > 0 {
		var err error
		switch arg := p.next(); {
		case arg == "--":
			return append(operands, p.args...), nil
		case strings.HasPrefix(arg, "--"):
			err = p.long(arg[2:])
		case strings.HasPrefix(arg, "-") && arg != "-":
			err = p.shorts(arg[1:])
		default:
			operands = append(operands, arg)
		}
		if (help.given || version.given) && err != nil {
			text := p.help
			if version.given {
				text = p.versionLine
			}
			if _, err := io.WriteString(stdout, text()); err != nil {
				return nil, err
			}
			return nil, ErrHelp
		}
		if err != nil {
			return nil, err
		}
	}
	return operands, nil
}

// maxArgument has room for the longest path.
const maxArgument = 4096

type parser struct {
	Flags
	args []string
}

func (p *parser) next() string {
	arg := p.args[0]
	p.args = p.args[1:]
	return arg
}

func (p *parser) long(arg string) error {
	name, value, attached := strings.Cut(arg, "=")
	var matches []string
	for _, fl := range p.flags {
		if name == "" || !strings.HasPrefix(fl.long, name) {
			continue
		}
		if fl.long == name {
			matches = []string{name}
			break
		}
		matches = append(matches, fl.long)
	}
	if len(matches) == 0 {
		return Usagef("unknown flag %.80q; try --help", "--"+name)
	}
	if len(matches) > 1 {
		return Usagef("flag --%s is ambiguous: it could be --%s", name, strings.Join(matches, " or --"))
	}
	fl := p.find(matches[0])
	if attached && fl.arg == "" {
		return Usagef("flag --%s takes no value, but was given %.80q", fl.long, value)
	}
	return p.set(fl, "--"+fl.long, value, attached)
}

func (p *parser) shorts(letters string) error {
	for letters != "" {
		_, n := utf8.DecodeRuneInString(letters)
		letter, rest := letters[:n], letters[n:]
		fl := p.find(letter)
		if fl == nil {
			return Usagef("unknown flag %q; try --help", "-"+letter)
		}
		if fl.arg != "" {
			return p.set(fl, "-"+letter, rest, rest != "")
		}
		if err := p.set(fl, "-"+letter, "", false); err != nil {
			return err
		}
		letters = rest
	}
	return nil
}

func (p *parser) set(fl *flag, name, value string, attached bool) error {
	if fl.arg != "" && !attached {
		if len(p.args) == 0 {
			return Usagef("flag %s needs a value (%s)", name, fl.arg)
		}
		value = p.next()
	}
	fl.given = true
	if err := fl.value.set(value); err != nil {
		return Usagef("bad value %.80q for %s: %v", value, name, err)
	}
	return nil
}

func (f *Flags) help() string {
	var b strings.Builder
	b.WriteString("Usage: " + f.synopsis + "\n\n")
	if about := strings.TrimSpace(f.about); about != "" {
		b.WriteString(about + "\n\n")
	}
	b.WriteString("Options:\n")
	w := tabwriter.NewWriter(&b, 0, 0, 2, ' ', 0)
	for _, fl := range f.flags {
		_, _ = fmt.Fprintf(w, "  %s\t%s%s\n", fl.synopsis(), fl.help, fl.value.notes())
	}
	_ = w.Flush() // A strings.Builder does not fail.
	return b.String()
}

func (fl *flag) synopsis() string {
	if fl.long == "" {
		return strings.TrimSpace("-" + fl.short + " " + fl.arg)
	}
	s := "    --" + fl.long
	if fl.short != "" {
		s = "-" + fl.short + ", --" + fl.long
	}
	if fl.arg != "" {
		s += "=" + fl.arg
	}
	return s
}

// Host returns the server that a command's operands name, or "" if there are none.
func Host(operands []string) (string, error) {
	switch {
	case len(operands) == 0:
		return "", nil
	case len(operands) > 1:
		return "", Usagef("%q is one host too many; give only the server's", operands[1])
	case operands[0] == "":
		return "", Usagef("the host is empty; name the server, or leave it out to be one")
	}
	return operands[0], nil
}
