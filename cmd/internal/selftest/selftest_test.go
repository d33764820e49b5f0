package selftest

import (
	"context"
	"encoding/json"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/goverbs/goverbs/cmd/internal/cmdtest"
	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

// results runs the self-test, and returns its checks by their transport and name.
func results(t *testing.T, config Config) (map[string]checkRecord, error) {
	t.Helper()
	var out strings.Builder
	config.JSON = true
	err := Run(t.Context(), config, &out)
	all := map[string]checkRecord{}
	for line := range strings.Lines(out.String()) {
		var r checkRecord
		if err := json.Unmarshal([]byte(line), &r); err != nil {
			t.Fatalf("%v in %s", err, line)
		}
		if r.Type == "check" {
			all[strings.TrimSpace(r.Transport+" "+r.Check)] = r
		}
	}
	return all, err
}

// wantAll runs every check. All must pass, but for those listed with another outcome.
func wantAll(t *testing.T, device string, passes int, others map[outcome][]string) {
	t.Helper()
	all, err := results(t, Config{Device: device, Timeout: cmdtest.Timeout})
	if err != nil {
		t.Error(err)
	}
	for o, names := range others {
		for _, name := range names {
			if all[name].Outcome != o {
				t.Errorf("%s: got %+v, want %q", name, all[name], o)
			}
			delete(all, name)
		}
	}
	for name, r := range all {
		if r.Outcome != passed {
			t.Errorf("%s: %s: %s", name, r.Outcome, r.Detail)
		}
	}
	if len(all) != passes {
		t.Errorf("%d checks were left to pass, want %d", len(all), passes)
	}
}

func TestEveryOperationHasACheck(t *testing.T) {
	unknown := regexp.MustCompile(`\d`)
	count := 0
	for op := work.Op(0); !unknown.MatchString(op.String()); op++ {
		count++
		name := op.String()
		claims := &target{transports: rcOnly, claims: map[claim]bool{{uverbs.UD, op}: true}}
		if _, known := kinds[op]; !known || !slices.ContainsFunc(claims.checks(uverbs.UD), func(c check) bool { return c.name == name && c.run != nil }) {
			t.Errorf("a claim to %s goes untested", op)
		}
	}
	if count != len(operations) {
		t.Errorf("there are %d operations and %d checks", count, len(operations))
	}
}

func TestSoftRoCE(t *testing.T) {
	rdmatest.Slow(t)
	rdmatest.NeedSoftRoCE(t)
	absent := []string{"RC timestamps", "UC local invalidate", "SRD QPs"}
	if rdmatest.OnKernel("6.1") {
		wantAll(t, "rxe0", 48, map[outcome][]string{notOffered: append(absent, "RC atomic write", "RC flush", "RC persistent flush", "RC reregister")})
	} else {
		wantAll(t, "rxe0", 51, map[outcome][]string{notOffered: absent, notTested: {"RC persistent flush"}})
	}
}

// A fault spoils requests on their way to the device, as a broken provider would.
type fault struct {
	name, check string
	spoil       func(*work.Send)
	want        string
	// stalls is set if the fault shows only as time running out.
	stalls bool
}

func faults(t *testing.T) []fault {
	// The wrong bit is in the batch's 13th message, and each has room for the most that goes inline.
	maxInline := 828
	if rdmatest.On(rdmatest.SoftRoCE) {
		maxInline = 512
	}
	return []fault{
		{name: "one wrong bit", check: "inline data", spoil: func(s *work.Send) {
			if len(s.Inline) == 45 {
				s.Inline = slices.Clone(s.Inline)
				s.Inline[44] ^= 0x10
			}
		}, want: fmt.Sprintf(`^sends of 33 to 48 bytes: the responder's memory differs in 1 byte, from offset %d to %[1]d: it has \w\w in place of \w\w$`, 12*maxInline+44)},
		{name: "a write that lands a byte late", check: "write", spoil: func(s *work.Send) {
			if s.Op == work.Write {
				s.Remote.Addr++
			}
		}, want: `^1 byte: the responder's memory differs in 2 bytes, from offset 5 to 6`},
		{name: "a read that overruns", check: "read", spoil: func(s *work.Send) { s.SGL[0].Length += 4 },
			want: `the requester's memory differs in 4 bytes, from offset 6 to 9`},
		{name: "a short send", check: "send with immediate", spoil: func(s *work.Send) { s.SGL[0].Length = min(s.SGL[0].Length, 64) },
			want: `^65 bytes: .* has the length 64, not 65$`},
		{name: "wrong immediate data", check: "write with immediate", spoil: func(s *work.Send) { s.Imm >>= 8 },
			want: `has the immediate data 0xa1b2c3, not 0xa1b2c301$`},
		{name: "a wrong operand", check: "fetch-and-add", spoil: func(s *work.Send) { s.Value >>= 32 }, want: `the responder's memory differs`},
		{name: "a wrong key", check: "compare-and-swap", spoil: func(s *work.Send) { s.Remote.Key ^= 1 },
			want: `the requester's request 1 failed with status 10 \(remote access error\), vendor code 0x[0-9a-f]+; the requester's QP is in ERR`},
		{name: "a wrong ID", check: "empty message", spoil: func(s *work.Send) { s.ID += 100 }, want: `for request 102, which was not due`},
		{name: "a completion that was not asked for", check: "unsignalled sends", spoil: func(s *work.Send) { s.Flags = 0 }, want: `which was not due`},
		{name: "a completion missing from a batch", check: "full queues", spoil: func(s *work.Send) {
			if s.ID == 5 {
				s.Flags = work.Unsignaled
			}
		}, want: `for request 6, but none for request 5 before it`},
		{name: "a crash", check: "fence", spoil: func(s *work.Send) { s.SGL[5].Length = 0 }, want: `panic: .*index out of range.*, in selftest\.faults.*selftest_test\.go`},
		{name: "a missing completion", check: "zero-based region", stalls: true, spoil: func(s *work.Send) { s.Flags = work.Unsignaled },
			want: `^a send: the requester got no completion \(send\) for request 2 in 2s, after 0 of 1`},
		{name: "a missing event", check: "solicited events", stalls: true, spoil: func(s *work.Send) {
			if s.ID > 2 {
				s.Flags = 0
			}
		}, want: `the completion came, but no event woke its waiter in 2s`},
		{name: "a call that hangs", check: "scatter and gather", stalls: true, spoil: func(*work.Send) { <-t.Context().Done() },
			want: `^a send from 2 pieces into 2: a call has not returned$`},
	}
}

func TestFaultsAreCaught(t *testing.T) {
	rdmatest.SlowOn(t, rdmatest.MLX5RoCE)
	end := rdmatest.NeedRC(t)
	for _, f := range faults(t) {
		t.Run(f.name, func(t *testing.T) {
			config := Config{Device: end.Device, Timeout: cmdtest.Timeout}
			if f.stalls {
				t.Parallel()
			}
			// The check after the spoilt one shows that the run goes on.
			config.only = func(transport uverbs.Transport, name string) bool {
				return transport == uverbs.RC && name == f.check || transport == uverbs.UD && name == "empty message"
			}
			config.tamper = func(r *rig, s *work.Send) {
				if r.transport != uverbs.RC {
					return
				}
				if f.stalls { // Only what follows is hurried.
					r.timeout = 2 * time.Second
					r.progress()
				}
				f.spoil(s)
			}
			all, err := results(t, config)
			if got := all["RC "+f.check]; got.Outcome != failed || !regexp.MustCompile(f.want).MatchString(got.Detail) {
				t.Errorf("got %s: %s\nwant a failure that matches %s", got.Outcome, got.Detail, f.want)
			}
			if err == nil || err.Error() != "1 of 4 checks failed" || all["UD empty message"].Outcome != passed {
				t.Errorf("the run gave %v, with %+v", err, all)
			}
		})
	}
}

// If the process died in a post, the report would end with the name of the check.
func TestReportsAsItGoes(t *testing.T) {
	end := rdmatest.NeedRC(t)
	ctx, cancel := context.WithCancel(t.Context())
	var out strings.Builder
	atPost := make(chan string, 1)
	err := Run(ctx, Config{Device: end.Device, Timeout: cmdtest.Timeout, tamper: func(*rig, *work.Send) {
		atPost <- out.String()
		cancel()
		<-t.Context().Done()
	}}, &out)
	if got := <-atPost; !regexp.MustCompile(`(?s)^goverbs .*kernel 6\..*\n` + end.Device + `, driver (rxe|mlx5).*port 1 +pass .*\n  RC send +$`).MatchString(got) {
		t.Errorf("at the first post, the report was:\n%s", got)
	}
	if err == nil || !strings.HasSuffix(out.String(), "not tested  interrupted\n") {
		t.Errorf("an interrupted run gave %v, after:\n%s", err, &out)
	}
}
