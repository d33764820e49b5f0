package rsocket

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"sync"
	"syscall"
	"time"

	"github.com/goverbs/goverbs/internal/linkloss"
	"github.com/goverbs/goverbs/rdmacm"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

// A call that has to wait parks on the CQ itself, so that the runtime wakes the very goroutine that
// wants the data. That goroutine is the leader, and handles the completions of both directions. Other
// waiters are followers, and one of them leads when the leader returns. Nobody else polls while there
// is a leader, so completions are handled in order.
//
// If nobody has led for a while, a timer's goroutine does, so that the peer still gets its credits and
// failures are noticed. That goroutine stops leading as soon as it has a follower.
//
// The caller of each method here holds c.mu, except for pollInBackground.

// backgroundPollDelay is how long the CQ may go with no leader.
const backgroundPollDelay = 20 * time.Millisecond

type poller struct {
	leading   bool
	followers int
	polled    sync.Cond
	// waitContext serves every wait until one has to be interrupted, because a new one allocates.
	waitContext context.Context
	interrupt   context.CancelFunc
	batch       [batchSize]work.Completion

	pollTimer *time.Timer
	pollDue   bool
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
	c.schedulePoll()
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
	c.directionFree.Broadcast()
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

// peerGone reports whether the connection has failed or the peer has closed it.
func (c *stream) peerGone() bool { return c.broken != nil || c.peerClosed }

func (c *stream) schedulePoll() {
	if !c.pollDue && !c.closed && !c.peerGone() {
		c.pollDue = true
		c.pollTimer.Reset(backgroundPollDelay)
	}
}

func (c *stream) pollInBackground() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.pollDue = false
	if c.confirmDelivery(); c.leading {
		return // The leader schedules another poll when it leaves.
	}
	for c.followers == 0 && !c.closed && !c.peerGone() {
		c.lead()
	}
	c.schedulePoll()
}

func (c *stream) handle(completions []work.Completion) {
	for i := range completions {
		switch done := &completions[i]; {
		case done.Status != work.Success:
			if done.ID&recvID == 0 {
				c.sendFailed(done.ID)
			}
			c.requestFailed(done.Status)
		case done.ID&recvID == 0:
			c.sent(done)
		case !c.violated:
			c.alive.peerSeen, c.sendBlocked = true, false
			if err := c.receive(done); err != nil {
				c.violated = true
				c.fail(err)
			}
		}
	}
	if !c.peerGone() {
		if err := c.q.postRecvs(); err != nil {
			c.fail(err)
		}
	}
	c.sendControl()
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
// shows that, and it may already have a later message's entry. If that entry is complete it is taken
// now, and otherwise when its own message comes.
func (c *stream) takeBuffer(written int) error {
	seen := c.q.entry(c.out.nextEntry)
	switch written {
	case 0:
		return nil
	case unknownLength:
		if isComplete, err := c.out.isComplete(seen); !isComplete {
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

// requestFailed ends the connection.
func (c *stream) requestFailed(status work.Status) {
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
	c.broken = c.diagnose(cause)
	c.wake()
}

// diagnose returns why a connection has failed, given the first error. A QP that loses its device, its
// link or its address fails just as if the peer had gone. The connection manager's reason can come
// after the QP's failure, so c.cm must have been closed.
func (c *stream) diagnose(err error) error {
	if errors.Is(err, uverbs.ErrState) {
		err = errReset
	}
	errno := syscall.ECONNRESET
	switch cmErr := c.cm.Err(); {
	case linkloss.Is(cmErr) && !errors.Is(cmErr, uverbs.ErrPortDown): // That one gets an errno below.
		return cmErr
	case errors.Is(cmErr, rdmacm.ErrDisconnected):
		return err
	case errors.Is(err, syscall.ETIMEDOUT):
		errno = syscall.ETIMEDOUT
	case !errors.Is(err, errno):
		return err
	}
	loss := inKernel(context.Background(), func() error {
		local := c.cm.Local.IP
		if port, _ := c.q.dev.Port(c.cm.Port); port.LinkLayer != uverbs.Ethernet {
			local = netip.Addr{} // An InfiniBand path does not need the address.
		}
		return linkloss.Cause(c.queryPort, local)
	})
	if errors.Is(loss, uverbs.ErrPortDown) {
		return fmt.Errorf("%w (%w)", loss, errno)
	}
	return cmp.Or(loss, err)
}

func (c *stream) queryPort() error {
	port, err := c.q.dev.Port(c.cm.Port)
	return cmp.Or(err, linkloss.PortError(c.q.dev.Name(), c.cm.Port, uint8(port.State)))
}
