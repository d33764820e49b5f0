package cli

import (
	"fmt"
	"math/big"
	"slices"
	"strings"
	"time"
)

// A Value parses a flag's argument into a variable. What the variable holds
// when the Value is made is the default, which the help shows if it is a
// value that the flag allows, other than zero.
type Value struct {
	set     func(string) error
	initial string
	choices string
}

func (v Value) notes() string {
	var s string
	if v.choices != "" {
		s = ": " + v.choices
	}
	if v.initial != "" {
		s += " (default " + v.initial + ")"
	}
	return s
}

// Parser returns a Value that calls set with each argument. Its error should
// say what is allowed, in the form "want an IP address".
func Parser(set func(string) error) Value { return Value{set: set} }

// String returns a Value that takes any text.
func String(p *string) Value {
	return Value{initial: *p, set: func(s string) error { *p = s; return nil }}
}

// Integer is any integer type.
type Integer interface {
	~int | ~int8 | ~int16 | ~int32 | ~int64 | ~uint | ~uint8 | ~uint16 | ~uint32 | ~uint64
}

// Int returns a Value that takes what [ParseInt] does.
func Int[T Integer](p *T, lo, hi T) Value {
	return bounded(p, lo, hi, "%d", func(s string) (T, error) { return ParseInt(s, lo, hi) })
}

func bounded[T Integer](p *T, lo, hi T, format string, parse func(string) (T, error)) Value {
	v := Parser(func(s string) error {
		n, err := parse(s)
		if err == nil {
			*p = n
		}
		return err
	})
	if *p != 0 && lo <= *p && *p <= hi {
		v.initial = fmt.Sprintf(format, *p)
	}
	return v
}

// ParseInt parses an integer from lo to hi, written as for C's strtol in base
// 0: hexadecimal after 0x, octal after 0, and otherwise decimal. It refuses
// more than 64 bytes.
func ParseInt[T Integer](s string, lo, hi T) (T, error) {
	const longest = 64
	if len(s) > longest {
		s = ""
	}
	// Go's own base 0 is C's, with the addition of 0b, 0o and underscores.
	lower := strings.ToLower(s)
	goOnly := strings.ContainsAny(lower, "_o") || strings.HasPrefix(strings.TrimLeft(lower, "+-"), "0b")
	if n, ok := new(big.Int).SetString(s, 0); ok && !goOnly && n.Cmp(toBig(lo)) >= 0 && n.Cmp(toBig(hi)) <= 0 {
		if n.Sign() < 0 {
			return T(n.Int64()), nil
		}
		return T(n.Uint64()), nil
	}
	return 0, fmt.Errorf("want an integer from %d to %d", lo, hi)
}

func toBig[T Integer](n T) *big.Int {
	if n < 0 {
		return big.NewInt(int64(n))
	}
	return new(big.Int).SetUint64(uint64(n))
}

// Duration returns a Value that takes a duration from lo to hi, such as 1.5s.
func Duration(p *time.Duration, lo, hi time.Duration) Value {
	return bounded(p, lo, hi, "%v", func(s string) (time.Duration, error) {
		if d, err := time.ParseDuration(s); err == nil && lo <= d && d <= hi {
			return d, nil
		}
		return 0, fmt.Errorf("want a duration with its unit, from %v to %v", lo, hi)
	})
}

// Choice returns a Value that takes one of choices, as fmt.Sprint writes it,
// in either letter case. The help lists the choices.
func Choice[T comparable](p *T, choices ...T) Value {
	names := make([]string, len(choices))
	for i, c := range choices {
		names[i] = fmt.Sprint(c)
	}
	list := strings.Join(names, ", ")
	v := Value{choices: list, set: func(s string) error {
		i := slices.IndexFunc(names, func(name string) bool { return strings.EqualFold(name, s) })
		if i < 0 {
			return fmt.Errorf("want one of %s", list)
		}
		*p = choices[i]
		return nil
	}}
	if i := slices.Index(choices, *p); i >= 0 {
		v.initial = names[i]
	}
	return v
}

// List returns a Value for a flag that may be repeated. The arguments, each
// parsed by the Value that elem makes, replace what *p held:
//
//	cli.List(&names, cli.String)
//	cli.List(&sizes, func(p *int) cli.Value { return cli.Int(p, 1, 4096) })
func List[T any](p *[]T, elem func(*T) Value) Value {
	var given []T
	v := Value{choices: elem(new(T)).choices, set: func(s string) error {
		var item T
		if err := elem(&item).set(s); err != nil {
			return err
		}
		given = append(given, item)
		*p = given
		return nil
	}}
	if len(*p) > 0 {
		v.initial = strings.Trim(fmt.Sprint(*p), "[]")
	}
	return v
}
