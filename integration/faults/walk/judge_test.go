//go:build linux

package walk

import (
	"context"
	"errors"
	"go/token"
	"io"
	"net"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/goverbs/goverbs/mad"
	"github.com/goverbs/goverbs/rdmacm"
	"github.com/goverbs/goverbs/uverbs"
)

var (
	declaration  = regexp.MustCompile(`^func (?:\((?:\w+ )?\*?([A-Z]\w*)\) )?([A-Z]\w*)\(.*?(error\)?)? \{`)
	madTransport = regexp.MustCompile(`^mad\.(Open|NewClient|Port\.|Client\.|Server\.)`)
	// neverRefused return an error that is a value, or that only a failing machine gives.
	neverRefused = regexp.MustCompile(`\.(Err|Unwrap|Diagnose|Devices)$|^(uverbs\.(Device|QP|MR|MW|AH)|rdmacm\.\w+|mad\.\w+)\.Close$`)
)

// exports reads from the source which functions and methods there are, and so the outcomes that are wanted.
func exports(t *testing.T) map[string]outcomes {
	found := map[string]outcomes{}
	for _, dir := range []string{"uverbs", "uverbs/work", "rdmacm", "rdmacm/rsocket", "mad"} {
		files, _ := filepath.Glob("../../../" + dir + "/*.go")
		if len(files) == 0 {
			t.Fatalf("the source of %s is missing", dir)
		}
		for _, file := range slices.DeleteFunc(files, func(f string) bool { return strings.HasSuffix(f, "_test.go") }) {
			source, err := os.ReadFile(file)
			if err != nil {
				t.Fatal(err)
			}
			for _, rest := range strings.Split(string(source), "\nfunc ")[1:] {
				line, _, _ := strings.Cut(rest, "{")
				if !exported(line) {
					continue
				}
				m := declaration.FindStringSubmatch("func " + line + "{")
				if m == nil {
					continue
				}
				if name := strings.ReplaceAll(filepath.Base(dir)+"."+m[1]+"."+m[2], "..", "."); dir != "mad" || madTransport.MatchString(name) {
					if found[name] = either; m[3] == "" || neverRefused.MatchString(name) {
						found[name] = onlySuccess
					}
				}
			}
		}
	}
	return found
}

// exported spares most declarations the pattern, which is slow under emulation.
func exported(declaration string) bool {
	if declaration[0] == '(' {
		_, declaration, _ = strings.Cut(declaration, ") ")
	}
	return token.IsExported(declaration)
}

type outcomes struct{ succeeded, refused int }

var either, onlySuccess, onlyRefusal = outcomes{minOutcomes, minOutcomes}, outcomes{succeeded: minOutcomes}, outcomes{refused: minOutcomes}

// tally counts over all of a walk's rounds.
type tally struct {
	listings atomic.Int32

	mu      sync.Mutex
	calls   map[string]outcomes
	figures map[string]int
}

func (t *tally) call(name string, err error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	o := t.calls[name]
	if err == nil {
		o.succeeded++
	} else {
		o.refused++
	}
	t.calls[name] = o
}

func (t *tally) add(figure string, n int) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.figures[figure] += n
}

// rare lists the calls that have not yet had each outcome often.
func (t *tally) rare(calls map[string]outcomes) (names []string) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for name, wanted := range calls {
		if o := t.calls[name]; o.succeeded < wanted.succeeded || o.refused < wanted.refused {
			names = append(names, name)
		}
	}
	slices.Sort(names)
	return names
}

var (
	// plainErrors are given as they are, because callers compare them.
	plainErrors = []error{context.Canceled, context.DeadlineExceeded, io.EOF}
	causes      = append([]error{
		uverbs.ErrNoDevice, uverbs.ErrNoGID, uverbs.ErrInvalid, uverbs.ErrState, uverbs.ErrInUse, uverbs.ErrClosed, uverbs.ErrQueueFull,
		uverbs.ErrOverrun, errors.ErrUnsupported, rdmacm.ErrDisconnected, rdmacm.ErrQPFailed, net.ErrClosed, os.ErrDeadlineExceeded,
		mad.ErrTimeout, mad.ErrTooLarge, mad.ErrNoSubnetManager,
	}, plainErrors...)
	// clearErrnos need no more words.
	clearErrnos = []syscall.Errno{syscall.EPIPE, syscall.ECONNRESET, syscall.EADDRINUSE, syscall.ENETUNREACH}
)

func is[E error](err error) bool {
	_, ok := errors.AsType[E](err)
	return ok
}

// quotedPrivateData matches the private data that a refusal quotes, which is random here.
var quotedPrivateData = regexp.MustCompile(`(the peer refused: [^"]*)"(\\.|[^"\\])*"`)

// misprinted reports whether a text has fmt's mark of a wrong verb or argument.
func misprinted(text string) bool {
	return strings.Contains(quotedPrivateData.ReplaceAllString(text, "$1"), "%!")
}

func TestMisprinted(t *testing.T) {
	refusal := (&rdmacm.RejectError{PrivateData: []byte(`"%!\`)}).Error()
	for text, want := range map[string]bool{refusal: false, refusal + " %!d(MISSING)": true, `open "%!s(int=1)"`: true} {
		if misprinted(text) != want {
			t.Errorf("%s: got %t", text, !want)
		}
	}
}

// whyUnclear says how an error fails to explain itself, if it does.
func whyUnclear(call string, err error) string {
	text := err.Error()
	errno, hasErrno := errors.AsType[syscall.Errno](err)
	switch {
	case slices.Contains(plainErrors, err):
		return ""
	case misprinted(text) || strings.Contains(text, "<nil>"):
		return "is misprinted"
	case errors.Is(err, uverbs.ErrRemoved):
		return "speaks of a removal, and there was none"
	case !strings.HasPrefix(call, "mad.") && !strings.HasPrefix(text, "uverbs: ") && !strings.HasPrefix(text, "rdmacm: ") && !is[*net.OpError](err):
		return "does not say where it comes from"
	case hasErrno && strings.HasSuffix(text, ": "+errno.Error()) && !slices.Contains(clearErrnos, errno):
		return "ends in a bare errno"
	case !hasErrno && !slices.ContainsFunc(causes, func(cause error) bool { return errors.Is(err, cause) }) &&
		!is[*net.AddrError](err) && !is[net.UnknownNetworkError](err) && !is[mad.Status](err):
		return "matches no cause that a program could test for"
	}
	return ""
}
