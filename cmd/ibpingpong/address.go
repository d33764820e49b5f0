package main

import (
	"encoding/hex"
	"fmt"
	"net/netip"
	"regexp"
	"strconv"

	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

// An address is what the C tools tell each other of a QP.
type address struct {
	LID uverbs.LID `json:"lid"`
	QP  work.QPN   `json:"qpn"`
	PSN uverbs.PSN `json:"psn"`
	// GID is the zero Addr if there is none.
	GID netip.Addr `json:"gid,omitzero"`
}

const (
	// recordSize is the length of an address on the wire, with its final NUL.
	recordSize = 52
	// sharedRecords is how many ibv_srq_pingpong sends, whatever its -q. Those unused are zero.
	sharedRecords = 256
)

var recordSyntax = regexp.MustCompile(`^([[:xdigit:]]{4}):([[:xdigit:]]{6}):([[:xdigit:]]{6}):([[:xdigit:]]{32})\x00$`)

func (a address) appendRecord(b []byte) []byte {
	return fmt.Appendf(b, "%04x:%06x:%06x:%x\x00", uint16(a.LID), uint32(a.QP), uint32(a.PSN), a.GID.As16())
}

// parseRecord takes exactly recordSize bytes.
func parseRecord(record []byte) (address, error) {
	fields := recordSyntax.FindStringSubmatch(string(record))
	if fields == nil {
		return address{}, fmt.Errorf("the peer sent a malformed address, %q, not LID:QPN:PSN:GID; %s", record, isItAPingpong)
	}
	// The syntax leaves nothing to fail.
	number := func(s string) uint64 { n, _ := strconv.ParseUint(s, 16, 32); return n }
	raw, _ := hex.DecodeString(fields[4])
	a := address{LID: uverbs.LID(number(fields[1])), QP: work.QPN(number(fields[2])), PSN: uverbs.PSN(number(fields[3]))}
	if gid := netip.AddrFrom16([16]byte(raw)); !gid.IsUnspecified() {
		a.GID = gid.Unmap()
	}
	return a, nil
}
