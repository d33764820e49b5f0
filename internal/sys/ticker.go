package sys

import (
	"context"
	"fmt"
	"sync"
	"time"
)

// TickInterval is how often the files that ask for it are interrupted.
const TickInterval = 500 * time.Millisecond

// ticker serves the whole process, and runs only while it has files. Its timer is a timerfd, because
// while any timer of the runtime's is pending, every wait on the poller also sets and cancels a
// kernel timer. That adds about 800 instructions to each wait for a completion.
var ticker struct {
	sync.Mutex
	timer *EventFile
	files map[*EventFile]bool
}

// StartTicks interrupts e every TickInterval, until it is closed.
func (e *EventFile) StartTicks() error {
	ticker.Lock()
	defer ticker.Unlock()
	if len(ticker.files) == 0 {
		fd, err := newTimer(TickInterval)
		if err != nil {
			return fmt.Errorf("create a timer: %w", err)
		}
		if ticker.timer, err = NewEventFile(fd, "timer"); err != nil {
			return err
		}
		ticker.files = map[*EventFile]bool{}
		go tick(ticker.timer)
	}
	ticker.files[e] = true
	return nil
}

func (e *EventFile) stopTicks() {
	ticker.Lock()
	defer ticker.Unlock()
	if ticker.files[e] {
		if delete(ticker.files, e); len(ticker.files) == 0 {
			_ = ticker.timer.file.Close() // It holds no data.
		}
	}
}

// tick returns once the timer is closed.
func tick(timer *EventFile) {
	var count [8]byte
	expired := func(fd uintptr) bool { got, _ := ReadEvent(fd, count[:]); return got }
	for timer.Wait(context.Background(), expired) == nil {
		ticker.Lock()
		for e := range ticker.files {
			e.Interrupt()
		}
		ticker.Unlock()
	}
}
