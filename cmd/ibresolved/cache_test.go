package main

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/goverbs/goverbs/mad"
	"github.com/goverbs/goverbs/mad/sa"
	"github.com/goverbs/goverbs/uverbs"
)

// countingCache takes 100 ms over a fetch, and answers with the fetch's number
// as the DLID. It has no path for service 0.
func countingCache(size int) *cache {
	var fetches atomic.Uint32
	return &cache{size: size, lifetime: time.Minute, fetch: func(q query) (mad.PathRecord, error) {
		path := mad.PathRecord{DLID: uverbs.LID(fetches.Add(1))}
		time.Sleep(100 * time.Millisecond)
		if q.record.ServiceID == 0 {
			return path, sa.StatusNoRecords
		}
		return path, nil
	}}
}

func expectFetch(t *testing.T, c *cache, service uint64, want uverbs.LID) {
	t.Helper()
	path, err := c.get(t.Context(), query{record: mad.PathRecord{ServiceID: service}})
	if path.DLID != want || (err != nil) != (service == 0) {
		t.Errorf("service %d: got the answer of fetch %d and %v, want that of %d", service, path.DLID, err, want)
	}
}

func TestCacheSharesAFetch(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := countingCache(10)
		ctx, cancel := context.WithTimeout(t.Context(), time.Millisecond)
		defer cancel()
		if _, err := c.get(ctx, query{record: mad.PathRecord{ServiceID: 1}}); !errors.Is(err, context.DeadlineExceeded) {
			t.Errorf("the impatient caller got %v", err)
		}
		var wg sync.WaitGroup
		for range 1000 {
			wg.Go(func() { expectFetch(t, c, 1, 1) })
		}
		wg.Wait()
		expectFetch(t, c, 2, 2)
	})
}

func TestCacheLifetimes(t *testing.T) {
	for service, lifetime := range []time.Duration{failureLifetime, time.Minute} {
		synctest.Test(t, func(t *testing.T) {
			c := countingCache(10)
			expectFetch(t, c, uint64(service), 1)
			time.Sleep(lifetime - 1)
			expectFetch(t, c, uint64(service), 1)
			time.Sleep(time.Nanosecond)
			expectFetch(t, c, uint64(service), 2)
		})
	}
}

func TestCacheDropsTheLeastRecentlyUsed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := countingCache(2)
		expectFetch(t, c, 1, 1)
		expectFetch(t, c, 2, 2)
		expectFetch(t, c, 1, 1)
		expectFetch(t, c, 3, 3)
		expectFetch(t, c, 1, 1)
		expectFetch(t, c, 2, 4)
		if len(c.entries) != 2 || c.order.Len() != 2 {
			t.Errorf("the cache holds %d and %d entries, want 2", len(c.entries), c.order.Len())
		}
	})
}

func TestFlushForgetsAFetchUnderWay(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := countingCache(10)
		go expectFetch(t, c, 1, 1)
		synctest.Wait()
		c.flush()
		time.Sleep(time.Second)
		expectFetch(t, c, 1, 2)
	})
}

func TestSlowAdministratorTiesUpABoundedShare(t *testing.T) {
	for name, c := range map[string]struct {
		bound   int
		service func(i int) uint64
	}{
		"fetches": {maxFetches, func(i int) uint64 { return uint64(2 + i) }},
		"waiters": {maxWaiters, func(int) uint64 { return 2 }},
	} {
		synctest.Test(t, func(t *testing.T) {
			cache := countingCache(2 * maxFetches)
			get := func(i int) error {
				_, err := cache.get(t.Context(), query{record: mad.PathRecord{ServiceID: c.service(i)}})
				return err
			}
			expectFetch(t, cache, 1, 1)
			var wg sync.WaitGroup
			for i := range c.bound {
				wg.Go(func() {
					if err := get(i); err != nil {
						t.Errorf("%s: request %d: %v", name, i, err)
					}
				})
			}
			synctest.Wait()
			start := time.Now()
			expectFetch(t, cache, 1, 1)
			if err := get(c.bound); !errors.Is(err, errBacklog) || time.Since(start) != 0 {
				t.Errorf("%s: one too many got %v after %v", name, err, time.Since(start))
			}
			wg.Wait()
			if err := get(c.bound); err != nil || cache.waiters.Load() != 0 || cache.fetches.Load() != 0 {
				t.Errorf("%s: afterwards got %v, with %d waiters and %d fetches", name, err, cache.waiters.Load(), cache.fetches.Load())
			}
		})
	}
}
