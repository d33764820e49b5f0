package uverbs

import (
	"cmp"
	"fmt"
	"sync"

	"github.com/goverbs/goverbs/internal/command"
	"github.com/goverbs/goverbs/internal/errs"
	"github.com/goverbs/goverbs/internal/provider"
	"github.com/goverbs/goverbs/uverbs/work"
)

// SRQConfig describes a shared receive queue.
type SRQConfig struct {
	// Depth is how many receives it holds, 128 if zero.
	Depth int
	// MaxSGE is the most pieces that a receive may have, 1 if zero.
	MaxSGE int
}

const defaultSRQDepth = 128

// SRQ is a shared receive queue: one pool of receives for many QPs.
type SRQ struct {
	mu       sync.Mutex
	provider provider.SRQ
	closed   error
	config   SRQConfig
	full     error
	// qpsByCQ holds the QPs that use the SRQ, for each CQ that was made with no Depth.
	qpsByCQ map[*CQ]map[*QP]bool
	obj     object
}

// NewSRQ creates a shared receive queue.
func (pd *PD) NewSRQ(config SRQConfig) (*SRQ, error) {
	srq := &SRQ{qpsByCQ: map[*CQ]map[*QP]bool{}}
	return createIn(pd, "create an SRQ in", &srq.obj, srq, kindSRQ, func(d *Device) error {
		if d.attr.MaxSRQs == 0 {
			return errs.Unsupported("the device has no shared receive queues")
		}
		depth, depthErr := capacity("Depth", config.Depth, defaultSRQDepth, d.attr.MaxSRQDepth)
		maxSGE, err := capacity("MaxSGE", config.MaxSGE, 1, d.attr.MaxSRQSGE)
		if err = cmp.Or(depthErr, err); err != nil {
			return err
		}
		srq.provider, err = d.provider.NewSRQ(command.SRQSpec{UserHandle: srq.obj.id, PD: pd.provider.Handle(), Depth: uint32(depth), MaxSGE: uint32(maxSGE)}, srq.makeRoom)
		if err != nil {
			return explainMemlock(err, 0)
		}
		srq.config.Depth, srq.config.MaxSGE = srq.provider.Cap()
		srq.full = &queueFullError{"post a receive on", srq, "Depth", srq.config.Depth}
		return nil
	})
}

// Config returns what was granted, which may be more than was asked for.
func (srq *SRQ) Config() SRQConfig { return orZero(srq).config }

// PostRecv is like [QP.PostRecv].
func (srq *SRQ) PostRecv(requests []work.Recv) (int, error) {
	if !srq.ok() {
		return 0, errNotCreated
	}
	srq.mu.Lock()
	if err := srq.closed; err != nil {
		srq.mu.Unlock()
		return 0, fail("post a receive on", srq, err)
	}
	n := srq.provider.PostRecv(provider.Borrow(requests))
	srq.mu.Unlock()
	if n < len(requests) {
		return n, refusedRecv(srq, &requests[n], srq.config.MaxSGE, srq.full)
	}
	return n, nil
}

// SetLimit asks for one EventSRQLimit when a message leaves fewer than limit receives in the queue.
// Zero withdraws the request.
func (srq *SRQ) SetLimit(limit int) error {
	return orZero(srq).obj.control("set the limit of", func() error {
		if err := bounded("the SRQ limit", limit, min(srq.config.Depth, srq.obj.dev.attr.MaxSRQDepth)); err != nil {
			return err
		}
		return srq.provider.SetLimit(uint32(limit))
	})
}

// Limit returns the limit that is set, which goes back to zero when its event is raised, except on Soft-iWARP.
func (srq *SRQ) Limit() (limit int, err error) {
	err = orZero(srq).obj.control("query", func() error {
		n, err := srq.provider.Limit()
		limit = count(n)
		return err
	})
	return limit, err
}

func (srq *SRQ) ok() bool { return srq != nil && srq.obj.dev != nil }

func (srq *SRQ) String() string { return fmt.Sprintf("SRQ %d", orZero(srq).obj.id) }

// Close destroys the SRQ, once its QPs have been closed. Receives still in it get no completions.
func (srq *SRQ) Close() error { return orZero(srq).obj.close() }

func (srq *SRQ) destroy(end teardown) error {
	srq.mu.Lock()
	defer srq.mu.Unlock()
	err := srq.provider.Destroy()
	if !end.survives(err) {
		srq.closed = end.cause
		srq.provider.Release()
	}
	return err
}
