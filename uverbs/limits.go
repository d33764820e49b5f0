package uverbs

import (
	"errors"
	"fmt"
	"syscall"

	"github.com/goverbs/goverbs/internal/errs"
	"github.com/goverbs/goverbs/internal/sys"
)

// An adapter's firmware that runs out of resources gives the same errnos as this process's own limits:
// EAGAIN or ENOMEM on mlx5, and ENOMEM on EFA. So an error names a limit only if that could be the cause.

const closeSome = "close what is not needed, here or in the other programs that share it (rdma resource show)"

// errExplained marks an ENOMEM that already has its advice.
var errExplained = errors.New("explained")

// explainMemlock adds the likely cause to a failure to pin size bytes, or an unknown amount if that is zero.
func explainMemlock(err error, size int) error {
	forbidden := errors.Is(err, syscall.EPERM) // The kernel gives that for a limit of zero.
	if !forbidden && !errors.Is(err, syscall.ENOMEM) {
		return err
	}
	const raise = "raise it (ulimit -l, LimitMEMLOCK= in systemd, --ulimit memlock=-1 in Docker) or grant CAP_IPC_LOCK"
	switch limit, limited := sys.MemlockLimit(); {
	case !limited || forbidden && limit > 0 || !sys.MayExceedMemlock(limit, size):
		return explainNoRoom(err)
	case size == 0 && forbidden:
		return fmt.Errorf("%w: this adapter pins its queues against RLIMIT_MEMLOCK, which is 0 bytes; %s", err, raise)
	case size == 0:
		return errs.Explain(errExplained, "%w; if this adapter pins its queues against RLIMIT_MEMLOCK, which is %d bytes, %s; "+
			"otherwise the device has no room, so ask for less, or %s", err, limit, raise, closeSome)
	default:
		return errs.Explain(errExplained, "%w: cannot pin %d more bytes, and RLIMIT_MEMLOCK is %d bytes for the whole process; %s", err, size, limit, raise)
	}
}

func explainNoRoom(err error) error {
	if errors.Is(err, errExplained) || !errors.Is(err, syscall.ENOMEM) {
		return err
	}
	return errs.Explain(errExplained, "%w; the device or the kernel has no room for it, so ask for less, or %s", err, closeSome)
}

// explainQuota adds the cause of EAGAIN or ENOMEM from creating something, and the cgroup's limit to look at.
func explainQuota(err error, limit string) error {
	switch {
	case !errors.Is(err, syscall.EAGAIN):
		return explainNoRoom(err)
	case sys.HasRDMAQuota():
		return fmt.Errorf("%w: the process's cgroup allows no more on this device, or else the adapter has run out; "+
			"close something, or raise %s in rdma.max", err, limit)
	}
	return fmt.Errorf("%w: the adapter's firmware has run out of resources, or is busy; %s, and try again "+
		"(a quota that is set outside a container gives this too)", err, closeSome)
}
