package mad_test

import (
	"context"
	"errors"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/goverbs/goverbs/mad"
	"github.com/goverbs/goverbs/mad/internal/wiretest"
	"github.com/goverbs/goverbs/uverbs"
)

var somewhere = mad.Addr{LID: 9}

func request(modifier uint32) *mad.Message {
	return &mad.Message{Header: mad.Header{Class: mad.ClassPerf, ClassVersion: 1, Method: mad.MethodGet, Attr: 0x12, Modifier: modifier}}
}

func withStatus(req *mad.Message, status mad.Status) *mad.Message {
	resp := req.Reply(nil)
	resp.Status = status
	return resp
}

func TestClientMatchesConcurrentRequests(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		sent := make(chan *mad.Message, 100)
		c, tr := wiretest.NewClient(t, &mad.ClientConfig{MaxInFlight: 10}, func(_ mad.Addr, req *mad.Message) *mad.Message {
			sent <- req
			return nil
		})
		var wg sync.WaitGroup
		for i := range uint32(100) {
			wg.Go(func() {
				if resp, err := c.Do(t.Context(), somewhere, request(i)); err != nil || resp.Modifier != i {
					t.Errorf("request %d got %+v, %v", i, resp, err)
				}
			})
		}
		for range 10 {
			if synctest.Wait(); len(sent) != 10 {
				t.Fatalf("%d requests in flight, want 10", len(sent))
			}
			var batch []*mad.Message
			for range 10 {
				batch = append(batch, <-sent)
			}
			for _, req := range slices.Backward(batch) {
				resp := req.Reply(nil)
				resp.TID |= 0xabc << 32 // As the kernel does.
				tr.Deliver(t, resp)
			}
		}
		wg.Wait()
	})
}

func TestClientAttempts(t *testing.T) {
	// A peer is given the requests so far, and answers after the last.
	type peer func(t *testing.T, tr *wiretest.Transport, reqs []*mad.Message)
	statuses := func(list ...int) peer { // -1 is silence
		return func(t *testing.T, tr *wiretest.Transport, reqs []*mad.Message) {
			if i := len(reqs) - 1; list[i] >= 0 {
				tr.Deliver(t, withStatus(reqs[i], mad.Status(list[i])))
			}
		}
	}
	bounce := func(t *testing.T, tr *wiretest.Transport, req *mad.Message, why error) {
		b, err := req.MarshalBinary()
		if err != nil {
			t.Error(err)
		}
		tr.In <- mad.Packet{Data: b[:24], Err: why}
	}
	const s = time.Second
	for name, c := range map[string]struct {
		peer        peer
		want        error
		sends       int
		least, most time.Duration
	}{
		"prompt":              {statuses(0), nil, 1, 0, 0},
		"lost twice":          {statuses(-1, -1, 0), nil, 3, 2 * s, 2 * s},
		"silent":              {statuses(-1, -1, -1), mad.ErrTimeout, 3, 3 * s, 3 * s},
		"silent, as an errno": {statuses(-1, -1, -1), syscall.ETIMEDOUT, 3, 3 * s, 3 * s},
		"busy, then free":     {statuses(1, 0), nil, 2, s / 4, s / 2},
		"always busy":         {statuses(1, 1, 1), mad.StatusBusy, 3, s / 2, s},
		"busy, then silent":   {statuses(1, -1, -1), mad.StatusBusy, 3, 2 * s, 3 * s},
		"refused":             {statuses(0x0c), mad.StatusUnsupportedAttribute, 1, 0, 0},
		"late": {func(t *testing.T, tr *wiretest.Transport, reqs []*mad.Message) {
			if len(reqs) == 3 {
				tr.Deliver(t, reqs[0].Reply(nil))
			}
		}, nil, 3, 2 * s, 2 * s},
		"undeliverable": {func(t *testing.T, tr *wiretest.Transport, reqs []*mad.Message) {
			bounce(t, tr, reqs[len(reqs)-1], mad.ErrTimeout)
		}, mad.ErrTimeout, 3, 0, 0},
		"old timeout": {func(t *testing.T, tr *wiretest.Transport, reqs []*mad.Message) {
			if len(reqs) > 1 {
				bounce(t, tr, reqs[len(reqs)-2], mad.ErrTimeout)
			}
		}, mad.ErrTimeout, 3, 3 * s, 3 * s},
		"oversized": {func(t *testing.T, tr *wiretest.Transport, reqs []*mad.Message) {
			bounce(t, tr, reqs[0].Reply(nil), mad.ErrTooLarge)
		}, mad.ErrTooLarge, 1, 0, 0},
		"strays and duplicates": {func(t *testing.T, tr *wiretest.Transport, reqs []*mad.Message) {
			otherClass, otherTID, echo := withStatus(reqs[0], 4), withStatus(reqs[0], 4), withStatus(reqs[0], 4)
			otherClass.Class, otherTID.TID, echo.Method = mad.ClassCM, otherTID.TID+7, mad.MethodGet
			tr.In <- mad.Packet{Data: []byte{1, 2, 3}}
			for _, m := range append([]*mad.Message{otherClass, otherTID, echo}, slices.Repeat([]*mad.Message{reqs[0].Reply(nil)}, 9)...) {
				tr.Deliver(t, m)
			}
		}, nil, 1, 0, 0},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				var reqs []*mad.Message
				client, tr := wiretest.NewClient(t, nil, nil)
				tr.OnSend = func(_ mad.Addr, req *mad.Message) {
					reqs = append(reqs, req)
					c.peer(t, tr, reqs)
				}
				start := time.Now()
				_, err := client.Do(t.Context(), somewhere, request(0))
				if took := time.Since(start); !errors.Is(err, c.want) || len(reqs) != c.sends || took < c.least || took > c.most {
					t.Errorf("got %v after %d sends and %v; want %v after %d and %v to %v", err, len(reqs), took, c.want, c.sends, c.least, c.most)
				}
			})
		})
	}
}

func TestClientRefusesAnotherAttribute(t *testing.T) {
	c, _ := wiretest.NewClient(t, nil, func(_ mad.Addr, req *mad.Message) *mad.Message {
		req.Attr++
		return req.Reply(nil)
	})
	if _, err := c.Do(t.Context(), somewhere, request(0)); err == nil || !strings.Contains(err.Error(), "is for attribute 0x0013") {
		t.Errorf("got %v", err)
	}
}

func TestClientWaitsEnd(t *testing.T) {
	for _, how := range []string{"cancel", "close", "transport"} {
		synctest.Test(t, func(t *testing.T) {
			c, tr := wiretest.NewClient(t, &mad.ClientConfig{MaxInFlight: 2}, func(mad.Addr, *mad.Message) *mad.Message { return nil })
			ctx, cancel := context.WithCancel(t.Context())
			defer cancel()
			errs, start := make(chan error), time.Now()
			do := func() {
				_, err := c.Do(ctx, somewhere, request(0))
				errs <- err
			}
			for range 4 {
				go do()
			}
			synctest.Wait()
			want := uverbs.ErrClosed
			switch how {
			case "cancel":
				cancel()
				want = context.Canceled
			case "close":
				_ = c.Close()
			default:
				_ = tr.Close()
			}
			go do()
			for range 5 {
				if err := <-errs; !errors.Is(err, want) || time.Since(start) != 0 {
					t.Errorf("%s: got %v after %v, want %v at once", how, err, time.Since(start), want)
				}
			}
		})
	}
}

func TestBadClientConfig(t *testing.T) {
	for field, config := range map[string]mad.ClientConfig{"Timeout": {Timeout: -1}, "Retries": {Retries: 100}, "MaxInFlight": {MaxInFlight: -1}} {
		tr := wiretest.NewTransport()
		if _, err := mad.NewClient(tr, &config); !errors.Is(err, uverbs.ErrInvalid) || !strings.Contains(err.Error(), field) {
			t.Errorf("%s: got %v", field, err)
		}
		if _, err := tr.Receive(t.Context()); !errors.Is(err, uverbs.ErrClosed) {
			t.Errorf("%s: the transport gave %v", field, err)
		}
	}
}
