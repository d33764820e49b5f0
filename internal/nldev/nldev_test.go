package nldev

import (
	"errors"
	"slices"
	"testing"
)

func TestAListThatSkippedADeviceIsNotUsed(t *testing.T) {
	// Device 1 is removed once it has been sent, and so 2 is skipped.
	dumps := [][]Device{{{Index: 1}, {Index: 3}}, {{Index: 2}, {Index: 3}}, {{Index: 2}, {Index: 3}}}
	want := dumps[2]
	got, err := stableList(func() ([]Device, error) {
		next := dumps[0]
		dumps = dumps[1:]
		return next, nil
	})
	if err != nil || !slices.Equal(got, want) {
		t.Errorf("got %v, %v; want %v", got, err, want)
	}
}

func TestAListThatNeverSettlesIsRefused(t *testing.T) {
	var index uint32
	got, err := stableList(func() ([]Device, error) {
		index++
		return []Device{{Index: index}}, nil
	})
	if !errors.Is(err, errUnstable) {
		t.Errorf("got %v, %v", got, err)
	}
}
