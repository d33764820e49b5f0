package rdmatest_test

import (
	"testing"

	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
	"github.com/goverbs/goverbs/uverbs"
)

func TestHeldSeesEachKindOfLeak(t *testing.T) {
	rdmatest.NeedSoftRoCE(t)
	before := rdmatest.Held(t)
	dev, err := uverbs.Open("rxe0")
	if err != nil {
		t.Fatal(err)
	}
	defer dev.Close()
	pd, err := dev.NewPD()
	if err != nil {
		t.Fatal(err)
	}
	if _, err := pd.Alloc(1, uverbs.MRConfig{}); err != nil {
		t.Fatal(err)
	}
	if _, err := dev.NewCQ(uverbs.CQConfig{Depth: 1}); err != nil {
		t.Fatal(err)
	}
	now := rdmatest.Held(t)
	for _, name := range []string{"files", "goroutines", "mappings of a device", "pinned KiB", "ctx on rxe0", "pd on rxe0", "mr on rxe0", "cq on rxe0"} {
		if now[name] <= before[name] {
			t.Errorf("%s: %d with a device open, and %d before", name, now[name], before[name])
		}
	}
	if err := dev.Close(); err != nil {
		t.Fatal(err)
	}
	before.WantRestored(t)
}
