package rdmatest

import (
	"cmp"
	"fmt"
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

// SoakSettings returns the values of [SeedVariable] and [SoakVariable].
func SoakSettings() (seed int, length time.Duration, err error) {
	seedText, lengthText := cmp.Or(os.Getenv(SeedVariable), "1"), cmp.Or(os.Getenv(SoakVariable), "0")
	if seed, err = strconv.Atoi(seedText); err != nil || seed < 0 {
		return 0, 0, fmt.Errorf("%s is %q, but must be a number that is not negative", SeedVariable, seedText)
	}
	if length, err = time.ParseDuration(lengthText); err != nil || length < 0 {
		return 0, 0, fmt.Errorf("%s is %q, but must be a length of time, such as 30m", SoakVariable, lengthText)
	}
	return seed, length, nil
}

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
	first, length, err := SoakSettings()
	if err != nil {
		t.Fatal(err)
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
