package cli

import (
	"errors"
	"io"
	"math"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
)

type options struct {
	Iters, Size, Verbose int
	SL                   uint8
	Events, Check        bool
	Mode, Dev            string
	Wait                 time.Duration
	Tags, Operands       []string
}

func defaults() options { return options{Size: 4096, Mode: "rc", Tags: []string{"x"}} }

func declare(o *options) *Flags {
	f := NewFlags("demo [OPTION]... [HOST]", "Try things.")
	f.Var("n=COUNT", Int(&o.Iters, -5, 1000), "iterations")
	f.Var("s,size=BYTES", Int(&o.Size, 1, 1<<20), "size")
	f.Var("sl=SL", Int(&o.SL, 0, 15), "service level")
	f.Bool("e,events", &o.Events, "use events")
	f.Bool("c,events-check", &o.Check, "check")
	f.Count("v", &o.Verbose, "say more")
	f.Var("mode=MODE", Choice(&o.Mode, "rc", "ud"), "transport")
	f.Var("d,dev=NAME", String(&o.Dev), "device")
	f.Var("wait=TIME", Duration(&o.Wait, time.Millisecond, time.Minute), "wait")
	f.Var("tag=TAG", List(&o.Tags, String), "tag")
	return f
}

func TestParse(t *testing.T) {
	for line, change := range map[string]func(*options){
		"":                  func(*options) {},
		"-n100":             func(o *options) { o.Iters = 100 },
		"-n -3":             func(o *options) { o.Iters = -3 },
		"-ec":               func(o *options) { o.Events, o.Check = true, true },
		"-ven 7 -vv":        func(o *options) { o.Events, o.Iters, o.Verbose = true, 7, 3 },
		"--size=64":         func(o *options) { o.Size = 64 },
		"--size 0x40":       func(o *options) { o.Size = 64 },
		"-s1 --si 0100":     func(o *options) { o.Size = 64 },
		"--events":          func(o *options) { o.Events = true },
		"--events-":         func(o *options) { o.Check = true },
		"a -e - b":          func(o *options) { o.Events, o.Operands = true, []string{"a", "-", "b"} },
		"a -- -e --":        func(o *options) { o.Operands = []string{"a", "-e", "--"} },
		"-d -- -e":          func(o *options) { o.Dev, o.Events = "--", true },
		"-d --help":         func(o *options) { o.Dev = "--help" },
		"--dev= a":          func(o *options) { o.Operands = []string{"a"} },
		"--dev=a=b":         func(o *options) { o.Dev = "a=b" },
		"--m UD --wait 2ms": func(o *options) { o.Mode, o.Wait = "ud", 2*time.Millisecond },
		"--tag a --tag=b":   func(o *options) { o.Tags = []string{"a", "b"} },
	} {
		got, want := defaults(), defaults()
		change(&want)
		var err error
		if got.Operands, err = declare(&got).Parse(strings.Fields(line), io.Discard); err != nil {
			t.Errorf("%q: %v", line, err)
		} else if diff := cmp.Diff(want, got); diff != "" {
			t.Errorf("%q (-want +got):\n%s", line, diff)
		}
	}
}

func TestParseErrors(t *testing.T) {
	for line, want := range map[string]string{
		"-ex":        `unknown flag "-x"; try --help`,
		"-é":         `unknown flag "-é"; try --help`,
		"--n 1":      `unknown flag "--n"; try --help`,
		"--=1":       `unknown flag "--"; try --help`,
		"--s 1":      `flag --s is ambiguous: it could be --size or --sl`,
		"--events=1": `flag --events takes no value, but was given "1"`,
		"-en":        `flag -n needs a value (COUNT)`,
		"--si":       `flag --size needs a value (BYTES)`,
		"--sl 256":   `bad value "256" for --sl: want an integer from 0 to 15`,
		"-s4k":       `bad value "4k" for -s: want an integer from 1 to 1048576`,
		"--mode xrc": `bad value "xrc" for --mode: want one of rc, ud`,
		"--wait 5":   `bad value "5" for --wait: want a duration with its unit, from 1ms to 1m0s`,
		"--wait 1h":  `bad value "1h" for --wait: want a duration with its unit, from 1ms to 1m0s`,
	} {
		o := defaults()
		_, err := declare(&o).Parse(strings.Fields(line), io.Discard)
		if _, usage := errors.AsType[*UsageError](err); !usage || err.Error() != want {
			t.Errorf("%q: got %v, want the usage error %s", line, err, want)
		}
	}
}

func TestParseInt(t *testing.T) {
	for s, want := range map[string]int64{"0": 0, "+9": 9, "-0X1b": -27, "017": 15, "0x0b": 11, "-9223372036854775808": math.MinInt64} {
		if got, err := ParseInt[int64](s, math.MinInt64, math.MaxInt64); err != nil || got != want {
			t.Errorf("%q: got %d, %v; want %d", s, got, err, want)
		}
	}
	if got, err := ParseInt[uint64]("0xffffffffffffffff", 0, math.MaxUint64); err != nil || got != math.MaxUint64 {
		t.Errorf("largest uint64: got %d, %v", got, err)
	}
	for _, s := range []string{"", "0x", "08", "0b1", "0o7", "1_0", "1.0", "1e3", "-1", "18446744073709551616"} {
		if got, err := ParseInt[uint64](s, 0, math.MaxUint64); err == nil {
			t.Errorf("%q: got %d, want an error", s, got)
		}
	}
}

func TestHelp(t *testing.T) {
	const want = `Usage: demo [OPTION]... [HOST]

Try things.

Options:
  -n COUNT            iterations
  -s, --size=BYTES    size (default 4096)
      --sl=SL         service level
  -e, --events        use events
  -c, --events-check  check
  -v                  say more
      --mode=MODE     transport: rc, ud (default rc)
  -d, --dev=NAME      device
      --wait=TIME     wait
      --tag=TAG       tag (default x)
      --version       show the version
  -h, --help          show this help
`
	for _, line := range []string{"-h", "-s1 --help", "-eh", "--he --bad"} {
		o := defaults()
		var out strings.Builder
		if _, err := declare(&o).Parse(strings.Fields(line), &out); !errors.Is(err, ErrHelp) {
			t.Errorf("%q: got %v, want ErrHelp", line, err)
		}
		if diff := cmp.Diff(want, out.String()); diff != "" {
			t.Errorf("%q (-want +got):\n%s", line, diff)
		}
	}
}

func TestGiven(t *testing.T) {
	o := defaults()
	f := declare(&o)
	var host string
	f.Var("h=HOST", String(&host), "host")
	if _, err := f.Parse([]string{"-s4096", "-hfar"}, io.Discard); err != nil {
		t.Fatal(err)
	}
	if !f.Given("size") || !f.Given("s") || f.Given("sl") || host != "far" {
		t.Errorf("size %t, s %t, sl %t, host %q", f.Given("size"), f.Given("s"), f.Given("sl"), host)
	}
}

func TestBadSpec(t *testing.T) {
	for _, spec := range []string{"", "e", "x,size", "x=ARG", "x,y", "--x", "help"} {
		func() {
			defer func() {
				if recover() == nil {
					t.Errorf("%q was accepted", spec)
				}
			}()
			declare(new(options)).Bool(spec, new(bool), "")
		}()
	}
}
