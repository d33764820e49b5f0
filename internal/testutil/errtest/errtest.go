// Package errtest checks errors in tests. Tests import it with a dot.
package errtest

import (
	"errors"
	"strings"
	"testing"
)

// Check fails the test at once if err is not nil.
func Check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// Must returns v, or panics if err is not nil.
func Must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

// ErrOf returns the second of a call's two results.
func ErrOf[T any](_ T, err error) error { return err }

// WantError checks that err is not nil, matches cause unless that is nil, and says each of the words.
func WantError(t testing.TB, err, cause error, words ...string) {
	t.Helper()
	if err == nil || cause != nil && !errors.Is(err, cause) {
		t.Fatalf("got error %v, want one that matches %v", err, cause)
	}
	for _, word := range words {
		if !strings.Contains(err.Error(), word) {
			t.Errorf("the error does not say %q: %v", word, err)
		}
	}
}
