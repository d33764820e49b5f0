package ifaddr

import (
	"context"
	"errors"
	"fmt"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/goverbs/goverbs/internal/sys"
)

// A Watcher hears the kernel's notices of removed addresses.
type Watcher struct {
	file    *sys.EventFile
	fd      int
	changed func(Test)

	mu     sync.Mutex
	closed bool
	buf    [1024]byte // The kernel sends each notice alone, and one has under 200 bytes.
}

// Watch calls changed whenever addresses may have been lost, one call at a time.
func Watch(changed func(Test)) (*Watcher, error) {
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_CLOEXEC, unix.NETLINK_ROUTE)
	if err == nil {
		err = unix.Bind(fd, &unix.SockaddrNetlink{Family: unix.AF_NETLINK, Groups: unix.RTMGRP_IPV4_IFADDR | unix.RTMGRP_IPV6_IFADDR})
		if err != nil {
			_ = unix.Close(fd)
		}
	}
	if err != nil {
		return nil, fmt.Errorf("watch the machine's addresses over netlink: %w", err)
	}
	w := &Watcher{fd: fd, changed: changed}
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
	for dropped := false; !w.closed; {
		n, from, err := unix.Recvfrom(w.fd, w.buf[:], unix.MSG_DONTWAIT)
		sender, _ := from.(*unix.SockaddrNetlink)
		switch {
		case errors.Is(err, unix.ENOBUFS): // Notices are dropped, with no further sign, until the queue is empty.
			dropped = true
		case err != nil:
			if dropped {
				w.changed(Missing())
			}
			return
		case sender != nil && sender.Pid == 0:
			removed, _, _ := parse(w.buf[:n], unix.RTM_DELADDR)
			for _, a := range removed {
				w.changed(lost(a))
			}
		}
	}
}

// Close waits for any call that is under way, and there is none after it.
func (w *Watcher) Close() error {
	w.mu.Lock()
	w.closed = true
	w.mu.Unlock()
	return w.file.Close()
}
