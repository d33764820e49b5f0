//go:build linux

package vendors

import (
	"slices"
	"strings"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/sys"
	"github.com/goverbs/goverbs/internal/testutil/fakedev"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

// A difference is one way in which we depart from the C library on purpose.
type difference struct {
	name, reason string
	// driver is the one that it concerns, if not both.
	driver sys.DriverID
	// release is the rdma-core that it concerns, if not both.
	release release
	// remove takes it out of a step's events, and reports whether it was there.
	remove func(*pair) bool
}

func (d *difference) concerns(r *recording) bool {
	return (d.driver == 0 || d.driver == r.model.Driver()) && (d.release == 0 || d.release == releaseOf(r.version))
}

// release is one of the two rdma-cores that the tests run.
type release int

const (
	debian12 release = 1 + iota
	debian13
)

func releaseOf(version int) release {
	if version <= 44 {
		return debian12
	}
	return debian13
}

const (
	mlx5 = abi.RDMA_DRIVER_MLX5
	efa  = abi.RDMA_DRIVER_EFA
)

// differences is every intended difference. Those that add or remove events come first, so that the
// others find the two lists in step.
var differences = []difference{
	{
		name: "probes", reason: "libibverbs tests for the ioctl interface and for optional access flags, and libmlx5 for DEVX. We need the first two and use no DEVX.",
		remove: func(p *pair) bool {
			return p.step.name == "open" && drop(&p.theirs, func(e event) bool {
				return e.part == "refused" && (e.of == "probe" || strings.HasSuffix(e.of, "of object 0x1000")) || e.of == "get context" && e.part == "core support"
			})
		},
	},
	{
		name: "wider flags in a GID query", driver: mlx5, reason: "We send eight bytes, as the kernel asks of new programs. libibverbs sends four.",
		remove: func(p *pair) (changed bool) {
			isFlags := func(e event) bool { return e.of == "query GID" && e.part == "flags" }
			for i, e := range p.theirs {
				if isFlags(e) && slices.ContainsFunc(p.ours, isFlags) {
					p.theirs[i].data, changed = e.data+"\x00\x00\x00\x00", true
				}
			}
			return changed
		},
	},
	{
		name: "port and GID queries", reason: "They change nothing, and each library asks when it first needs the answer.",
		remove: queries,
	},
	{
		name: "no event file named", reason: "A queue that names no file for its events gets the device's first, which is our only one.",
		remove: func(p *pair) bool {
			return drop(&p.theirs, func(e event) bool { return e.class == command && e.part == "event file" })
		},
	},
	{
		name: "no driver data from query device", driver: mlx5, reason: "It describes offloads that we do not use.",
		remove: func(p *pair) bool {
			return drop(&p.theirs, func(e event) bool { return e.class == command && e.of == "query device" && e.part == "driver response" })
		},
	},
	{
		name: "UARs at close", driver: mlx5, reason: "We destroy every UAR, in order. libmlx5 leaves one for the kernel to destroy.",
		remove: func(p *pair) bool {
			return p.step.last && p.dropFromBoth(func(e event) bool { return e.class == command && e.of == "destroy UAR" })
		},
	},
	{
		name: "leaving an SRQ", driver: mlx5,
		reason: "A QP that has an SRQ goes to the error state before it is closed or reset, so that a receive which it has begun to fill is not lost.",
		remove: leavesSRQ,
	},
	{
		name: "a closed QP's completions", driver: mlx5, reason: "QP.Close keeps them for the next poll, where libmlx5 discards them.",
		remove: purged,
	},
	{
		name: "the record after a resize", driver: mlx5, reason: "We tell the adapter at once that its resize entry is consumed, and libmlx5 at the next poll.",
		remove: func(p *pair) bool {
			i, resizes := slices.Index(p.steps, p.step), func(s *step) bool { return strings.HasPrefix(s.name, "resize") }
			if resizes(p.step) { // The next step is a poll of the empty CQ.
				return drop(&p.ours, func(e event) bool { return slices.Equal(p.steps[i+1].theirs, []event{e}) })
			}
			return i > 0 && resizes(p.steps[i-1]) && drop(&p.theirs, func(e event) bool { return e.class == record })
		},
	},
	{
		name: "registers for more than four QPs", driver: mlx5,
		reason: "libmlx5 then shares BlueFlame registers under a lock. We give 32 QPs one each, and the rest ring the uncached page, so no post takes a lock.",
		remove: crowdedRegisters,
	},
	{
		name: "a receive with no pieces", driver: efa, reason: "We post one empty descriptor, with the key of a page that the PD registers then. libefa posts none, so the receive never completes.",
		remove: emptyReceive,
	},

	{
		name: "no DEVX", driver: mlx5, reason: "We send the firmware no commands of our own.",
		remove: func(p *pair) bool { return p.argument("get context", "driver data", clearBits(8, 1)) },
	},
	{
		name: "no source for a scattered message", driver: mlx5,
		reason: "A message that is scattered to its CQE overwrites the fields that name its source. libmlx5 reports those bytes as the source, and we report none.",
		remove: func(p *pair) bool {
			return p.step.name == pollScattered && p.completions(func(c *work.Completion) {
				c.SourceQP, c.SourceLID, c.ServiceLevel, c.PathBits, c.Flags = 0, 0, 0, 0, c.Flags&^abi.IB_WC_GRH
			})
		},
	},
	{
		name: "an SRQ's ring is half the size", driver: mlx5, reason: "libmlx5's second half is a wait queue that only on-demand paging uses.",
		remove: func(p *pair) bool {
			return p.argument("create SRQ", "depth", func(theirs []byte) []byte { return le.AppendUint32(nil, le.Uint32(theirs)/2) })
		},
	},
	{
		name: "no WQE of 64 segments", driver: mlx5, reason: "The field that counts them has six bits, so UD's inline limit is 940 and not 956.",
		remove: func(p *pair) bool {
			limit := strings.NewReplacer("MaxInlineData:956", "MaxInlineData:940", "\xbc\x03\x00\x00", "\xac\x03\x00\x00")
			return p.step.qp != nil && p.step.qp.transport == uverbs.UD && p.reconcile(func(theirs *event, _ event) {
				if theirs.class == outcome || theirs.part == "capacities" {
					theirs.data = limit.Replace(theirs.data)
				}
			})
		},
	},
	{
		name: "empty pieces in an SRQ", driver: mlx5, reason: "The adapter reads a length of 0 as 2 GiB. libmlx5 leaves such pieces out only on a QP's own queues.",
		remove: emptySRQPieces,
	},
	{
		name: "the order of an SRQ's slots", driver: mlx5, release: debian13,
		reason: "We reuse slots in the order that they were freed, as Debian 12's libmlx5 does. This one looks for neighbours.",
		remove: slotOrder,
	},
	{
		name: "a piece of 2 GiB", driver: mlx5, reason: "We write its length as 0. libmlx5 writes the top bit, which marks inline data.",
		remove: func(p *pair) bool {
			return p.reconcile(func(theirs *event, _ event) {
				if rest, ok := strings.CutPrefix(theirs.data, "\x80\x00\x00\x00"); ok && theirs.class == recvWQE {
					theirs.data = "\x00\x00\x00\x00" + rest
				}
			})
		},
	},
	{
		name: "a random UDP port", driver: mlx5, reason: "With no flow label, each library draws a RoCE v2 address's source port at random, from 0xc000 up.",
		remove: randomPort,
	},
	{
		name: "no P_Key index", driver: mlx5, reason: "libmlx5 reports half of the immediate field, which holds a P_Key only on QP 1.",
		remove: func(p *pair) bool { return p.completions(func(c *work.Completion) { c.PKeyIndex = 0 }) },
	},
	{
		name: "a datagram's port", driver: mlx5, reason: "We report it, and ibv_wc has no field for it.",
		remove: func(p *pair) bool {
			return p.completions(func(c *work.Completion) {
				if c.Kind == work.KindRecv && first(p.qps, func(q *qpState) bool { return q.number == c.QP }).datagram() {
					c.Port = 1
				}
			})
		},
	},
	{
		name: "no immediate flag for the sender", driver: mlx5, reason: "The flag says that Imm is valid, and in a sender's completion it is not.",
		remove: func(p *pair) bool {
			return p.completions(func(c *work.Completion) {
				if c.Kind == work.KindSend || c.Kind == work.KindWrite {
					c.Flags &^= work.HasImm
				}
			})
		},
	},

	{
		name: "longer driver data for a QP", driver: efa, release: debian12, reason: "We send Linux 6.12's struct, whose last eight bytes are zero.",
		remove: func(p *pair) bool {
			return p.argument("create QP", "driver data", func(theirs []byte) []byte { return append(theirs, make([]byte, 8)...) })
		},
	},
	{
		name: "narrow CQEs without writes", driver: efa, release: debian13, reason: "Only the length of a write needs an entry of 32 bytes.",
		remove: narrowCQEs,
	},
	{
		name: "a piece over 65,535 bytes", driver: efa, release: debian12, reason: "We offer the most that the field holds, as later libefas do. This one keeps the low 16 bits.",
		remove: func(p *pair) bool {
			return p.step.name == postLongReceive && p.reconcile(func(theirs *event, _ event) {
				if theirs.class == recvWQE {
					theirs.data = theirs.data[:10] + "\xff\xff" + theirs.data[12:]
				}
			})
		},
	},
	{
		name: "a read completes as a read", driver: efa, reason: "libefa reports it as a send, with no length.",
		remove: func(p *pair) bool {
			return p.completions(func(c *work.Completion) {
				if length, ok := p.readLengths[c.ID]; ok && c.Status == work.Success && c.Kind == work.KindSend {
					c.Kind, c.Length = work.KindRead, length
				}
			})
		},
	},
	{
		name: "more statuses", driver: efa, reason: "We know codes that this libefa reports as a general error, and name them as later ones do.",
		remove: func(p *pair) bool {
			later := map[uint32]work.Status{7: work.RemoteAccess, 14: work.RemoteOperation, 15: work.ResponseTimeout, 18: work.RemoteInvalidRequest}
			return p.completions(func(c *work.Completion) {
				if status, ok := later[c.VendorError]; ok && c.Status == work.General {
					c.Status = status
				}
			})
		},
	},
}

func clearBits(at int, bits byte) func([]byte) []byte {
	return func(theirs []byte) []byte {
		theirs[at] &^= bits
		return theirs
	}
}

// queries leaves them in, to be found different, if both libraries make one and their arguments are not the same.
func queries(p *pair) (changed bool) {
	for _, name := range []string{"query port", "query GID"} {
		match := func(e event) bool { return e.class == command && e.of == name }
		theirs, ours := only(p.theirs, match), only(p.ours, match)
		if len(theirs) == 0 || len(ours) == 0 || includes(theirs, ours) && includes(ours, theirs) {
			changed = p.dropFromBoth(match) || changed
		}
	}
	return changed
}

func includes(all, some []event) bool {
	return !slices.ContainsFunc(some, func(e event) bool { return !slices.Contains(all, e) })
}

// purged gives the C library back the completions that it discarded, as it reports them when it polls first.
func purged(p *pair) bool {
	if p.step.name != closeBeforePoll {
		return false
	}
	isCompletion := func(e event) bool { return e.class == completion }
	kept := only(p.step.unpurged, func(e event) bool { return e.completion.QP != p.step.qp.number })
	if len(kept) == len(p.step.unpurged) || !slices.Equal(kept, only(p.theirs, isCompletion)) {
		return false
	}
	drop(&p.theirs, isCompletion)
	p.theirs = append(p.theirs, p.step.unpurged...)
	return true
}

// crowdedRegisters leaves each store's place within its half of a register, and its bytes. The
// adapter checks that the page is the QP's own, and that the halves alternate.
func crowdedRegisters(p *pair) bool {
	const half, uncached, uarField = 0x100, "UAR 1 page", 36
	if !p.step.crowded || p.model.(fakedev.MLX5).NoBlueFlame {
		return false
	}
	changed := p.dropFromBoth(func(e event) bool { return e.class == command && e.of == "create UAR" })
	if slices.ContainsFunc(p.ours, func(e event) bool { return e.class == store && e.of == uncached && e.at >= 0x800 }) {
		changed = drop(&p.theirs, func(e event) bool { return e.class == store && e.at%half != 0 }) || changed
	}
	for i := range min(len(p.theirs), len(p.ours)) {
		theirs, ours := &p.theirs[i], p.ours[i]
		was := *theirs
		if was.class == store && ours.class == store && was.at >= 0x800 && was.at%half == ours.at%half {
			theirs.of, theirs.at = ours.of, ours.at
		}
		if was.of == "create QP" && was.part == "driver data" && len(ours.data) == len(was.data) {
			theirs.data = was.data[:uarField] + ours.data[uarField:][:4] + was.data[uarField+4:]
		}
		changed = changed || *theirs != was
	}
	return changed
}

func emptySRQPieces(p *pair) bool {
	const pieceSize = 16
	end := []byte{6: 1, 15: 0}
	return p.reconcile(func(theirs *event, _ event) {
		if theirs.class != recvWQE || !strings.HasPrefix(theirs.of, "SRQ") {
			return
		}
		var kept []byte
		for piece := range slices.Chunk([]byte(theirs.data), pieceSize) {
			if be.Uint32(piece) != 0 {
				kept = append(kept, piece...)
			}
		}
		if len(kept) < len(theirs.data) {
			theirs.data = string(append(kept, end...))
		}
	})
}

// slotOrder ignores which slot a receive is in. The adapter follows each side's own links, so a wrong
// one still gives the wrong receive.
func slotOrder(p *pair) bool {
	const counter = 60
	return p.step.qp != nil && p.step.qp.srq != noSRQ && p.reconcile(func(theirs *event, ours event) {
		if theirs.class == recvWQE {
			theirs.at = ours.at
		} else if theirs.class == cqe && strings.Contains(p.step.name, "receives") {
			theirs.data = theirs.data[:counter] + ours.data[counter:][:2] + theirs.data[counter+2:]
		}
	})
}

func randomPort(p *pair) bool {
	const port, flow = 30, 44
	return p.step.qp != nil && p.step.qp.transport == uverbs.UD && p.reconcile(func(theirs *event, ours event) {
		if theirs.class != sendWQE || len(ours.data) != len(theirs.data) || ours.data[port] < 0xc0 {
			return
		}
		// The odd GIDs are those of RoCE v2.
		if word := be.Uint32([]byte(theirs.data[flow:])); p.model.(fakedev.MLX5).RoCE && word>>20&1 == 1 && word&(1<<20-1) == 0 {
			theirs.data = theirs.data[:port] + ours.data[port:][:2] + theirs.data[port+2:]
		}
	})
}

// emptyReceive wants our doorbell to be one further on than libefa's, for a piece that is first, last and empty.
func emptyReceive(p *pair) bool {
	hasPage := slices.ContainsFunc(p.steps, func(s *step) bool { return s.name == postEmptyReceive })
	if hasPage && p.step.last {
		return drop(&p.ours, func(e event) bool { return e.of == "destroy MR" })
	}
	if p.step.name != postEmptyReceive || len(p.theirs) == 0 {
		return false
	}
	const firstAndLast = 0xc0
	p.theirs[0].data = string(le.AppendUint32(nil, le.Uint32([]byte(p.theirs[0].data))+1))
	return drop(&p.ours, func(e event) bool {
		return e.of == "register" || e.class == recvWQE && e.data[8:12] == "\x01\x00\x00\x00" && e.data[15] == firstAndLast
	})
}

func narrowCQEs(p *pair) bool {
	const narrow = 16
	return !p.model.(fakedev.EFA).Write && p.reconcile(func(theirs *event, _ event) {
		if theirs.class == cqe {
			theirs.data = theirs.data[:narrow]
		} else if theirs.of == "create CQ" && theirs.part == "driver data" {
			theirs.data = theirs.data[:4] + string(rune(narrow)) + theirs.data[5:]
		}
	})
}

// leavesSRQ drops our step's first modify, if we have one more than the C library and it moves the QP to the error state.
func leavesSRQ(p *pair) bool {
	isModify := func(e event) bool { return e.class == command && e.of == "modify QP" }
	first := slices.IndexFunc(p.ours, isModify)
	if q := p.step.qp; q == nil || q.srq == noSRQ || first < 0 || len(only(p.ours, isModify)) <= len(only(p.theirs, isModify)) {
		return false
	}
	extra := p.ours[first : first+len(only(p.ours, isModify))-len(only(p.theirs, isModify))]
	failure := abi.ModifyQP{AttrMask: abi.IB_QP_STATE, QPState: abi.IB_QPS_ERR}
	if !slices.ContainsFunc(extra, func(e event) bool {
		var cmd abi.ModifyQP
		copy(abi.Bytes(&cmd), e.data)
		return cmd.AttrMask == failure.AttrMask && cmd.QPState == failure.QPState
	}) {
		return false
	}
	p.ours = slices.Delete(p.ours, first, first+len(extra))
	return true
}
