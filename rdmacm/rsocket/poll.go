package rsocket

import (
	"context"
	"fmt"
	"sync"
	"syscall"
	"time"

	"github.com/goverbs/goverbs/uverbs/work"
)

// A call that has to wait parks on the CQ itself, so that the poller wakes the very goroutine that
// wants the data. That goroutine is the leader, and handles every completion, whichever direction
// it serves. Others that wait meanwhile follow it, and one of them leads when it has done. Nobody
// else polls while there is a leader, so completions are handled in order.
//
// If nobody has led for a while, a watcher does, so that the peer still gets its credits and its
// faults are noticed. The watcher gives way as soon as it has a follower.
//
// The methods here are called with the lock held, apart from the timers' own.

// watchDelay is how long the CQ goes with no leader.
const watchDelay = 20 * time.Millisecond

type poller struct {
	leading   bool
	followers int
	polled    sync.Cond
	// waitContext serves every wait until one has to be interrupted, because a new one allocates.
	waitContext context.Context
	interrupt   context.CancelFunc
	batch       [batchSize]work.Completion

	watchTimer *time.Timer
	watchDue   bool
}

// wait releases the lock until something may have changed.
func (c *stream) wait() {
	if c.leading {
		c.followers++
		c.polled.Wait()
		c.followers--
		return
	}
	c.lead()
	c.scheduleWatch()
}

func (c *stream) lead() {
	if c.waitContext == nil {
		c.waitContext, c.interrupt = context.WithCancel(context.Background())
	}
	ctx := c.waitContext
	c.leading = true
	c.mu.Unlock()
	n, err := c.q.cq.Wait(ctx, c.batch[:])
	c.mu.Lock()
	c.leading = false
	if err != nil && ctx.Err() == nil {
		c.fail(err)
	}
	c.handle(c.batch[:n])
	c.polled.Broadcast()
}

// wake makes every waiter look again, after a change that did not come from the CQ.
func (c *stream) wake() {
	if c.leading && c.waitContext != nil {
		c.interrupt()
		c.waitContext = nil
	}
	c.turnFree.Broadcast()
}

// poll handles what the CQ holds, unless a leader will. A peer that keeps filling it cannot keep the lock.
func (c *stream) poll() {
	for left := c.q.capacity; left > 0 && !c.leading; left -= batchSize {
		n, err := c.q.cq.Poll(c.batch[:])
		if err != nil {
			c.fail(err)
		}
		if n == 0 {
			return
		}
		c.handle(c.batch[:n])
	}
}

// over reports whether there is no more data to send to the peer, and nothing more to hear from it.
func (c *stream) over() bool { return c.broken != nil || c.peerClosed }

func (c *stream) scheduleWatch() {
	if !c.watchDue && !c.closed && !c.over() {
		c.watchDue = true
		c.watchTimer.Reset(watchDelay)
	}
}

func (c *stream) watch() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.watchDue = false
	if c.confirm(); c.leading {
		return // The leader schedules another watch when it leaves.
	}
	for c.followers == 0 && !c.closed && !c.over() {
		c.lead()
	}
	c.scheduleWatch()
}

func (c *stream) handle(completions []work.Completion) {
	for i := range completions {
		switch done := &completions[i]; {
		case done.Status != work.Success:
			if done.ID&recvID == 0 {
				c.unsent(done.ID)
			}
			c.failed(done.Status)
		case done.ID&recvID == 0:
			c.sent(done)
		case !c.violated:
			c.alive.heard, c.muted = true, false
			if err := c.receive(done); err != nil {
				c.violated = true
				c.fail(err)
			}
		}
	}
	if !c.over() {
		if err := c.q.postRecvs(); err != nil {
			c.fail(err)
		}
	}
	c.settle()
}

func (c *stream) receive(done *work.Completion) error {
	m, written, err := c.q.received(done)
	switch {
	case err != nil:
		return err
	case m.kind() == kindData:
		if written != unknownLength && written != m.value() {
			return violation("it wrote %d bytes and claimed %d", written, m.value())
		}
		return c.in.arrive(m.value())
	case m.kind() == kindCredit:
		if err := c.out.credit(m); err != nil {
			return err
		}
		return c.takeBuffer(written)
	case m == messageDisconnect:
		c.in.ended, c.peerClosed = true, true
	case m == messageShutdown:
		c.in.ended = true
	case m != messageKeepAlive:
		return violation("it sent the unknown message %#08x", uint32(m))
	}
	return nil
}

// takeBuffer takes the buffer that came with a credit message, if one did. On iWARP only the list
// can tell, and it may already show a later message's entry. That is as good if it is whole, and
// otherwise its own message will find it so.
func (c *stream) takeBuffer(written int) error {
	seen := c.q.entry(c.out.nextEntry)
	switch written {
	case 0:
		return nil
	case unknownLength:
		if whole, err := c.out.whole(seen); !whole {
			return err
		}
	case extentSize: // The completion came after the whole write.
	default:
		return violation("it wrote %d bytes to the list of buffers, not %d", written, extentSize)
	}
	c.q.clearBefore(c.out.nextEntry)
	return c.out.add(littleEndian.extent(seen))
}

var errReset = fmt.Errorf("the peer went away without closing, or reached outside its buffers: %w", syscall.ECONNRESET)

// failed ends the connection for a request that failed.
func (c *stream) failed(status work.Status) {
	if c.broken != nil {
		return
	}
	switch status {
	case work.Flushed:
		c.fail(errReset)
	case work.RetriesExceeded, work.RNRRetriesExceeded, work.ResponseTimeout:
		c.fail(fmt.Errorf("the peer stopped answering (%w): %w", status, syscall.ETIMEDOUT))
	case work.RemoteAccess:
		c.fail(violation("it refused a write to memory that it had offered"))
	case work.LocalLength:
		c.fail(violation("it sent more bytes than a message has"))
	default:
		c.fail(fmt.Errorf("a request failed (%w): %w", status, syscall.ECONNRESET))
	}
}

// fail ends the connection, and cuts the peer off. What has arrived can still be read.
func (c *stream) fail(cause error) {
	if c.broken != nil {
		return
	}
	_ = c.cm.Close() // Its error would add nothing to the cause.
	// The QP stops before the connection manager says why, but by now it has.
	c.broken = c.blame(cause)
	c.wake()
}
