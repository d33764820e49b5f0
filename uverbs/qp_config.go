package uverbs

import (
	"cmp"
	"errors"
	"fmt"
	"sort"
	"syscall"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/command"
	"github.com/goverbs/goverbs/internal/errs"
	"github.com/goverbs/goverbs/internal/provider"
	"github.com/goverbs/goverbs/uverbs/work"
)

// QPConfig describes a queue pair. Only SendCQ is required. Each size may be Max.
type QPConfig struct {
	Transport Transport
	// SendCQ and RecvCQ get the completions. RecvCQ is SendCQ if nil.
	SendCQ, RecvCQ *CQ
	// SRQ supplies the QP's receives, in place of a queue of its own.
	SRQ *SRQ
	// Tag comes back in each of the QP's completions. Unlike the QP's number, it is never reused
	// unless the application reuses it, so it tells connections apart on a shared CQ.
	Tag uint64

	// SendDepth and RecvDepth are how many requests each queue holds, 64 if zero.
	SendDepth, RecvDepth int
	// MaxSendSGE and MaxRecvSGE are the most SGEs that a request may have, 1 if zero.
	MaxSendSGE, MaxRecvSGE int
	// MaxInline is the most inline data that a request may carry.
	MaxInline int

	// InitiatorDepth is how many reads and atomics this side will have in flight; more wait in the
	// send queue. Zero means none at all, so that the peer reserves nothing. It is a ceiling, which
	// connecting may lower: see [QP.ReadDepths].
	InitiatorDepth int
	// ResponderResources caps how many of the peer's reads and atomics this side will serve. Zero means
	// as many as the peer asks for, and None means none. Soft-iWARP ignores the cap when it accepts.
	ResponderResources int

	// Port is the local port. Zero means the port of Source, or else the first active port.
	Port int
	// PKeyIndex selects the partition, from the port's P_Key table.
	PKeyIndex int
	// Source is the GID that Endpoint and Connect use. If it is zero, Connect takes the GID that
	// routes to the peer. If Endpoint is called first, it knows no peer and takes SelectGID's choice
	// for the port. Connect then gives ErrNoGID if the peer turns out to be in another network.
	Source GID
	// MTU caps the path MTU that Endpoint offers. Zero means the port's active MTU.
	MTU MTU
	// QKey is the key that datagrams for a UD or SRD QP must carry.
	QKey work.QKey
}

const defaultQPDepth = 64

// QPLimits holds the largest value for each size in a QPConfig, if the other sizes stay as given.
type QPLimits struct {
	SendDepth, RecvDepth   int
	MaxSendSGE, MaxRecvSGE int
	MaxInline              int
}

// QPLimits returns the limits for a QP with this transport and these sizes; config needs no CQs.
// No driver reports its inline limit, so that is found by creating QPs, and then remembered.
func (d *Device) QPLimits(config QPConfig) (QPLimits, error) {
	return query(d, "find the QP limits of", func() (QPLimits, error) {
		t, err := d.transport(config.Transport)
		if err != nil {
			return QPLimits{}, err
		}
		want, err := d.sizeQP(t.Type, &config)
		if err != nil {
			return QPLimits{}, err
		}
		limits := d.provider.QPLimits(t.Type, want)
		inline, err := d.inlineLimit(t.Type, want)
		return QPLimits{count(limits.MaxSendWR), count(limits.MaxRecvWR), count(limits.MaxSendSGE), count(limits.MaxRecvSGE), inline}, explainQuota(err, "hca_object")
	})
}

// sizeQP resolves a config's sizes. Each may lower the limits of those after it, and the depths come last.
func (d *Device) sizeQP(qpType uint8, c *QPConfig) (want abi.QPCap, err error) {
	if c.SRQ != nil && (c.RecvDepth != 0 || c.MaxRecvSGE != 0) {
		return want, errs.Invalid("RecvDepth and MaxRecvSGE must be zero for a QP that has an SRQ")
	}
	size := func(into *uint32, field string, value, usual int, limit uint32) {
		n, sizeErr := capacity(field, value, usual, count(limit))
		*into, err = uint32(n), cmp.Or(err, sizeErr)
	}
	limits := d.provider.QPLimits(qpType, want)
	size(&want.MaxSendSGE, "MaxSendSGE", c.MaxSendSGE, 1, limits.MaxSendSGE)
	if c.SRQ == nil {
		size(&want.MaxRecvSGE, "MaxRecvSGE", c.MaxRecvSGE, 1, limits.MaxRecvSGE)
	}
	if err != nil {
		return want, err
	}
	inline := c.MaxInline
	if inline < 0 || inline > inlineCeiling { // Max, or certainly wrong. A plausible size is simply tried.
		limit, err := d.inlineLimit(qpType, want)
		if err != nil {
			return want, err
		}
		if inline, err = capacity("MaxInline", inline, 0, limit); err != nil {
			return want, err
		}
	}
	want.MaxInlineData = uint32(inline)
	limits = d.provider.QPLimits(qpType, want)
	size(&want.MaxSendWR, "SendDepth", c.SendDepth, defaultQPDepth, limits.MaxSendWR)
	if c.SRQ == nil {
		size(&want.MaxRecvWR, "RecvDepth", c.RecvDepth, defaultQPDepth, limits.MaxRecvWR)
	}
	return want, err
}

// explainCreate turns a refusal into a LimitError if the inline size is the cause.
func (d *Device) explainCreate(err error, qpType uint8, want abi.QPCap) error {
	if errors.Is(err, syscall.EINVAL) && want.MaxInlineData > 0 {
		if limit, probeErr := d.inlineLimit(qpType, want); probeErr == nil && int(want.MaxInlineData) > limit {
			return &LimitError{"MaxInline", int(want.MaxInlineData), limit}
		}
	}
	if errors.Is(err, syscall.ENOMEM) {
		err = fmt.Errorf("queues for %d sends and %d receives: %w", want.MaxSendWR, want.MaxRecvWR, err)
	}
	return explainMemlock(err, 0)
}

// inlineCeiling is above any device's inline limit.
const inlineCeiling = 1 << 16

// inlineKey is what a device's inline limit may depend on.
type inlineKey struct {
	qpType    uint8
	depth, sg uint32
}

// inlineLimit returns the most inline data that a QP with these other sizes can have.
func (d *Device) inlineLimit(qpType uint8, want abi.QPCap) (int, error) {
	key := inlineKey{qpType, max(want.MaxSendWR, 1), want.MaxSendSGE}
	if limit, ok := d.maxInline.Load(key); ok {
		return limit.(int), nil
	}
	limit, err := d.probeInline(key)
	if err != nil {
		return 0, fmt.Errorf("find the inline limit: %w", explainMemlock(err, 0))
	}
	d.maxInline.Store(key, limit)
	return limit, nil
}

func (d *Device) probeInline(key inlineKey) (limit int, err error) {
	pd, err := d.provider.NewPD()
	if err != nil {
		return 0, err
	}
	defer func() { err = provider.Abandon(pd, err) }()
	cq, err := d.provider.NewCQ(command.CQSpec{Depth: 1})
	if err != nil {
		return 0, err
	}
	defer func() { err = provider.Abandon(cq, err) }()
	return searchLimit(inlineCeiling, func(size int) (bool, error) {
		qp, err := d.provider.NewQP(provider.QPSpec{PD: pd, SendCQ: cq, RecvCQ: cq, Command: command.QPSpec{
			Type: key.qpType, PD: pd.Handle(), SendCQ: cq.Handle(), RecvCQ: cq.Handle(),
			Cap: abi.QPCap{MaxSendWR: key.depth, MaxSendSGE: key.sg, MaxRecvWR: 1, MaxRecvSGE: 1, MaxInlineData: uint32(size)},
		}})
		switch {
		case errors.Is(err, syscall.EINVAL) && size > 0:
			return false, nil
		case err != nil:
			return false, err
		}
		return int(qp.Cap().MaxInlineData) >= size, provider.Abandon(qp, nil) // Some drivers clip instead of refusing.
	})
}

// searchLimit returns the largest size up to ceiling that fits.
func searchLimit(ceiling int, fits func(size int) (bool, error)) (limit int, err error) {
	tooLarge := sort.Search(ceiling+1, func(size int) (over bool) {
		ok := false
		if err == nil {
			ok, err = fits(size)
		}
		return !ok
	})
	return max(tooLarge-1, 0), err
}
