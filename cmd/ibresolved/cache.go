package main

import (
	"container/list"
	"context"
	"sync"
	"time"

	"github.com/goverbs/goverbs/mad"
	"github.com/goverbs/goverbs/mad/sa"
)

// failureLifetime spares the administrator a flood of queries that fail.
const failureLifetime = time.Second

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

func (e *entry) expired() bool {
	select {
	case <-e.ready:
		return !time.Now().Before(e.expires)
	default:
		return false
	}
}

// get returns when ctx ends, but the fetch goes on, for those who ask later.
func (c *cache) get(ctx context.Context, q query) (mad.PathRecord, error) {
	e := c.entry(q)
	select {
	case <-e.ready:
		return e.path, e.err
	case <-ctx.Done():
		return mad.PathRecord{}, ctx.Err()
	}
}

func (c *cache) entry(q query) *entry {
	c.mu.Lock()
	defer c.mu.Unlock()
	if element, ok := c.entries[q]; ok {
		if e := element.Value.(*entry); !e.expired() {
			c.order.MoveToFront(element)
			return e
		}
		c.remove(element)
	}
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
		lifetime := c.lifetime
		if e.path, e.err = c.fetch(q); e.err != nil {
			lifetime = min(lifetime, failureLifetime)
		}
		e.expires = time.Now().Add(lifetime)
	}()
	return e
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
