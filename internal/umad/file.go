// Package umad makes the system calls on /dev/infiniband/umadN.
package umad

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"syscall"
	"time"
	"unsafe"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/errs"
)

const (
	headerSize = int(unsafe.Sizeof(abi.UserMADHdr{}))
	// datagramSize has room for Omni-Path's datagrams too: the kernel would
	// keep one that does not fit at the head of the queue.
	datagramSize = 2048
)

// checkInterval is how long Read waits before it checks the device, which takes
// commands to an adapter's firmware.
const checkInterval = 2 * time.Second

var errRemoved = fmt.Errorf("%w: %w", errs.ErrRemoved, syscall.ENODEV)

// A File is an open umad device. It is safe for concurrent use.
type File struct {
	file *os.File
	raw  syscall.RawConn
	// buffer holds the read buffer. Whoever takes it owns the read deadline and fatal.
	buffer chan []byte
	// fatal is the result of the last check.
	fatal error
}

// Open opens a device. Nothing can be read or written until the first Register,
// which also selects the form of header that this package uses.
func Open(path string) (*File, error) {
	file, err := os.OpenFile(path, os.O_RDWR|nonblock, 0)
	if err != nil {
		return nil, err
	}
	raw, err := file.SyscallConn()
	if err == nil {
		err = file.SetReadDeadline(time.Time{}) // Fails unless the poller took the file.
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("poll %s: %w", path, err), file.Close())
	}
	f := &File{file: file, raw: raw, buffer: make(chan []byte, 1)}
	f.buffer <- make([]byte, headerSize+datagramSize)
	return f, nil
}

// Close wakes every Read. It may be called twice.
func (f *File) Close() error {
	if err := f.file.Close(); !errors.Is(err, os.ErrClosed) {
		return err
	}
	return nil
}

// control runs a system call that does not wait for the file to be ready.
func (f *File) control(call func(fd uintptr) error) error {
	var err error
	if f.raw.Control(func(fd uintptr) { err = call(fd) }) != nil {
		return errs.ErrClosed
	}
	// The kernel gives these once the device has been removed.
	if errors.Is(err, syscall.EIO) || errors.Is(err, syscall.EPIPE) {
		return errRemoved
	}
	return err
}

// Register registers an agent and returns its ID.
func (f *File) Register(req abi.UserMADRegReq2) (uint32, error) {
	err := f.control(func(fd uintptr) error { return register(fd, &req) })
	return req.ID, err
}

// Write sends one message.
func (f *File) Write(hdr abi.UserMADHdr, data []byte) error {
	b := append(append(make([]byte, 0, headerSize+len(data)), abi.Bytes(&hdr)...), data...)
	return f.control(func(fd uintptr) error { return write(fd, b) })
}

// Read waits for one message, of any length. The kernel has reassembled it
// already, and will neither drop it nor give the next until it has been read
// whole. So a limit is the caller's to apply. After each checkInterval with no
// message, Read calls check, and returns its error if it has one.
func (f *File) Read(ctx context.Context, check func() error) (hdr abi.UserMADHdr, data []byte, err error) {
	if err := ctx.Err(); err != nil {
		return hdr, nil, err
	}
	var buf []byte
	select {
	case buf = <-f.buffer:
		defer func(buf []byte) { f.buffer <- buf }(buf)
	case <-ctx.Done():
		return hdr, nil, ctx.Err()
	}
	// Setting a deadline fails only after Close, which wakes the reader anyway.
	// One that a cancellation sets too late costs the next reader an early check.
	extend := func() {
		if f.fatal == nil { // Otherwise it stays expired, so that each reader fails at once.
			_ = f.file.SetReadDeadline(time.Now().Add(checkInterval))
		}
	}
	extend()
	defer context.AfterFunc(ctx, func() { _ = f.file.SetReadDeadline(time.Unix(1, 0)) })()

	for {
		n, err := f.file.Read(buf)
		copy(abi.Bytes(&hdr), buf)
		switch {
		case errors.Is(err, syscall.ENOSPC) && int(hdr.Length) > len(buf):
			buf = make([]byte, hdr.Length) // The kernel has kept the message.
		case errors.Is(err, os.ErrDeadlineExceeded):
			if ctx.Err() == nil {
				f.fatal = check()
				extend()
			}
			if err := cmp.Or(ctx.Err(), f.fatal); err != nil {
				return hdr, nil, err
			}
		case errors.Is(err, os.ErrClosed):
			return hdr, nil, errs.ErrClosed
		// A removed device reads as EIO and polls as EPOLLERR, for which the runtime has no errno.
		case errors.Is(err, syscall.EIO), err != nil && !errors.As(err, new(syscall.Errno)):
			return hdr, nil, errRemoved
		case err != nil:
			return hdr, nil, err
		case n < headerSize:
			return hdr, nil, fmt.Errorf("read %d bytes, less than a header", n)
		case len(buf) > headerSize+datagramSize:
			return hdr, buf[headerSize:n], nil
		default:
			return hdr, append([]byte(nil), buf[headerSize:n]...), nil
		}
	}
}
