package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strconv"

	"github.com/goverbs/goverbs/mad"
	"github.com/goverbs/goverbs/uverbs"
)

const (
	// maxRoutesSize is enough for 25,000 ports. Memory does not grow with it.
	maxRoutesSize = 16 << 30

	maxUnicastLID = 0xbfff
)

// routes holds the sections of this host's ports, by port GUID.
type routes map[portGUID]section

// A section is the paths from one port.
type section struct {
	lid uverbs.LID // the port's own, when the file was written
	to  map[portGUID]route
}

type route struct {
	dlid uverbs.LID
	sl   uint8
	mtu  mad.MTUCode
	rate mad.RateCode
}

// parseRoutes reads the "full" format of opensm's dump_pr plugin, which ibacm
// preloads. It checks every line, and keeps the paths from the local ports. The
// file may have up to maxRoutesSize bytes.
//
//	Channel Adapter 0x0002c90300000001, base LID 2, "node1 HCA-1", port 1
//	# LID  : SL : MTU : RATE
//	0x0003 : 0  : 4   : 3
//	0x0004 : UNREACHABLE
func parseRoutes(ctx context.Context, s source, local []portGUID) (routes, error) {
	p := routesParser{
		local:   local,
		guids:   map[uverbs.LID]portGUID{},
		headers: map[portGUID]int{},
		lastRow: make([]int, maxUnicastLID+1),
		rows:    map[uverbs.LID][]route{},
	}
	if err := s.eachLine(ctx, p.line); err != nil {
		return nil, err
	}
	if p.headerLine == 0 {
		return nil, fmt.Errorf("%s: the file describes no port", s.name)
	}
	table := routes{}
	for lid, rows := range p.rows {
		to := map[portGUID]route{}
		for _, r := range rows {
			// With an LMC, a port has further LIDs that no header names.
			if guid, ok := p.guids[r.dlid]; ok {
				to[guid] = r
			}
		}
		table[p.guids[lid]] = section{lid, to}
	}
	return table, nil
}

type routesParser struct {
	local   []portGUID
	guids   map[uverbs.LID]portGUID
	headers map[portGUID]int       // the line of each port's header
	lastRow []int                  // the line of each LID's latest row
	rows    map[uverbs.LID][]route // by local port

	// The section being read.
	headerLine int
	lid        uverbs.LID
	keep       bool
}

func (p *routesParser) line(line []byte, number int) error {
	if line[0] >= '0' && line[0] <= '9' {
		return p.row(uncomment(line), number)
	}
	return p.header(line, number)
}

// The description and the port's number, which follow, are not needed.
var headerPattern = regexp.MustCompile(`(?i)^(?:channel\s+adapter|switch|router)\s+(?:0x)?([^\s,]+)\s*,\s*base\s+lid\s+([^\s,]+)\s*(?:[,#]|$)`)

func (p *routesParser) header(line []byte, number int) error {
	// Fields knows more kinds of space than the pattern does.
	m := headerPattern.FindSubmatch(bytes.Join(bytes.Fields(line), []byte(" ")))
	if m == nil {
		return fmt.Errorf(`want "Channel Adapter GUID, base LID N", the same for a Switch or a Router, or "LID : SL : MTU : RATE" in numbers, not %.60q`, line)
	}
	n, err := strconv.ParseUint(string(m[1]), 16, 64)
	if err != nil || n == 0 {
		return fmt.Errorf("%.60q is not a GUID: want up to 16 hexadecimal digits", m[1])
	}
	guid := portGUID(n)
	lid, err := parseLID(m[2])
	switch {
	case err != nil:
		return err
	case p.headers[guid] != 0:
		return fmt.Errorf("port %v is already described on line %d", guid, p.headers[guid])
	case p.guids[lid] != 0:
		return fmt.Errorf("LID %d already belongs to port %v, on line %d", lid, p.guids[lid], p.headers[p.guids[lid]])
	}
	p.guids[lid], p.headers[guid] = guid, number
	p.headerLine, p.lid, p.keep = number, lid, slices.Contains(p.local, guid)
	if p.keep {
		p.rows[lid] = nil
	}
	return nil
}

// row allocates nothing unless it keeps the row: there are millions.
func (p *routesParser) row(line []byte, number int) error {
	var fields [4][]byte
	count := 0
	for field := range bytes.SplitSeq(line, []byte(":")) {
		if count < len(fields) {
			fields[count] = bytes.TrimSpace(field)
		}
		count++
	}
	unreachable := count == 2 && bytes.EqualFold(fields[1], []byte("unreachable"))
	if count != len(fields) && !unreachable {
		return fmt.Errorf(`want "LID : SL : MTU : RATE" or "LID : UNREACHABLE", not %.60q`, line)
	}
	dlid, err := parseLID(fields[0])
	switch {
	case err != nil:
		return err
	case p.headerLine == 0:
		return errors.New("the path comes before any port's header")
	case p.lastRow[dlid] > p.headerLine:
		return fmt.Errorf("this port already has a path to LID %d, on line %d", dlid, p.lastRow[dlid])
	}
	p.lastRow[dlid] = number
	if unreachable {
		return nil
	}
	sl, slErr := strconv.ParseUint(string(fields[1]), 10, 4)
	mtu, mtuErr := strconv.ParseUint(string(fields[2]), 10, 8)
	rate, rateErr := strconv.ParseUint(string(fields[3]), 10, 8)
	r := route{dlid, uint8(sl), mad.MTUCode(mtu), mad.RateCode(rate)}
	switch {
	case slErr != nil:
		return fmt.Errorf("the SL is %.20q: want 0 to 15", fields[1])
	case mtuErr != nil || r.mtu.Bytes() == 0:
		return fmt.Errorf("the MTU is %.20q: want a code from 1 (256 bytes) to 5 (4096 bytes)", fields[2])
	case rateErr != nil || r.rate.BitsPerSecond() == 0:
		return fmt.Errorf("the rate is %.20q: want a code from %d (%[2]v) to %[3]d (%[3]v)", fields[3], mad.Rate2500Mbps, mad.Rate1200Gbps)
	}
	if p.keep {
		p.rows[p.lid] = append(p.rows[p.lid], r)
	}
	return nil
}

func parseLID(text []byte) (uverbs.LID, error) {
	digits, base := text, 10
	if len(text) > 2 && text[0] == '0' && (text[1] == 'x' || text[1] == 'X') {
		digits, base = text[2:], 16
	}
	n, err := strconv.ParseUint(string(digits), base, 16)
	switch {
	case err != nil || !mad.IsUnicast(uverbs.LID(n)):
		return 0, fmt.Errorf("the LID is %.20q: want 0x1 to %#x, or the same in decimal", text, maxUnicastLID)
	case base == 10 && text[0] == '0' && n > 7: // ibacm would read it as octal.
		return 0, fmt.Errorf("the LID %.20q is ambiguous: start it with 0x, or drop its leading zeros", text)
	}
	return uverbs.LID(n), nil
}
