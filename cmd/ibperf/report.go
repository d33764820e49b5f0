package main

import (
	"cmp"
	"encoding/json"
	"fmt"
	"io"
	"net/netip"

	"github.com/goverbs/goverbs/cmd/internal/timing"
	"github.com/goverbs/goverbs/uverbs"
)

// A setup is what one end's QPs were given.
type setup struct {
	Test         string     `json:"test"`
	Operation    string     `json:"operation"`
	Transport    string     `json:"transport"`
	Device       string     `json:"device"`
	Port         int        `json:"port"`
	GIDIndex     int        `json:"gid_index"`
	GID          netip.Addr `json:"gid"`
	MTU          uverbs.MTU `json:"mtu"`
	ServiceLevel uint8      `json:"sl"`
	TrafficClass uint8      `json:"tclass"`
	QPs          int        `json:"qps"`
	RxDepth      int        `json:"rx_depth"`
	MaxInline    int        `json:"max_inline_data"`
	Outstanding  int        `json:"outstanding_reads"`
	Events       bool       `json:"events"`
	CM           bool       `json:"rdma_cm"`
}

// A result is what the client measured for one size.
type result struct {
	Size        int        `json:"size"`
	Iterations  int64      `json:"iters"`
	ServerCount int64      `json:"server_count,omitempty"`
	Seconds     float64    `json:"seconds"`
	Inline      bool       `json:"inline"`
	Latency     *latency   `json:"latency_usec,omitempty"`
	Bandwidth   *bandwidth `json:"bandwidth,omitempty"`
}

type latency struct {
	Halved bool `json:"half_round_trip"`
	timing.Summary
}

type bandwidth struct {
	Average     float64 `json:"bytes_per_sec"`
	Peak        float64 `json:"peak_bytes_per_sec"`
	Messages    float64 `json:"messages_per_sec"`
	TxDepth     int     `json:"tx_depth"`
	PostList    int     `json:"post_list"`
	CQMod       int     `json:"cq_mod"`
	Completions int64   `json:"completions"`
}

// check is the server's test of the client's result.
func (r *result) check(o *options, size int) error {
	switch want := o.iters * int64(o.qps); {
	case r.Size != size:
		return fmt.Errorf("the peer's result is for %d bytes, not %d", r.Size, size)
	case r.Iterations < 1 || want != 0 && r.Iterations != want:
		return fmt.Errorf("the peer's result has %d messages, which the settings do not allow", r.Iterations)
	case (r.Latency != nil) != o.latency || (r.Bandwidth != nil) == o.latency:
		return fmt.Errorf("the peer's result does not hold the figures of %s", o.name)
	}
	return nil
}

// describe asks the driver, so that the report shows what is in effect.
func (s *side) describe() (setup, error) {
	qp := s.states[0].qp
	attr, err := qp.Query()
	d := setup{
		Test: s.name, Operation: s.op.String(), Transport: s.transport.String(),
		Device: s.Dev.Name(), Port: s.GID.Port, GIDIndex: s.GID.Index, GID: s.GID.Addr,
		MTU: cmp.Or(attr.PathMTU, s.Port.ActiveMTU), ServiceLevel: attr.Address.ServiceLevel, TrafficClass: attr.Address.TrafficClass,
		QPs: s.qps, RxDepth: len(s.recvs), MaxInline: s.maxInline, Events: s.events, CM: s.cm,
	}
	if s.Dev.Attr().IWARP {
		d.GID = s.Conns[0].Local.IP
	}
	if depths := qp.ReadDepths(); s.fetches() && s.isClient() {
		d.Outstanding = int(depths.InitiatorDepth)
	} else if s.fetches() {
		d.Outstanding = int(depths.ResponderResources)
	}
	return d, err
}

// A printer writes perftest's table, or JSON.
type printer struct {
	*options
	setup setup
	w     io.Writer
}

func (p printer) bandwidthUnit() (name string, bytes float64) {
	if p.gbits {
		return "Gb/sec", 1e9 / 8
	}
	return "MiB/sec", 1 << 20
}

func (p printer) header() error {
	if p.json {
		return nil
	}
	d := p.setup
	text := fmt.Sprintf("%s (%s) on %s port %d, GID %d (%s), MTU %d\nQPs %d, inline size %d",
		d.Test, d.Operation, d.Device, d.Port, d.GIDIndex, d.GID, d.MTU, d.QPs, d.MaxInline)
	for _, part := range []struct {
		shown bool
		text  string
	}{
		{p.isClient() && !p.latency, fmt.Sprintf("TX depth %d, post list %d", p.txDepth, p.postList)},
		{d.RxDepth > 0, fmt.Sprint("RX depth ", d.RxDepth)},
		{d.Outstanding > 0, fmt.Sprint("outstanding reads ", d.Outstanding)},
		{p.srd(), "SRD"},
		{d.Events, "events"},
		{d.CM, "rdma_cm"},
	} {
		if part.shown {
			text += ", " + part.text
		}
	}
	var err error
	if unit, _ := p.bandwidthUnit(); p.latency {
		_, err = fmt.Fprintf(p.w, "%s\n #bytes     #iterations  t_min[usec]  t_max[usec]  t_typical[usec]  t_avg[usec]  t_stdev[usec]  99%% percentile[usec]  99.9%% percentile[usec]\n", text)
	} else {
		_, err = fmt.Fprintf(p.w, "%s\n #bytes     #iterations  %-17s %-20s MsgRate[Mpps]\n", text, "BW peak["+unit+"]", "BW average["+unit+"]")
	}
	return err
}

func (p printer) row(r *result) (err error) {
	switch l, b := r.Latency, r.Bandwidth; {
	case p.json:
		err = json.NewEncoder(p.w).Encode(record{p.setup, *r})
	case l != nil:
		_, err = fmt.Fprintf(p.w, " %-10d %-12d %-12.2f %-12.2f %-16.2f %-12.2f %-14.2f %-21.2f %.2f\n",
			r.Size, r.Iterations, l.Min, l.Max, l.P50, l.Mean, l.Stdev, l.P99, l.P999)
	default:
		_, unit := p.bandwidthUnit()
		_, err = fmt.Fprintf(p.w, " %-10d %-12d %-17.2f %-20.2f %.6f\n", r.Size, r.Iterations, b.Peak/unit, b.Average/unit, b.Messages/1e6)
	}
	return err
}

// A record is a line of JSON.
type record struct {
	setup
	result
}
