package ifaddr

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/goverbs/goverbs/internal/sys"
)

// retryInterval is how soon a Watcher asks again for a list of addresses that it could not have.
const retryInterval = 250 * time.Millisecond

// A Watcher hears the kernel's notices about addresses and interfaces.
type Watcher struct {
	file    *sys.EventFile
	fd      int
	changed func(Test)
	noticed func()
	list    func() ([]assignment, error)

	mu     sync.Mutex
	closed bool
	// unsure is set while a removal may have gone unreported, and retry then leads to another look.
	unsure bool
	retry  *time.Timer
	buf    [1024]byte // The kernel sends each notice alone, and an address's has under 200 bytes. Others are not parsed.
}

// Watch calls changed whenever addresses may have been lost, and noticed after any change to an
// address or an interface, one call at a time.
func Watch(changed func(Test), noticed func()) (*Watcher, error) {
	return watch(changed, noticed, list)
}

func watch(changed func(Test), noticed func(), list func() ([]assignment, error)) (*Watcher, error) {
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_CLOEXEC, unix.NETLINK_ROUTE)
	if err == nil {
		err = unix.Bind(fd, &unix.SockaddrNetlink{Family: unix.AF_NETLINK, Groups: unix.RTMGRP_IPV4_IFADDR | unix.RTMGRP_IPV6_IFADDR | unix.RTMGRP_LINK})
		if err != nil {
			_ = unix.Close(fd)
		}
	}
	if err != nil {
		return nil, fmt.Errorf("watch the machine's addresses over netlink: %w", err)
	}
	w := &Watcher{fd: fd, changed: changed, noticed: noticed, list: list}
	if w.file, err = sys.NewEventFile(fd, "route netlink"); err != nil {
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

// CatchUp returns once every removal so far has been dealt with. The kernel sends its notice before
// a removal has any other effect.
func (w *Watcher) CatchUp() {
	w.mu.Lock()
	defer w.mu.Unlock()
	for !w.closed {
		n, from, err := unix.Recvfrom(w.fd, w.buf[:], unix.MSG_DONTWAIT)
		sender, _ := from.(*unix.SockaddrNetlink)
		switch {
		case errors.Is(err, unix.ENOBUFS): // Notices are dropped, with no further sign, until the queue is empty.
			w.unsure = true
			w.noticed()
		case err != nil:
			if w.unsure {
				w.compare()
			}
			return
		case sender != nil && sender.Pid == 0:
			removed, _, _ := parse(w.buf[:n], unix.RTM_DELADDR)
			for _, a := range removed {
				w.changed(lost(a))
			}
			w.noticed()
		}
	}
}

// compare reports whatever is missing from the list. The churn that drops notices can also keep the
// list from being read, as can a shortage of files.
func (w *Watcher) compare() {
	have, err := w.list()
	if err != nil {
		w.lookAgain()
		return
	}
	w.unsure = false
	w.changed(notAmong(have))
}

// lookAgain needs the lock.
func (w *Watcher) lookAgain() {
	w.unsure = true
	if w.retry == nil {
		w.retry = time.AfterFunc(retryInterval, w.CatchUp)
	} else {
		w.retry.Reset(retryInterval)
	}
}

// Missing is like the function, but if it cannot look now, the Watcher reports what is missing once it can.
func (w *Watcher) Missing() Test {
	have, err := w.list()
	if err == nil {
		return notAmong(have)
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	if !w.closed && !w.unsure {
		w.lookAgain()
	}
	return noneLost
}

// Close waits for any call that is under way, and there is none after it.
func (w *Watcher) Close() error {
	w.mu.Lock()
	w.closed = true
	if w.retry != nil {
		w.retry.Stop()
	}
	w.mu.Unlock()
	return w.file.Close()
}
