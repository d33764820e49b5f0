package sys

import (
	"context"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	. "github.com/goverbs/goverbs/internal/testutil/errtest"
)

func TestTicksLastAsLongAsAFileWantsThem(t *testing.T) {
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	open := func() *EventFile {
		e := Must(NewEventFile(Must(unix.Eventfd(0, unix.EFD_CLOEXEC)), "silent"))
		Check(t, e.StartTicks())
		return e
	}
	// The second round needs a new timer.
	for range 2 {
		first, second := open(), open()
		Check(t, first.Close())
		Check(t, second.Wait(ctx, func(uintptr) bool { return false }))
		Check(t, second.Close())
		if err := ticker.timer.file.SetDeadline(time.Time{}); err == nil {
			t.Error("the timer outlived the last file")
		}
	}
}
