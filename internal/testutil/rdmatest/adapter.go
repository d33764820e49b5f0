package rdmatest

import (
	"strconv"
	"strings"
	"testing"
	"time"
)

// An Adapter injects faults into an emulated adapter, and reads its counters. docs/guest.md says what each action does.
type Adapter struct {
	t      testing.TB
	device string
}

// Control returns the emulated adapter of an end, and restores it at clean-up. Call it before opening
// the device, so that the device is closed first.
func Control(t testing.TB, end End) Adapter {
	t.Helper()
	NeedDevice(t, MLX5, MLX5RoCE, EFA)
	a := Adapter{t, end.Device}
	t.Cleanup(a.Restore)
	return a
}

// Down takes the port down, and returns once the kernel knows. An EFA's port is always up.
func (a Adapter) Down() { a.do("down") }

// Up brings the port up, and returns once the kernel knows.
func (a Adapter) Up() { a.do("up") }

// Drop has the link lose all that it carries, without telling anyone.
func (a Adapter) Drop() { a.do("drop") }

// Pass ends Drop.
func (a Adapter) Pass() { a.do("pass") }

// Hold keeps the adapter from working on programs' send queues, even to flush them.
func (a Adapter) Hold() { a.do("hold") }

// Release ends Hold.
func (a Adapter) Release() { a.do("release") }

// Delay sets the time from a doorbell to its work. With zero, the work is done within the doorbell.
func (a Adapter) Delay(d time.Duration) { a.do("delay", strconv.FormatInt(d.Microseconds(), 10)) }

// Exhaust has the firmware refuse every new object for lack of resources, until Restore.
func (a Adapter) Exhaust() { a.do("exhaust") }

// Fatal breaks an mlx5 for good. Its driver notices within about three seconds.
func (a Adapter) Fatal() { a.do("fatal") }

// Remove takes the adapter away from its driver, and returns once the device has gone.
func (a Adapter) Remove() { a.do("remove") }

// Restore undoes all of the above. The device has its name and addresses again.
func (a Adapter) Restore() { a.do("restore") }

// Commands returns how many commands the firmware has had.
func (a Adapter) Commands() int { return a.count("commands") }

// BlueFlames returns how many requests have come by BlueFlame.
func (a Adapter) BlueFlames() int { return a.count("blueflames") }

func (a Adapter) do(action ...string) string {
	a.t.Helper()
	return Run(a.t, "rdmaadapter", append([]string{a.device}, action...)...)
}

func (a Adapter) count(what string) int {
	a.t.Helper()
	n, err := strconv.Atoi(strings.TrimSpace(a.do(what)))
	if err != nil {
		a.t.Fatal(err)
	}
	return n
}
