package main

import (
	"fmt"
	"os"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/goverbs/goverbs/uverbs"
)

// enoughMemlock is the least RLIMIT_MEMLOCK that passes. The kernel's default, 8 MiB, runs a ping-pong and little more.
const enoughMemlock = 64 << 20

func checkMemlock(devices []device) []finding {
	var limit unix.Rlimit
	if err := unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit); err != nil || limit.Cur >= enoughMemlock || exempt(devices, int(limit.Cur)) {
		return nil
	}
	return []finding{{
		topicMemlock, fmt.Sprintf("RLIMIT_MEMLOCK lets a process register only %d KiB", limit.Cur>>10),
		"raise it (ulimit -l unlimited, LimitMEMLOCK=infinity in systemd, --ulimit memlock=-1 in Docker) or grant CAP_IPC_LOCK",
	}}
}

// exempt reports whether this process may register more than the limit. Root in a container often
// may not, so it tries, if any device opens.
func exempt(devices []device, limit int) bool {
	i := slices.IndexFunc(devices, func(d device) bool { return d.limits != nil })
	if i < 0 {
		return os.Geteuid() == 0
	}
	dev, err := uverbs.Open(devices[i].Name)
	if err != nil {
		return false
	}
	defer dev.Close()
	pd, err := dev.NewPD()
	if err == nil {
		_, err = pd.Alloc(limit+1, uverbs.MRConfig{})
	}
	return err == nil
}
