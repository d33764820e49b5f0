package siw

import (
	"math/rand/v2"
	"os"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/goverbs/goverbs/internal/provider"
	"github.com/goverbs/goverbs/uverbs/work"
)

// In Linux 6.1 and 6.12, siw_qp_prepare_tx lends TCP the pages of a long unsignalled send or write, so they
// would still be in use after a later request had completed. Such a request is therefore signalled,
// under an alias for its ID, and Poll drops its completion unless it has failed.

var (
	pageSize = uint64(os.Getpagesize())
	// aliasPrefix is the high bits of every alias. The rest are an index into its QP's IDs.
	aliasPrefix = rand.Uint64() &^ aliasIndex
)

const (
	// aliasLaps bounds how many rings' worth can be posted before a failure is polled: one that
	// is flushed, one after it, and the request in progress.
	aliasLaps  = 4
	aliasIndex = aliasLaps*maxSendDepth - 1
	// maxSendDepth is the driver's limit.
	maxSendDepth = 1 << 15
)

func needsAlias(s *work.Send) bool {
	return s.Flags&work.Unsignaled != 0 && s.Op != work.Read && provider.Length(s.SGL) >= pageSize
}

func isAlias(id uint64) bool { return id&^aliasIndex == aliasPrefix }

// aliases holds the IDs that one QP's aliases stand for.
type aliases struct {
	qp  work.QPN
	ids []atomic.Uint64
}

// hide returns the alias for the request at an index of the ring.
func (a *aliases) hide(index uint32, id uint64) uint64 {
	at := uint64(index) % uint64(len(a.ids))
	a.ids[at].Store(id)
	return aliasPrefix | at
}

// senders lists the aliases of a CQ's QPs, oldest first.
type senders struct {
	mu  sync.Mutex
	all []*aliases
}

func (s *senders) add(a *aliases) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.all = append(s.all, a)
}

func (s *senders) remove(a *aliases) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.all = slices.DeleteFunc(s.all, func(other *aliases) bool { return other == a })
}

// reveal returns a request's own ID.
func (s *senders) reveal(qp work.QPN, id uint64) uint64 {
	if !isAlias(id) {
		return id
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, a := range s.all {
		if at := id & aliasIndex; a.qp == qp && at < uint64(len(a.ids)) {
			return a.ids[at].Load()
		}
	}
	return id
}
