package efa

const unknownAH = 0xffff

// ah is an address handle. Equal ones share a number, which completions give for the sender.
type ah struct {
	peer  gid
	pd    uint16
	users int
}

func (a *adapter) findAH(peer gid, pd uint16) uint16 {
	for n, h := range a.ahs {
		if h != nil && h.peer == peer && h.pd == pd {
			return uint16(n)
		}
	}
	return unknownAH
}

func (a *adapter) createAH(peer gid, pd uint16) (uint16, status) {
	if a.fabric.adapters[peer] == nil {
		return 0, badParameter
	}
	if n := a.findAH(peer, pd); n != unknownAH {
		a.ahs[n].users++
		return n, ok
	}
	n, result := a.ahs.add(&ah{peer, pd, 1}, maxAHs)
	return uint16(n), result
}

func (a *adapter) destroyAH(n uint32) status {
	if h := a.ahs.get(n); h != nil && h.users > 1 {
		h.users--
		return ok
	}
	return a.ahs.remove(n)
}
