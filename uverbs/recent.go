package uverbs

import (
	"sync"
	"time"
)

// recentAge is how long an answer from the kernel is reused. It spares a burst of connections
// the same queries.
const recentAge = 10 * time.Millisecond

// recent remembers successful answers for recentAge. Not every change to a port raises an event.
type recent[K comparable, V any] struct {
	mu      sync.Mutex
	since   time.Time
	answers map[K]V
}

func (r *recent[K, V]) get(key K, ask func() (V, error)) (v V, err error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if time.Since(r.since) > recentAge {
		r.since, r.answers = time.Now(), map[K]V{}
	}
	v, ok := r.answers[key]
	if !ok {
		if v, err = ask(); err == nil {
			r.answers[key] = v
		}
	}
	return v, err
}
