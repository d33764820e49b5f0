package sys

import (
	"fmt"
	"math"
	"os"
	"path"
	"slices"
	"strconv"
	"strings"
)

// MayExceedMemlock reports whether pinning size more bytes, or an unknown amount if that is zero, could
// exceed this RLIMIT_MEMLOCK. Without /proc it reports true.
func MayExceedMemlock(limit uint64, size int) bool {
	status, _ := os.ReadFile("/proc/self/status")
	users, _ := os.ReadFile("/proc/self/uid_map")
	field := func(name, format string) (value uint64, ok bool) {
		_, rest, _ := strings.Cut(string(status), "\n"+name+":")
		_, err := fmt.Sscanf(rest, format, &value)
		return value, err == nil
	}
	const capIPCLock = 1 << 14
	// The capability counts only in the initial user namespace, which maps every user.
	if caps, _ := field("CapEff", "%x"); caps&capIPCLock != 0 && slices.Equal(strings.Fields(string(users)), []string{"0", "0", "4294967295"}) {
		return false
	}
	pinnedKiB, ok := field("VmPin", "%d")
	return !ok || size == 0 || pinnedKiB<<10+uint64(size)+2*uint64(os.Getpagesize()) > limit
}

// HasRDMAQuota reports whether the process's cgroup, or a visible ancestor, limits its use of any device.
func HasRDMAQuota() bool {
	return slices.ContainsFunc(cgroupSettings("rdma", "rdma.max", "rdma.max"), func(limits string) bool {
		return strings.Count(limits, "=") > strings.Count(limits, "=max")
	})
}

// MemoryQuota returns the lowest memory limit of the process's cgroup and its visible ancestors.
func MemoryQuota() uint64 {
	least := uint64(math.MaxUint64)
	for _, text := range cgroupSettings("memory", "memory.limit_in_bytes", "memory.max") {
		if limit, err := strconv.ParseUint(strings.TrimSpace(text), 10, 64); err == nil {
			least = min(least, limit)
		}
	}
	return least
}

// cgroupSettings reads a controller's file, which has a name in each version of cgroups, from the process's group upwards.
func cgroupSettings(controller, nameV1, nameV2 string) (texts []string) {
	memberships, _ := os.ReadFile("/proc/self/cgroup")
	// The controllers are "" in version 2, whose one hierarchy has no directory of its own.
	names := map[string]string{controller: nameV1, "": nameV2}
	for line := range strings.Lines(string(memberships)) {
		fields := strings.SplitN(strings.TrimSpace(line), ":", 3)
		if len(fields) != 3 || names[fields[1]] == "" {
			continue
		}
		for group := path.Join("/", fields[2]); ; group = path.Dir(group) {
			if text, err := os.ReadFile(path.Join("/sys/fs/cgroup", fields[1], group, names[fields[1]])); err == nil {
				texts = append(texts, string(text))
			}
			if group == "/" {
				break
			}
		}
	}
	return texts
}
