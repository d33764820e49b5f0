package provider_test

import (
	"testing"

	"github.com/goverbs/goverbs/internal/provider"
)

func TestAMarkFollowsTheRingThatIsPolled(t *testing.T) {
	var idle, first, second uint32
	peek := &provider.Peek{Next: new(provider.Peek)}
	peek.Watch(&idle, 0)
	peek.Next.Watch(&first, 0)
	if peek.Mark() != (provider.Mark{}) {
		t.Error("an empty CQ has a mark")
	}
	first, second = 1, 1
	before := peek.Mark()
	if before == (provider.Mark{}) || peek.Mark() != before {
		t.Error("a CQ that nobody polls has no mark, or one that changes")
	}
	if peek.Next.Watch(&second, 0); peek.Mark() == before {
		t.Error("a poll of the second ring left the mark as it was")
	}
}
