package rdmatest

import (
	"iter"
	"math/rand/v2"
	"os"
	"strconv"
	"testing"
	"time"
)

// The variables that turn a short test into a soak, and choose its seed.
const (
	SoakVariable = "GOVERBS_SOAK" // how long the whole soak lasts, such as 30m
	SeedVariable = "GOVERBS_SEED" // the first round's seed; 1 if unset
)

// fullSoak is the length of soak for which tests state their share.
const fullSoak = 30 * time.Minute

// Rounds yields a test's rounds, each with its number and a generator of its
// own. There are short of them, except in a soak, where they go on until the
// test has also used its share of a soak of 30 minutes.
//
// A round's number is its seed, so a choice made from either repeats when
// GOVERBS_SEED names that round. The rounds end at the first failure.
func Rounds(t testing.TB, short int, share time.Duration) iter.Seq2[int, *rand.Rand] {
	t.Helper()
	first, length := 1, time.Duration(0)
	var err error
	if text := os.Getenv(SeedVariable); text != "" {
		if first, err = strconv.Atoi(text); err != nil || first < 0 {
			t.Fatalf("%s=%s: want a number that is not negative", SeedVariable, text)
		}
	}
	if text := os.Getenv(SoakVariable); text != "" {
		if length, err = time.ParseDuration(text); err != nil {
			t.Fatalf("%s: %v", SoakVariable, err)
		}
	}
	return func(yield func(int, *rand.Rand) bool) {
		end := time.Now().Add(time.Duration(float64(share) * float64(length) / float64(fullSoak)))
		round := first
		defer func() { // also after t.Fatal
			if t.Failed() {
				t.Logf("%s=%d repeats the round that failed", SeedVariable, round)
			}
		}()
		for ; round-first < short || time.Now().Before(end); round++ {
			if !yield(round, rand.New(rand.NewPCG(uint64(round), 0))) || t.Failed() {
				return
			}
		}
		t.Logf("count: %d rounds", round-first)
	}
}

// Soaking reports whether this is a soak, which has time for every case at its full size.
func Soaking() bool { return os.Getenv(SoakVariable) != "" }
