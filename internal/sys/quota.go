package sys

import (
	"fmt"
	"os"
	"path"
	"slices"
	"strings"
)

// MayPassMemlock reports whether pinning size more bytes, or an unknown amount if that is zero, could
// fail for this RLIMIT_MEMLOCK. Without /proc, it could.
func MayPassMemlock(limit uint64, size int) bool {
	status, _ := os.ReadFile("/proc/self/status")
	users, _ := os.ReadFile("/proc/self/uid_map")
	field := func(name, format string) (value uint64, ok bool) {
		_, rest, _ := strings.Cut(string(status), "\n"+name+":")
		_, err := fmt.Sscanf(rest, format, &value)
		return value, err == nil
	}
	const capIPCLock = 1 << 14
	// The capability counts only in the first user namespace, which maps every user.
	if caps, _ := field("CapEff", "%x"); caps&capIPCLock != 0 && slices.Equal(strings.Fields(string(users)), []string{"0", "0", "4294967295"}) {
		return false
	}
	pinnedKiB, ok := field("VmPin", "%d")
	return !ok || size == 0 || pinnedKiB<<10+uint64(size)+2*uint64(os.Getpagesize()) > limit
}

// HasRDMAQuota reports whether the process's cgroup, or one above it that can be seen, limits its use of any device.
func HasRDMAQuota() bool {
	memberships, _ := os.ReadFile("/proc/self/cgroup")
	for line := range strings.Lines(string(memberships)) {
		// The controllers are "" in version 2, whose one hierarchy has no folder of its own.
		fields := strings.SplitN(strings.TrimSpace(line), ":", 3)
		if len(fields) != 3 || fields[1] != "" && fields[1] != "rdma" {
			continue
		}
		for group := path.Join("/", fields[2]); ; group = path.Dir(group) {
			limits, _ := os.ReadFile(path.Join("/sys/fs/cgroup", fields[1], group, "rdma.max"))
			if strings.Count(string(limits), "=") > strings.Count(string(limits), "=max") {
				return true
			}
			if group == "/" {
				break
			}
		}
	}
	return false
}
