package rxe

import (
	"math/rand/v2"
	"slices"
	"testing"
	"unsafe"

	"github.com/goverbs/goverbs/uverbs/work"
)

func TestCopyCompletions(t *testing.T) {
	const stride = 128
	random := rand.NewChaCha8([32]byte{})
	for n := 1; n <= 20; n++ {
		slots := make([]byte, n*stride)
		_, _ = random.Read(slots)
		// The last of each must be left alone.
		got := slices.Repeat([]work.Completion{{ID: 1, Tag: 2, Timestamp: 3}}, n+1)
		want := slices.Clone(got)
		statuses, flags, kinds := copyCompletions(got[:n], unsafe.Pointer(&slots[0]), stride)
		wantStatuses, wantFlags, wantKinds := copyPortably(want[:n], unsafe.Pointer(&slots[0]), stride)
		if !slices.Equal(got, want) || statuses != wantStatuses || flags != wantFlags || kinds != wantKinds || got[n-1].Port != slots[(n-1)*stride+46] || got[0].Tag != 0 {
			t.Fatalf("%d completions: got %+v, want %+v", n, got, want)
		}
	}
}
