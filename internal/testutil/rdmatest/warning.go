package rdmatest

import (
	"regexp"
	"strings"
	"testing"
)

// DivertWarnings keeps a guest kernel's warnings off the console, where any fails the run, until
// WantOnlyWarningsIn judges them. It is for a test that provokes a known fault of the kernel's.
func DivertWarnings(t testing.TB) {
	t.Helper()
	Run(t, "dmesg", "--clear")
	Run(t, "dmesg", "--console-off")
}

var complaint = regexp.MustCompile(`(?m)^(BUG: |WARNING: |UBSAN: ).*`)

// WantOnlyWarningsIn ends DivertWarnings, and fails if the kernel has complained from any other function.
func WantOnlyWarningsIn(t testing.TB, function string) {
	t.Helper()
	Run(t, "dmesg", "--console-on")
	log := Run(t, "dmesg", "--notime")
	// Some warnings are given only once, and a later cause must not go unseen.
	Run(t, "unshare", "--mount", "sh", "-c", "mount -t debugfs debug /sys/kernel/debug && echo 1 >/sys/kernel/debug/clear_warn_once")
	for _, line := range complaint.FindAllString(log, -1) {
		if !strings.HasPrefix(line, "WARNING: ") || !strings.Contains(line, " "+function+"+0x") {
			t.Fatalf("the kernel complained:\n%s", log)
		}
	}
}
