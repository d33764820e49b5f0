package selftest

import (
	"slices"

	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

// A check has no run if the device does not offer what it tests.
type check struct {
	name string
	run  func(*rig)
}

var (
	everywhere = []uverbs.Transport{uverbs.RC, uverbs.UC, uverbs.UD, uverbs.SRD}
	rcOnly     = []uverbs.Transport{uverbs.RC}
	connected  = []uverbs.Transport{uverbs.RC, uverbs.UC}
	reliable   = []uverbs.Transport{uverbs.RC, uverbs.SRD}
	writable   = []uverbs.Transport{uverbs.RC, uverbs.UC, uverbs.SRD}
)

// operations has a check for each operation, and the transports on which its absence is worth a line.
var operations = []struct {
	op    work.Op
	usual []uverbs.Transport
	run   func(*rig, work.Op)
}{
	{work.SendMessage, everywhere, checkSend},
	{work.SendImm, everywhere, checkSend},
	{work.Write, writable, checkWrite},
	{work.WriteImm, writable, checkWrite},
	{work.Read, reliable, checkRead},
	{work.CompareSwap, rcOnly, checkAtomic},
	{work.FetchAdd, rcOnly, checkAtomic},
	{work.AtomicWrite, rcOnly, checkAtomicWrite},
	{work.Flush, rcOnly, checkFlush},
	{work.FlushPersistent, rcOnly, checkFlush},
	{work.Bind, connected, checkBind},
	{work.LocalInvalidate, connected, checkInvalidate},
	{work.SendInvalidate, rcOnly, checkInvalidate},
}

// checks lists a transport's checks, the simplest first.
func (t *target) checks(transport uverbs.Transport) (all []check) {
	add := func(name string, applies, isOffered bool, run func(*rig)) {
		if !isOffered {
			run = nil
		}
		if applies {
			all = append(all, check{name, run})
		}
	}
	for _, o := range operations {
		claimed := t.claims[claim{transport, o.op}]
		add(o.op.String(), claimed || slices.Contains(o.usual, transport), claimed, func(r *rig) { o.run(r, o.op) })
	}
	rc, ud, reads := transport == uverbs.RC, transport == uverbs.UD, t.claims[claim{transport, work.Read}]
	add("empty message", true, true, checkEmpty)
	add("inline data", true, true, checkInline)
	add("scatter and gather", true, true, checkPieces)
	add("full queues", true, true, checkWraparound)
	add("unsignalled sends", true, t.attr.Unsignaled, checkUnsignaled)
	add("fence", rc && reads, true, checkFence)
	add("refused access", slices.Contains(reliable, transport), reads, checkRefusal)
	add("routing header", t.byLID(), true, checkByGID)
	add("reply address", ud, true, checkReply)
	add("SRQ", rc || ud, t.attr.MaxSRQs > 0, checkSRQ)
	add("drain", true, true, checkDrain)
	add("rdma_cm", rc && !t.iWARP(), true, checkCM)

	// What follows does not depend on the transport.
	once := transport == slices.Min(t.transports)
	add("completion events", once, true, func(r *rig) { checkEvents(r, 0) })
	add("solicited events", once, true, func(r *rig) { checkEvents(r, work.Solicited) })
	add("timestamps", once, t.attr.ClockHz != 0, checkTimestamps)
	add("SRQ limit", once, t.attr.MaxSRQs > 0, checkSRQLimit)
	add("resize CQ", once, true, checkResize)
	add("zero-based region", once, true, checkZeroBased)
	add("reregister", once, true, checkReregister)
	return all
}
