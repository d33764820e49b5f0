package main

import (
	"container/list"
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/goverbs/goverbs/mad"
	"github.com/goverbs/goverbs/mad/sa"
)

// failureLifetime spares the administrator a flood of queries that fail.
const failureLifetime = time.Second

// These bound what a slow administrator can tie up on one port, so that
// requests with cached answers still get memory and a slot in the server.
const (
	maxFetches = 1024
	maxWaiters = 4096
)

var errBacklog = errors.New("too many requests are waiting for the subnet administrator")

// A query is one question to the administrator.
type query struct {
	record mad.PathRecord
	mask   sa.PathMask
}

// A cache remembers the administrator's answers, and drops the least recently
// used. Identical queries share one fetch.
type cache struct {
	size     int
	lifetime time.Duration
	fetch    func(query) (mad.PathRecord, error)

	fetches, waiters atomic.Int32

	mu      sync.Mutex
	entries map[query]*list.Element
	order   list.List // of *entry, the most recently used first
}

type entry struct {
	query query
	ready chan struct{} // closed once the fields below are set

	path    mad.PathRecord
	err     error
	expires time.Time
}

func (e *entry) isReady() bool {
	select {
	case <-e.ready:
		return true
	default:
		return false
	}
}

func (e *entry) expired() bool { return e.isReady() && !time.Now().Before(e.expires) }

// get returns when ctx ends, but the fetch goes on, for those who ask later.
func (c *cache) get(ctx context.Context, q query) (mad.PathRecord, error) {
	e, err := c.entry(q)
	if err != nil {
		return mad.PathRecord{}, err
	}
	if e.isReady() {
		return e.path, e.err
	}
	defer c.waiters.Add(-1)
	if c.waiters.Add(1) > maxWaiters {
		return mad.PathRecord{}, errBacklog
	}
	select {
	case <-e.ready:
		return e.path, e.err
	case <-ctx.Done():
		return mad.PathRecord{}, ctx.Err()
	}
}

func (c *cache) entry(q query) (*entry, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if element, ok := c.entries[q]; ok {
		if e := element.Value.(*entry); !e.expired() {
			c.order.MoveToFront(element)
			return e, nil
		}
		c.remove(element)
	}
	if c.fetches.Load() >= maxFetches {
		return nil, errBacklog
	}
	c.fetches.Add(1)
	if len(c.entries) >= c.size {
		c.remove(c.order.Back())
	}
	if c.entries == nil {
		c.entries = map[query]*list.Element{}
	}
	e := &entry{query: q, ready: make(chan struct{})}
	c.entries[q] = c.order.PushFront(e)
	go func() {
		defer close(e.ready)
		defer c.fetches.Add(-1)
		lifetime := c.lifetime
		if e.path, e.err = c.fetch(q); e.err != nil {
			lifetime = min(lifetime, failureLifetime)
		}
		e.expires = time.Now().Add(lifetime)
	}()
	return e, nil
}

func (c *cache) remove(element *list.Element) {
	delete(c.entries, c.order.Remove(element).(*entry).query)
}

// flush forgets everything, including the fetches under way.
func (c *cache) flush() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.entries = nil
	c.order.Init()
}
