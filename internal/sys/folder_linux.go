package sys

import (
	"errors"
	"io/fs"
	"path"

	"golang.org/x/sys/unix"
)

// ReadTable reads one of sysfs's tables, which have a file for each entry, in a third of the
// system calls that package os would make. It calls each for every name in turn, with as much of the
// file as buf holds, or else with the reason why it could not be read.
func ReadTable(folder string, names []string, buf []byte, each func(name string, text []byte, err error)) {
	dir, dirErr := uninterrupted(func() (int, error) { return unix.Open(folder, unix.O_PATH|unix.O_DIRECTORY|unix.O_CLOEXEC, 0) })
	if dirErr == nil {
		defer unix.Close(dir)
	}
	for _, name := range names {
		n, err := 0, dirErr
		if err == nil {
			n, err = readAt(dir, name, buf)
		}
		if err != nil {
			each(name, nil, &fs.PathError{Op: "read", Path: path.Join(folder, name), Err: err})
		} else {
			each(name, buf[:n], nil)
		}
	}
}

// readAt reads once, since sysfs gives a whole attribute at a time.
func readAt(dir int, name string, buf []byte) (int, error) {
	fd, err := uninterrupted(func() (int, error) { return unix.Openat(dir, name, unix.O_RDONLY|unix.O_CLOEXEC, 0) })
	if err != nil {
		return 0, err
	}
	defer unix.Close(fd)
	return uninterrupted(func() (int, error) { return unix.Read(fd, buf) })
}

func uninterrupted(call func() (int, error)) (int, error) {
	for {
		if n, err := call(); !errors.Is(err, unix.EINTR) {
			return n, err
		}
	}
}
