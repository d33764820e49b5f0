// Package sysfs reads the attributes of RDMA devices under /sys/class.
package sysfs

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"

	"github.com/goverbs/goverbs/internal/sys"
)

// Class is where the kernel lists the classes of device.
const Class = "/sys/class"

// MaxAttribute is the most bytes that a file may have: one page of the usual size.
const MaxAttribute = 4096

// A Dir is a directory in sysfs. A file that is missing, unreadable, malformed or too long reads as
// the zero value, and the error is recorded.
type Dir struct {
	Path string
	*Errors
}

// Errors records the failures in a Dir and in those made from it.
type Errors struct {
	// First is the first failure. It may be harmless, since which files exist depends on the driver.
	First error
	// Shortage is the first for lack of file descriptors or memory. If it is set, no result can be trusted.
	Shortage error
}

// At returns a Dir that has no errors yet.
func At(path string) Dir { return Dir{path, new(Errors)} }

func (e *Errors) record(err error) {
	if e.First = cmp.Or(e.First, err); e.Shortage == nil && sys.IsShortage(err) {
		e.Shortage = err
	}
}

// Sub returns a subdirectory.
func (d Dir) Sub(name string) Dir { return Dir{filepath.Join(d.Path, name), d.Errors} }

// Device returns a device's directory, if d is Class.
func (d Dir) Device(name string) Dir { return d.Sub("infiniband/" + name) }

// Port returns a port's directory, if d is Class.
func (d Dir) Port(device string, port int) Dir {
	return d.Device(device).Sub("ports/" + strconv.Itoa(port))
}

// Exists reports whether the directory is there.
func (d Dir) Exists() bool {
	_, err := os.Stat(d.Path)
	d.record(err)
	return err == nil
}

// Text returns a file's text, with no space around it.
func (d Dir) Text(name string) string {
	path := d.Sub(name).Path
	text, err := read(path)
	if err != nil {
		d.record(&fs.PathError{Op: "read", Path: path, Err: err})
	}
	return text
}

var errTooLong = fmt.Errorf("it has more than %d bytes", MaxAttribute)

// read makes a third of the system calls that package os would, which counts in a table of 1,024 GIDs.
// One read is enough, because sysfs returns a whole attribute at a time.
func read(path string) (string, error) {
	var buf [MaxAttribute + 1]byte
	n := 0
	fd, err := syscall.Open(path, syscall.O_RDONLY|syscall.O_CLOEXEC, 0)
	if err == nil {
		n, err = syscall.Read(fd, buf[:])
		_ = syscall.Close(fd)
	}
	switch {
	case errors.Is(err, syscall.EINTR):
		return read(path)
	case err != nil:
		return "", err
	case n > MaxAttribute:
		return "", errTooLong
	}
	return strings.TrimSpace(string(buf[:n])), nil
}

// Number returns the number at the start of a file such as "4: ACTIVE" or "0x12". It must fit in T.
func Number[T ~uint8 | ~uint16 | ~uint32 | ~uint64](d Dir, name string) T {
	text, _, _ := strings.Cut(d.Text(name), ":")
	n, err := strconv.ParseUint(text, 0, 64)
	if err != nil || n > uint64(^T(0)) {
		d.record(fmt.Errorf("%s/%s holds %.20q, not a number up to %d", d.Path, name, text, uint64(^T(0))))
		return 0
	}
	return T(n)
}

// GID returns an entry of the GID table, if d is a port. An entry of all zeros is the zero Addr.
func (d Dir) GID(index int) netip.Addr {
	text := d.Text("gids/" + strconv.Itoa(index))
	gid, err := netip.ParseAddr(text)
	if err != nil || !gid.Is6() || gid.Zone() != "" {
		d.record(fmt.Errorf("%s/gids/%d holds %.40q, not a GID", d.Path, index, text))
	} else if !gid.IsUnspecified() {
		return gid
	}
	return netip.Addr{}
}

// IsRoCEv2 reports whether an entry of the GID table is for RoCE v2, if d is a port.
func (d Dir) IsRoCEv2(index int) bool {
	return d.Text("gid_attrs/types/"+strconv.Itoa(index)) == "RoCE v2"
}

// Link returns the last element of a symbolic link's target.
func (d Dir) Link(name string) string {
	target, err := os.Readlink(d.Sub(name).Path)
	if d.record(err); err != nil {
		return ""
	}
	return filepath.Base(target)
}

// Names lists a subdirectory.
func (d Dir) Names(name string) (names []string) {
	entries, err := os.ReadDir(d.Sub(name).Path)
	d.record(err)
	for _, e := range entries {
		names = append(names, e.Name())
	}
	return names
}

// Indices returns, in order, the numbers that follow prefix in the names of a subdirectory's entries.
func (d Dir) Indices(name, prefix string) (indices []int) {
	for _, entry := range d.Names(name) {
		digits, ok := strings.CutPrefix(entry, prefix)
		if n, err := strconv.Atoi(digits); ok && err == nil {
			indices = append(indices, n)
		}
	}
	slices.Sort(indices)
	return indices
}
