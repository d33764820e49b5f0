package ifaddr

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/goverbs/goverbs/internal/netlink"
	"github.com/goverbs/goverbs/internal/sys"
)

// retryInterval is how long a Watcher waits after it has failed to list the addresses.
const retryInterval = 250 * time.Millisecond

// A Watcher receives the kernel's notifications about addresses and interfaces.
type Watcher struct {
	conn     *netlink.Conn
	file     *sys.EventFile // owns the socket
	changed  func(Test)
	notified func()
	list     func() ([]assignment, error)

	mu     sync.Mutex
	closed bool
	// stale is set while a removal may have gone unreported, and retry then lists the addresses again.
	stale bool
	retry *time.Timer
}

// Watch calls changed whenever addresses may have been lost, and notified after any change to an
// address or an interface, one call at a time.
func Watch(changed func(Test), notified func()) (*Watcher, error) {
	return watch(changed, notified, list)
}

func watch(changed func(Test), notified func(), list func() ([]assignment, error)) (*Watcher, error) {
	conn, err := netlink.Dial(netlink.Route)
	if err == nil {
		err = unix.Bind(conn.FD, &unix.SockaddrNetlink{Family: unix.AF_NETLINK, Groups: unix.RTMGRP_IPV4_IFADDR | unix.RTMGRP_IPV6_IFADDR | unix.RTMGRP_LINK})
		if err != nil {
			_ = conn.Close()
		}
	}
	if err != nil {
		return nil, fmt.Errorf("watch the machine's addresses over netlink: %w", err)
	}
	w := &Watcher{conn: conn, changed: changed, notified: notified, list: list}
	if w.file, err = sys.NewEventFile(conn.FD, "route netlink"); err != nil {
		return nil, err
	}
	go func() {
		_ = w.file.Wait(context.Background(), func(uintptr) bool { // It returns when the file is closed.
			w.CatchUp()
			return false
		})
	}()
	return w, nil
}

// CatchUp returns once every removal so far has been reported. The kernel sends its notification before
// a removal has any other effect.
func (w *Watcher) CatchUp() {
	w.mu.Lock()
	defer w.mu.Unlock()
	for !w.closed && (w.stale || w.pending()) {
		datagram, err := w.conn.Receive()
		switch {
		case errors.Is(err, unix.ENOBUFS): // The kernel now drops notifications, with no further error, until the queue is empty.
			w.stale = true
		case err != nil && !errors.Is(err, unix.EMSGSIZE): // Only an interface's notification can be that long.
			if w.stale {
				w.resync()
			}
			return
		}
		messages, _ := netlink.Parse(datagram)
		removed, _ := parse(messages, unix.RTM_DELADDR)
		for _, a := range removed {
			w.changed(lost(a))
		}
		w.notified()
	}
}

// pending reports whether the socket has a notification or an error. It is much cheaper than a
// Receive that finds nothing, and every step of a handshake calls CatchUp.
func (w *Watcher) pending() bool {
	poll, now := unix.PollFd{Fd: int32(w.conn.FD), Events: unix.POLLIN}, unix.Timespec{}
	n, _, _ := unix.RawSyscall6(unix.SYS_PPOLL, uintptr(unsafe.Pointer(&poll)), 1, uintptr(unsafe.Pointer(&now)), 0, 0, 0)
	return n != 0
}

// resync lists the addresses and reports those that are missing. Listing can fail under the same
// churn that drops notifications, or for a shortage of files.
func (w *Watcher) resync() {
	have, err := w.list()
	if err != nil {
		w.scheduleResync()
		return
	}
	w.stale = false
	w.changed(notAmong(have))
}

// scheduleResync arms the retry timer. The caller holds w.mu.
func (w *Watcher) scheduleResync() {
	w.stale = true
	if w.retry == nil {
		w.retry = time.AfterFunc(retryInterval, w.CatchUp)
	} else {
		w.retry.Reset(retryInterval)
	}
}

// Missing is like the function of that name. If listing fails, the Watcher reports the missing addresses later.
func (w *Watcher) Missing() Test {
	have, err := w.list()
	if err == nil {
		return notAmong(have)
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	if !w.closed && !w.stale {
		w.scheduleResync()
	}
	return noneLost
}

// Close waits for a running callback to return. None is called afterwards.
func (w *Watcher) Close() error {
	w.mu.Lock()
	w.closed = true
	if w.retry != nil {
		w.retry.Stop()
	}
	w.mu.Unlock()
	return w.file.Close()
}
