package main

import (
	"context"
	"errors"
	"log/slog"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/goverbs/goverbs/mad"
	"github.com/goverbs/goverbs/mad/sa"
	"github.com/goverbs/goverbs/netlinkls"
)

// A policy is the operator's choices about answers.
type policy struct {
	cacheSize      int // for each port
	cacheLifetime  time.Duration
	anyService     bool
	packetLifetime mad.TimeCode // of paths from the routes file, which gives none
}

// The packet lifetime is opensm's default subnet_timeout, about a second.
var defaultPolicy = policy{cacheSize: 65536, cacheLifetime: 10 * time.Minute, packetLifetime: 18}

// A resolver answers from the tables, and otherwise from the administrator.
type resolver struct {
	policy
	open   func(mad.Local) (*sa.Client, error)
	log    *slog.Logger
	tables atomic.Pointer[tables]

	mu    sync.Mutex
	ports map[portID]*port
}

type portID struct {
	device string
	number int
}

// A port is a local port in one state. Any change makes a new one, so that
// nothing learned in the old state, or still being asked, outlives it.
type port struct {
	mad.Local
	administrator *administrator
	cache         *cache
}

func newResolver(p policy, open func(mad.Local) (*sa.Client, error), log *slog.Logger) *resolver {
	r := &resolver{policy: p, open: open, log: log}
	r.tables.Store(&tables{})
	return r
}

func (r *resolver) ResolvePath(ctx context.Context, req netlinkls.PathRequest) ([]netlinkls.Path, error) {
	r.mu.Lock()
	p := r.ports[portID{req.Device, req.Port}]
	r.mu.Unlock()
	if p == nil || !p.Active {
		return nil, errors.New("the port is not known to be active")
	}
	path, ok := r.fromFile(p.Local, req)
	if !ok {
		var err error
		if path, err = r.fromAdministrator(ctx, p, req); err != nil {
			return nil, err
		}
	}
	paths := netlinkls.Paths{Management: &path}
	if req.Use == netlinkls.UseUnidirectional {
		paths = netlinkls.Paths{Outbound: &path}
	}
	return netlinkls.PathSet{Primary: paths}.For(req.Use)
}

func (r *resolver) fromFile(local mad.Local, req netlinkls.PathRequest) (mad.PathRecord, bool) {
	section := r.tables.Load().routes[guidOf(local.GID)]
	route, ok := section.to[guidOf(req.DGID)]
	// A port with another LID than the file's shows that the file is stale.
	if !ok || section.lid != local.LID || !sameSubnet(local.GID, req.DGID) || req.SGID.IsValid() && req.SGID != local.GID {
		return mad.PathRecord{}, false
	}
	path := mad.PathRecord{
		ServiceID: req.ServiceID, PKey: req.PKey, TClass: req.TClass, QoSClass: req.QoSClass,
		SGID: local.GID, DGID: req.DGID, SLID: local.LID, DLID: route.dlid,
		Reversible: true, SL: route.sl,
		MTUSelector: mad.Exactly, MTU: route.mtu,
		RateSelector: mad.Exactly, Rate: route.rate,
		PacketLifeTimeSelector: mad.Exactly, PacketLifeTime: r.packetLifetime,
	}
	if req.Mask&sa.PathPKey == 0 {
		path.PKey = 0xffff // the default partition
	}
	if path.DLID == path.SLID {
		path.PacketLifeTime = 0
	}
	return path, true
}

func (r *resolver) fromAdministrator(ctx context.Context, p *port, req netlinkls.PathRequest) (mad.PathRecord, error) {
	var q query
	q.record, q.mask = req.Query()
	if !req.SGID.IsValid() {
		q.record.SGID, q.mask = p.GID, q.mask|sa.PathSGID
	}
	if r.anyService {
		q.record.ServiceID, q.mask = 0, q.mask&^sa.PathServiceID
	}
	return p.cache.get(ctx, q)
}

func (r *resolver) ResolveAddr(_ context.Context, req netlinkls.AddrRequest) (netip.Addr, error) {
	gid, ok := r.tables.Load().hosts[req.IP.Unmap()]
	if !ok {
		return gid, errors.New("the address is not in the hosts file")
	}
	return gid, nil
}

// setPorts records the host's ports, and reports whether any changed. A port
// that is named in changes gets an empty cache even if it looks the same.
func (r *resolver) setPorts(locals []mad.Local, changes ...change) (changed bool) {
	r.mu.Lock()
	gone := r.ports
	r.ports = map[portID]*port{}
	fresh := map[mad.Local]string{}
	for _, local := range locals {
		id := portID{local.Device, local.Port}
		old, cause := gone[id], "state or address"
		switch i := slices.IndexFunc(changes, id.concernedBy); {
		case old == nil:
			cause = "new"
		case i >= 0:
			cause = changes[i].cause
		case old.Local == local:
			r.ports[id] = old
			delete(gone, id)
			continue
		}
		a := &administrator{open: func() (*sa.Client, error) { return r.open(local) }, log: r.log.With("port", local.String())}
		r.ports[id] = &port{local, a, &cache{size: r.cacheSize, lifetime: r.cacheLifetime, fetch: a.path}}
		fresh[local] = cause
	}
	r.mu.Unlock()

	for _, old := range gone {
		old.administrator.close()
	}
	for p, cause := range fresh {
		r.log.Info("the port is new or changed, and its cache is empty", "port", p.String(), "cause", cause, "active", p.Active, "lid", p.LID, "sm_lid", p.SMLID, "gid", p.GID)
	}
	return len(gone)+len(fresh) > 0
}

// setTables replaces the tables, and empties the caches.
func (r *resolver) setTables(t *tables) {
	r.tables.Store(t)
	r.flush()
}

func (r *resolver) flush() {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, p := range r.ports {
		p.cache.flush()
	}
}

func (r *resolver) close() { r.setPorts(nil) }
