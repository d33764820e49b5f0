package main

import (
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

// An inbox keeps receives posted. They take turns among as many slots as there are QPs, so
// messages that are on their way together land apart. A receive's ID is its slot.
type inbox struct {
	post func([]work.Recv) (int, error)
	mr   *uverbs.MR
	// A slot has a datagram's routing header, if any, and then the message.
	slots, header, size int

	// requests holds a batch that starts at any slot.
	requests []work.Recv
	nextSlot int
	// Receives are posted again once batch of them have been used.
	used, batch int
}

func newInbox(o *options, pd *uverbs.PD) (in *inbox, err error) {
	const maxBatch = 32
	// Every QP's next message must find a receive, because UC and UD drop it otherwise.
	in = &inbox{slots: o.qps, size: o.size, batch: min(maxBatch, o.rxDepth-o.qps+1)}
	if o.transport == uverbs.UD {
		in.header = work.GRHSize
	}
	stride := in.header + in.size
	if in.mr, err = pd.Alloc(in.slots*stride, uverbs.MRConfig{}); err != nil {
		return nil, err
	}
	for i := range in.slots + in.batch {
		slot := i % in.slots
		in.requests = append(in.requests, work.Recv{ID: uint64(slot), SGL: []work.SGE{in.mr.Slice(slot*stride, stride)}})
	}
	return in, nil
}

// open fills a queue of the given depth, through which all later receives go too.
func (in *inbox) open(post func([]work.Recv) (int, error), depth int) (err error) {
	in.post = post
	for left := depth; left > 0 && err == nil; left -= in.batch {
		err = in.refill(min(left, in.batch))
	}
	return err
}

func (in *inbox) refill(n int) error {
	_, err := in.post(in.requests[in.nextSlot:][:n])
	in.nextSlot, in.used = (in.nextSlot+n)%in.slots, 0
	return err
}

// take accounts for a completed receive, and returns where in the region its message lies.
func (in *inbox) take(c *work.Completion) (offset, length int, err error) {
	if in.used++; in.used == in.batch {
		err = in.refill(in.batch)
	}
	return int(c.ID)*(in.header+in.size) + in.header, int(c.Length) - in.header, err
}
