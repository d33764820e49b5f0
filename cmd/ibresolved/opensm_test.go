package main

import (
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/goverbs/goverbs/internal/testutil/ibsim"
	"github.com/goverbs/goverbs/mad"
	"github.com/goverbs/goverbs/mad/sa"
	"github.com/goverbs/goverbs/uverbs"
)

// A simulatedHost is the daemon's resolver on one node of the simulated subnet.
type simulatedHost struct {
	*resolver
	t     *testing.T
	local mad.Local

	mu         sync.Mutex
	transports []*ibsim.Transport
}

func newSimulatedHost(t *testing.T, subnet *ibsim.Subnet, p policy) *simulatedHost {
	h := &simulatedHost{t: t, local: subnet.Local(t, "hca2")}
	h.resolver = newResolver(p, func(mad.Local) (*sa.Client, error) {
		transport := subnet.Transport(t, "hca2")
		h.mu.Lock()
		defer h.mu.Unlock()
		h.transports = append(h.transports, transport)
		// One attempt, so that a slow opensm cannot make a query count twice.
		c, err := mad.NewClient(transport, &mad.ClientConfig{Timeout: time.Minute, Retries: uverbs.None})
		return sa.NewClient(c), err
	}, slog.New(slog.NewTextHandler(t.Output(), &slog.HandlerOptions{Level: slog.LevelWarn})))
	h.setPorts([]mad.Local{h.local})
	t.Cleanup(h.close)
	return h
}

// expectQueries checks how many datagrams have gone to the administrator in all.
func (h *simulatedHost) expectQueries(after string, want int) {
	h.t.Helper()
	h.mu.Lock()
	defer h.mu.Unlock()
	got := 0
	for _, transport := range h.transports {
		got += transport.Sent(mad.ClassSA)
	}
	if got != want {
		h.t.Errorf("after %s: %d queries, want %d", after, got, want)
	}
}

func (h *simulatedHost) ask(to mad.Local, serviceID uint64) mad.PathRecord {
	req := request(h.local, to.GID)
	req.ServiceID = serviceID
	path, err := resolve(h.t.Context(), h.resolver, req)
	if err != nil || path.Record.DLID != to.LID {
		h.t.Errorf("%v: got %+v, %v; want LID %d", req, path, err, to.LID)
	}
	return path.Record
}

func TestPathsEqualSaquerys(t *testing.T) {
	subnet := ibsim.Start(t)
	h := newSimulatedHost(t, subnet, defaultPolicy)
	rates := map[mad.RateCode]bool{}
	for _, node := range []string{"hca1", "hca2", "hca3", "hca4", "hca5"} {
		to := subnet.Local(t, node)
		p := h.ask(to, 0x0106_1d2f)
		rates[p.Rate] = true
		fields := ibsim.Fields(subnet.Run(t, "hca2", "saquery", "-p", "--sgid-to-dgid", fmt.Sprintf("%v-%v", h.local.GID, to.GID),
			"--service_id", "0x01061d2f", "--pkey", "0xffff", "--reversible", "1"))
		if fields["sgid"] != p.SGID.String() || fields["dgid"] != p.DGID.String() {
			t.Errorf("%s: got %v to %v, but saquery has %v", node, p.SGID, p.DGID, fields)
		}
		if !p.Reversible || p.RawTraffic {
			t.Errorf("%s: got %+v", node, p)
		}
		for name, got := range map[string]uint64{
			"service_id": p.ServiceID, "dlid": uint64(p.DLID), "slid": uint64(p.SLID),
			"hop_flow_raw": uint64(p.FlowLabel)<<8 | uint64(p.HopLimit), "tclass": uint64(p.TClass),
			"num_path_revers": 0x80 | uint64(p.NumbPath), "pkey": uint64(p.PKey), "qos_class": uint64(p.QoSClass), "sl": uint64(p.SL),
			"mtu":        uint64(p.MTUSelector)<<6 | uint64(p.MTU),
			"rate":       uint64(p.RateSelector)<<6 | uint64(p.Rate),
			"pkt_life":   uint64(p.PacketLifeTimeSelector)<<6 | uint64(p.PacketLifeTime),
			"preference": uint64(p.Preference),
		} {
			if want, err := strconv.ParseUint(fields[name], 0, 64); err != nil || got != want {
				t.Errorf("%s: %s is %#x, but saquery has %q", node, name, got, fields[name])
			}
		}
	}
	if len(rates) < 2 {
		t.Errorf("the paths all have the same rate, %v", rates)
	}
	_, err := resolve(t.Context(), h.resolver, request(h.local, netip.MustParseAddr("fe80::dead")))
	if _, ok := errors.AsType[mad.Status](err); !ok {
		t.Errorf("the path to nowhere gave %v, want opensm's refusal", err)
	}
}

func TestQueriesThatReachOpensm(t *testing.T) {
	subnet := ibsim.Start(t)
	h, to := newSimulatedHost(t, subnet, defaultPolicy), subnet.Local(t, "hca5")
	var wg sync.WaitGroup
	for range 1000 {
		wg.Go(func() { h.ask(to, 1) })
	}
	wg.Wait()
	h.expectQueries("1,000 identical requests", 1)

	h.setPorts([]mad.Local{h.local})
	h.ask(to, 1)
	h.expectQueries("a poll that found no change", 1)
	h.ask(to, 2)
	h.expectQueries("another service", 2)

	changed := h.local
	changed.SMLID++
	h.setPorts([]mad.Local{changed})
	h.ask(to, 1)
	h.expectQueries("a new manager", 3)
	h.setTables(&tables{})
	h.ask(to, 1)
	h.expectQueries("a reload", 4)

	// The device goes and comes back between two polls.
	h.transports[len(h.transports)-1].Close()
	if path, err := resolve(t.Context(), h.resolver, request(h.local, to.GID)); err == nil {
		t.Errorf("a closed port gave %+v", path)
	}
	h.ask(to, 3)
	h.expectQueries("the port was opened again", 5)

	shared := defaultPolicy
	shared.anyService = true
	h = newSimulatedHost(t, subnet, shared)
	h.ask(to, 1)
	h.ask(to, 2)
	h.expectQueries("two services with --any-service", 1)
}
