package main

import (
	"bufio"
	"context"
	"encoding/binary"
	"fmt"
	"io"
	"maps"
	"net/netip"
	"os"
	"slices"
)

// files names the preload files. Either may be empty.
type files struct{ routes, hosts string }

// tables is what the files say. It does not change once loaded.
type tables struct {
	routes routes
	hosts  hosts
}

// load reads both files, keeping the paths from the given ports.
func (f files) load(ctx context.Context, local []portGUID) (*tables, error) {
	var t tables
	err := withFile(f.routes, maxRoutesSize, func(s source) (err error) {
		t.routes, err = parseRoutes(ctx, s, local)
		return err
	})
	if err != nil {
		return nil, err
	}
	err = withFile(f.hosts, maxHostsSize, func(s source) (err error) {
		t.hosts, err = parseHosts(ctx, s)
		return err
	})
	if err != nil {
		return nil, err
	}
	return &t, nil
}

func withFile(name string, maxSize int64, read func(source) error) error {
	if name == "" {
		return nil
	}
	file, err := os.Open(name)
	if err != nil {
		return err
	}
	defer file.Close()
	// A pipe has no size, and is refused only once that much has been read.
	if info, err := file.Stat(); err == nil && info.Size() > maxSize {
		return errFileTooLarge(name, maxSize)
	}
	return read(source{name, file, maxSize})
}

func (t *tables) paths() (n int) {
	for _, s := range t.routes {
		n += len(s.to)
	}
	return n
}

func (t *tables) print(w io.Writer) error {
	out := bufio.NewWriter(w) // It keeps the first error for Flush.
	for _, from := range slices.Sorted(maps.Keys(t.routes)) {
		s := t.routes[from]
		for _, to := range slices.Sorted(maps.Keys(s.to)) {
			r := s.to[to]
			_, _ = fmt.Fprintf(out, "path %v LID %d to %v LID %d: SL %d, MTU %v, %v\n", from, s.lid, to, r.dlid, r.sl, r.mtu, r.rate)
		}
	}
	for _, ip := range slices.SortedFunc(maps.Keys(t.hosts), netip.Addr.Compare) {
		_, _ = fmt.Fprintf(out, "address %v: GID %v\n", ip, t.hosts[ip])
	}
	_, _ = fmt.Fprintf(out, "paths: %d, addresses: %d\n", t.paths(), len(t.hosts))
	return out.Flush()
}

// A portGUID prints as the routes file writes it.
type portGUID uint64

func (g portGUID) String() string { return fmt.Sprintf("0x%016x", uint64(g)) }

func guidOf(gid netip.Addr) portGUID {
	b := gid.As16()
	return portGUID(binary.BigEndian.Uint64(b[8:]))
}

func sameSubnet(a, b netip.Addr) bool { return netip.PrefixFrom(a, 64).Contains(b) }
