package mad_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"testing"
	"testing/synctest"

	"github.com/goverbs/goverbs/mad"
	"github.com/goverbs/goverbs/mad/internal/wiretest"
	"github.com/goverbs/goverbs/uverbs"
)

// logTo returns a logger that reports each record's peer and error.
func logTo(report func(line string)) *slog.Logger {
	return slog.New(handler{slog.DiscardHandler, report})
}

type handler struct {
	slog.Handler
	report func(string)
}

func (handler) Enabled(context.Context, slog.Level) bool { return true }

func (h handler) Handle(_ context.Context, r slog.Record) error {
	var values []string
	for attr := range r.Attrs {
		values = append(values, attr.Value.String())
	}
	h.report(strings.Join(values, ": "))
	return nil
}

func TestServer(t *testing.T) {
	const (
		answer = iota
		refuse
		fail
		crash
		stall
	)
	synctest.Test(t, func(t *testing.T) {
		events := make(chan string, 10)
		tr := wiretest.NewTransport()
		tr.OnSend = func(to mad.Addr, m *mad.Message) {
			events <- fmt.Sprintf("%v to %v, TID %d, status %#x, data %d", m.Method, to, m.TID, uint16(m.Status), m.Data[0])
		}
		s := mad.Server{
			MaxInFlight: 2,
			Logger:      logTo(func(line string) { events <- line }),
			Handler: func(ctx context.Context, _ mad.Addr, req *mad.Message) (*mad.Message, error) {
				switch req.Modifier {
				case refuse:
					return nil, fmt.Errorf("no: %w", mad.StatusInvalidValue)
				case fail:
					return nil, errors.New("broken")
				case crash:
					panic("boom")
				case stall:
					<-ctx.Done()
					events <- "cancelled"
					return nil, nil
				}
				return req.Reply([]byte{7}), nil
			},
		}
		done := make(chan error)
		go func() { done <- s.Serve(t.Context(), tr) }()
		expect := func(want string) {
			t.Helper()
			synctest.Wait()
			got := "nothing"
			if len(events) > 0 {
				got = <-events
			}
			if !strings.HasPrefix(got, want) {
				t.Errorf("got %q, want %q", got, want)
			}
		}

		tr.In <- mad.Packet{Addr: somewhere, Data: []byte{1}}
		expect("LID 9: Header has 1 bytes")
		for i, step := range []struct {
			method   mad.Method
			modifier uint32
			want     string
		}{
			{mad.MethodSet, answer, "GetResp to LID 9, TID 0, status 0x0, data 7"},
			{mad.MethodGet, refuse, "GetResp to LID 9, TID 1, status 0x1c, data 0"},
			{mad.MethodGet, fail, "LID 9: broken"},
			{mad.MethodGet, crash, "LID 9: handler panicked: boom"},
			{mad.MethodTrap, answer, "TrapRepress to LID 9, TID 4"},
			{mad.MethodGetResp, answer, "nothing"},
			{mad.MethodGet, stall, "nothing"},
			{mad.MethodGet, stall, "nothing"},
			{mad.MethodGet, answer, "GetResp to LID 9, TID 8, status 0x1,"},
			{mad.MethodSend, answer, "LID 9: dropped Perf Send"},
		} {
			req := request(step.modifier)
			req.Method, req.TID = step.method, uint64(i)
			tr.Deliver(t, req)
			expect(step.want)
		}

		_ = tr.Close()
		if err := <-done; !errors.Is(err, uverbs.ErrClosed) || len(events) != 2 {
			t.Errorf("Serve returned %v after cancelling %d handlers, want 2", err, len(events))
		}
	})
}
