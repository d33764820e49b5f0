package mlx5

// A UMR request changes a key from a send queue. The kernel registers nearly
// every region with one, and programs bind and revoke windows with them.

const (
	umrOwnerMustMatch = 1 << 3
	umrHasOffset      = 1 << 4
	umrMustBeFree     = 1 << 5
	umrMustBeInUse    = 1 << 6
	umrInline         = 1 << 7
)

// umrFields gives the field that each bit of the request's mask selects.
var umrFields = map[int]string{
	0: "mkc.len", 1: "mkc.log_page_size", 6: "mkc.start_addr", 7: "mkc.pd", 8: "mkc.en_rinval",
	13: "mkc.mkey_7_0", 14: "mkc.qpn", 17: localRead, 18: localWrite, 19: remoteRead,
	20: remoteWrite, 21: remoteAtomic, 29: "mkc.free",
}

// umr executes a request, whose body is 48 bytes of control, a key's context, and a table.
func (q *qp) umr(key uint32, body []byte) syndrome {
	if len(body) < 112 {
		return localOperation
	}
	flags, mask, context, table := body[0], be.Uint64(body[8:]), record(body[48:112]), body[112:]
	k := q.a.mkeys[key>>8]
	if k == nil || !k.context.has("mkc.umr_en") {
		return bindError
	}
	free, owner := k.context.has("mkc.free"), k.context.get("mkc.qpn")
	if flags&umrMustBeFree != 0 && !free || flags&umrMustBeInUse != 0 && free ||
		flags&umrOwnerMustMatch != 0 && owner != anyQP && owner != q.number ||
		q.transport() != transportUMR && k.context.get("mkc.pd") != q.context.get("qpc.pd") {
		return bindError
	}

	if size := 16 * int(be.Uint16(body[4:])); size > 0 {
		if flags&umrInline == 0 {
			s, allowed := q.translate(be.Uint32(table[4:]), be.Uint64(table[8:]), uint64(size), localRead)
			if !allowed {
				return localProtection
			}
			table = s.Bytes()
		}
		if len(table) < size {
			return localOperation
		}
		offset := 0
		if flags&umrHasOffset != 0 {
			offset = 16 * (int(be.Uint32(body[16:]))<<16 | int(be.Uint16(body[6:])))
		}
		k.table = append(k.table, make([]byte, max(0, offset+size-len(k.table)))...)
		copy(k.table[offset:], table[:size])
	}
	for bit, name := range umrFields {
		if mask>>bit&1 != 0 {
			k.context.take(context, name)
		}
	}
	return success
}
