package rdmatest

import (
	"sync"
	"testing"
	"time"
)

// Eventually waits until done reports true. The limit only turns a hang into a failure, so make it long.
func Eventually(t testing.TB, limit time.Duration, what string, done func() bool) {
	t.Helper()
	for deadline := time.Now().Add(limit); !done(); time.Sleep(3 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting until %s\n%s", what, Stacks())
		}
	}
}

// Background starts f, and returns a function that waits for its results.
func Background[T any](f func() (T, error)) func() (T, error) {
	var running sync.WaitGroup
	var v T
	var err error
	running.Go(func() { v, err = f() })
	return func() (T, error) {
		running.Wait()
		return v, err
	}
}

// Concurrently calls f for each number below n, all at once, and fails the test if any call fails.
func Concurrently(t testing.TB, n int, f func(i int) error) {
	t.Helper()
	var running sync.WaitGroup
	start, errs := time.Now(), make([]error, n)
	for i := range n {
		running.Go(func() { errs[i] = f(i) })
	}
	running.Wait()
	t.Logf("%d at once took %v", n, time.Since(start))
	for _, err := range errs {
		if err != nil {
			t.Fatal(err)
		}
	}
}
