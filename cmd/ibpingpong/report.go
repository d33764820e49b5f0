package main

import (
	"encoding/json"
	"fmt"
	"io"
	"net/netip"
	"time"

	"github.com/goverbs/goverbs/uverbs"
)

// report is what --json prints.
type report struct {
	Role        role       `json:"role"`
	Device      string     `json:"device"`
	Port        int        `json:"port"`
	GIDIndex    int        `json:"gid_index"`
	Transport   string     `json:"transport"`
	Local       []address  `json:"local"`
	Remote      []address  `json:"remote"`
	Size        int        `json:"size"`
	Iters       int        `json:"iters"`
	MaxInline   int        `json:"max_inline_data"`
	Inline      bool       `json:"inline"`
	Checked     bool       `json:"checked"`
	Bytes       int64      `json:"bytes"`
	Seconds     float64    `json:"seconds"`
	MbitPerSec  float64    `json:"mbit_per_sec"`
	UsecPerIter float64    `json:"usec_per_iter"`
	Latency     *latency   `json:"latency_usec,omitempty"`
	Intervals   *intervals `json:"completion_cycles,omitempty"`
}

// A printer writes the C tools' lines, or else one JSON object at the end.
type printer struct {
	*options
	w io.Writer
}

func (p *printer) linef(format string, args ...any) {
	if !p.json {
		_, _ = fmt.Fprintf(p.w, format+"\n", args...) // cli.Main reports a failure.
	}
}

func (p *printer) local(s *side) {
	separator := ","
	if p.transport == uverbs.UD {
		separator = ":" // as ibv_ud_pingpong has it
	}
	p.addresses("local address: ", separator, s.local)
}

func (p *printer) remote(s *side) { p.addresses("remote address:", ",", s.remote) }

func (p *printer) addresses(label, separator string, all []address) {
	for _, a := range all {
		p.linef("  %s LID 0x%04x, QPN 0x%06x, PSN 0x%06x%s GID %s",
			label, uint16(a.LID), uint32(a.QP), uint32(a.PSN), separator, netip.AddrFrom16(a.GID.As16()))
	}
}

func (p *printer) result(s *pingLoop, as role) error {
	bytes, usec := 2*int64(p.size)*int64(p.iters), float64(max(s.elapsed, 1))/float64(time.Microsecond)
	sum := report{
		Role: as, Device: s.Dev.Name(), Port: s.GID.Port, GIDIndex: s.GID.Index, Transport: p.transport.String(),
		Local: s.local, Remote: s.remote, Size: p.size, Iters: p.iters, MaxInline: s.maxInline, Inline: p.size <= s.maxInline,
		Checked: p.check, Bytes: bytes, Seconds: s.elapsed.Seconds(), MbitPerSec: 8 * float64(bytes) / usec,
		UsecPerIter: usec / float64(p.iters), Latency: s.watch.summary(), Intervals: s.intervals.summary(),
	}
	if p.json {
		encoder := json.NewEncoder(p.w)
		encoder.SetIndent("", "  ")
		return encoder.Encode(sum)
	}
	p.linef("%d bytes in %.2f seconds = %.2f Mbit/sec", sum.Bytes, sum.Seconds, sum.MbitPerSec)
	p.linef("%d iters in %.2f seconds = %.2f usec/iter", sum.Iters, sum.Seconds, sum.UsecPerIter)
	if v := sum.Intervals; v != nil {
		p.linef("Max receive completion clock cycles = %d", v.Max)
		p.linef("Min receive completion clock cycles = %d", v.Min)
		p.linef("Average receive completion clock cycles = %f", v.Mean)
	}
	return nil
}
