package main

import "sync"

// A slot is the place of one value in the server's region. The server cannot see a client's READ,
// so it never changes a value in place. A put fills another slot, and the old one is free only
// once no key names it and no session holds it.
type slot struct {
	offset, length int
	users          int // its key, and the sessions that hold it
}

// A store says which slot holds each key's value. It is safe for concurrent use.
type store struct {
	mu      sync.Mutex
	maxKeys int
	keys    map[string]*slot
	free    []*slot
}

// newStore makes a slot for each key and one for each session, which never holds more than one.
// So however long a client takes, there is always a slot for the others.
func newStore(keys, sessions int) *store {
	s := &store{maxKeys: keys, keys: map[string]*slot{}}
	for i := range keys + sessions {
		s.free = append(s.free, &slot{offset: i * maxValue})
	}
	return s
}

// get returns a key's slot, which the caller must release, or nil.
func (s *store) get(key string) *slot {
	s.mu.Lock()
	defer s.mu.Unlock()
	found := s.keys[key]
	if found != nil {
		found.users++
	}
	return found
}

// reserve returns a slot to fill, which the caller must release.
func (s *store) reserve(length int) *slot {
	s.mu.Lock()
	defer s.mu.Unlock()
	last := len(s.free) - 1
	fresh := s.free[last]
	s.free = s.free[:last]
	fresh.length, fresh.users = length, 1
	return fresh
}

// put makes a filled slot the key's value, and reports whether there was room for the key.
func (s *store) put(key string, filled *slot) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	old := s.keys[key]
	if old == nil && len(s.keys) == s.maxKeys {
		return false
	}
	filled.users++
	s.keys[key] = filled
	s.drop(old)
	return true
}

// delete reports whether the key was there.
func (s *store) delete(key string) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	old := s.keys[key]
	delete(s.keys, key)
	s.drop(old)
	return old != nil
}

// release gives back what get or reserve returned, even nil.
func (s *store) release(held *slot) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.drop(held)
}

func (s *store) drop(used *slot) {
	if used == nil {
		return
	}
	if used.users--; used.users == 0 {
		s.free = append(s.free, used)
	}
}
