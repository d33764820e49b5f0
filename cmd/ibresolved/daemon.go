package main

import (
	"context"
	"errors"
	"log/slog"
	"os"
	"slices"
	"time"

	"github.com/goverbs/goverbs/mad"
)

// pollInterval is how often the ports are read.
const pollInterval = time.Second

// A daemon keeps a resolver up to date with the files and the ports.
type daemon struct {
	files     files
	resolver  *resolver
	listPorts func() ([]mad.Local, error)
	monitor   *monitor
	log       *slog.Logger

	ports   []mad.Local
	guids   []portGUID // of the ports for which the files were last read
	listErr error
}

func (d *daemon) start(ctx context.Context) (err error) {
	if d.ports, err = d.listPorts(); err != nil {
		return err
	}
	if len(d.ports) == 0 {
		d.log.Warn("this host has no InfiniBand port yet")
	}
	d.resolver.setPorts(d.ports, d.monitor.check(d.ports)...)
	return d.load(ctx)
}

// watch returns when ctx ends.
func (d *daemon) watch(ctx context.Context, hangups <-chan os.Signal) {
	ticker := time.NewTicker(pollInterval)
	defer ticker.Stop()
	for {
		select {
		case <-ctx.Done():
			return
		case <-hangups:
			d.poll()
			d.resolver.flush() // even if the files turn out to be bad
			d.reload(ctx)
		case c := <-d.monitor.events:
			d.update(ctx, c)
		case <-ticker.C:
			d.update(ctx)
		}
	}
}

func (d *daemon) update(ctx context.Context, changes ...change) {
	if !d.poll(changes...) {
		return
	}
	// The paths of a port that was not there before were not kept.
	isNew := func(guid portGUID) bool { return !slices.Contains(d.guids, guid) }
	if d.files.routes != "" && slices.ContainsFunc(guidsOf(d.ports), isNew) {
		d.reload(ctx)
	} else {
		d.warnOfUnusedRoutes()
	}
}

// poll reports whether the ports changed. While their state is unknown there
// are none, and the kernel asks the administrator itself.
func (d *daemon) poll(changes ...change) bool {
	ports, err := d.listPorts()
	if err != nil {
		if ports = nil; d.listErr == nil {
			d.log.Warn("cannot read the ports' state", "error", err)
		}
	}
	d.ports, d.listErr = ports, err
	return d.resolver.setPorts(ports, append(changes, d.monitor.check(ports)...)...)
}

func (d *daemon) reload(ctx context.Context) {
	if err := d.load(ctx); err != nil && !errors.Is(err, context.Canceled) {
		d.log.Error("keeping the old tables", "error", err)
	}
}

func (d *daemon) load(ctx context.Context) error {
	start, guids := time.Now(), guidsOf(d.ports)
	t, err := d.files.load(ctx, guids)
	if err != nil {
		return err
	}
	d.guids = guids
	d.resolver.setTables(t)
	d.log.Info("loaded the tables", "paths", t.paths(), "addresses", len(t.hosts), "took", time.Since(start).Round(time.Millisecond))
	d.warnOfUnusedRoutes()
	return nil
}

func (d *daemon) warnOfUnusedRoutes() {
	for _, p := range d.ports {
		switch section, ok := d.resolver.tables.Load().routes[guidOf(p.GID)]; {
		case d.files.routes == "" || !p.Active:
		case !ok:
			d.log.Warn("the routes file does not describe this port", "port", p.String(), "guid", guidOf(p.GID).String())
		case section.lid != p.LID:
			d.log.Warn("the routes file is stale, and not used for this port", "port", p.String(), "lid", p.LID, "lid_in_file", section.lid)
		}
	}
}

func guidsOf(ports []mad.Local) []portGUID {
	guids := make([]portGUID, len(ports))
	for i, p := range ports {
		guids[i] = guidOf(p.GID)
	}
	return guids
}
