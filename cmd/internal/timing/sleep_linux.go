package timing

import (
	"os"
	"time"

	"golang.org/x/sys/unix"
)

// kernelTimer returns a file that becomes readable after d, or nil.
func kernelTimer(d time.Duration) *os.File {
	fd, err := unix.TimerfdCreate(unix.CLOCK_MONOTONIC, unix.TFD_NONBLOCK|unix.TFD_CLOEXEC)
	if err != nil {
		return nil
	}
	timer := os.NewFile(uintptr(fd), "timer")
	// Setting a deadline fails if the file has not joined the poller, and then a read would not wait.
	if timer.SetDeadline(time.Time{}) != nil || unix.TimerfdSettime(fd, 0, &unix.ItimerSpec{Value: unix.NsecToTimespec(int64(d))}, nil) != nil {
		_ = timer.Close()
		return nil
	}
	return timer
}
