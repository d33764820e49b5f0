package guest

import (
	"bytes"
	"context"
	"errors"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
)

// debianKernel skips where it would have to download unasked.
func debianKernel(t *testing.T, series string) *Kernel {
	t.Helper()
	rdmatest.Slow(t)
	if os.Getenv(rdmatest.DownloadEnv) == "" {
		t.Skip("needs Debian's kernel " + series + ", which make test-all downloads")
	}
	rdmatest.NeedProgram(t, qemu)
	kernel, err := FindKernel(t.Context(), series)
	if err != nil {
		t.Fatal(err)
	}
	return kernel
}

func TestRunReturnsOutputStatusAndFiles(t *testing.T) {
	kernel, err := FindKernel(t.Context(), debianKernel(t, "6.12").image)
	if err != nil {
		t.Fatal(err)
	}
	dir, out := t.TempDir(), filepath.Join(t.TempDir(), "new, directory")
	data := make([]byte, 1<<20)
	if _, err := rand.NewChaCha8([32]byte{}).Read(data); err != nil {
		t.Fatal(err)
	}
	if err := os.WriteFile(filepath.Join(dir, "data"), data, 0o600); err != nil {
		t.Fatal(err)
	}
	const script = `
		sleep 1000 &
		cat data
		echo changed >data
		echo kept >$GUEST_OUT/file
		echo "$1|$GREETING" >&2
		echo $(uname -r; id -u; nproc; ls /sys/class/net; cat /sys/class/infiniband/rxe0/ports/1/state) >/dev/stderr
		exit 7`
	var stdout, stderr bytes.Buffer
	status, err := Run(t.Context(), Config{
		Kernel: kernel, Dir: dir, OutDir: out, Env: []string{"GREETING=a 'b'"}, Stdout: &stdout, Stderr: &stderr,
	}, "sh", "-c", script, "sh", `it's "$x"`)
	if status != 7 || err != nil {
		t.Errorf("Run = %d, %v; want 7", status, err)
	}
	if !bytes.Equal(stdout.Bytes(), data) {
		t.Errorf("standard output (%d bytes) is not the %d bytes written", stdout.Len(), len(data))
	}
	if want := `it's "$x"|a 'b'` + "\n" + kernel.Release() + " 0 2 lo rdma0 4: ACTIVE\n"; stderr.String() != want {
		t.Errorf("standard error is %q, want %q", &stderr, want)
	}
	if got, err := os.ReadFile(filepath.Join(out, "file")); string(got) != "kept\n" {
		t.Errorf("the output file holds %q, %v", got, err)
	}
	if got, err := os.ReadFile(filepath.Join(dir, "data")); !bytes.Equal(got, data) {
		t.Errorf("the guest changed a file of the host's (%v)", err)
	}
}

func TestTimeLimitAndCancellation(t *testing.T) {
	kernel := debianKernel(t, "6.12")
	if status, err := Run(t.Context(), Config{Kernel: kernel, Timeout: time.Second}, "sleep", "1000"); status != -1 || !errors.Is(err, ErrTimeout) {
		t.Errorf("Run = %d, %v; want ErrTimeout", status, err)
	}
	ctx, cancel := context.WithTimeout(t.Context(), 200*time.Millisecond)
	defer cancel()
	if status, err := Run(ctx, Config{Kernel: kernel}, "sleep", "1000"); status != -1 || !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("Run = %d, %v; want the context's error", status, err)
	}
}

// The sleep would outlast the time limit on any clock but the counting one.
func TestCountingClockAndCrashConsole(t *testing.T) {
	config := Config{Kernel: debianKernel(t, "6.1"), CountInstructions: true, Timeout: 5 * time.Minute}
	status, err := Run(t.Context(), config, "sh", "-c", "sleep 400; echo c >/proc/sysrq-trigger")
	if status != -1 || !errors.Is(err, ErrCrash) || !strings.Contains(err.Error(), "Kernel panic - not syncing: sysrq") {
		t.Errorf("Run = %d, %v; want ErrCrash with the panic", status, err)
	}
}

// No signal ends a write to a frozen filesystem.
func TestAStuckTaskStopsTheGuest(t *testing.T) {
	const script = `echo 1 >/proc/sys/kernel/hung_task_timeout_secs
		truncate -s 4M /scratch/disk; mkfs.ext4 -q /scratch/disk; mkdir /scratch/frozen
		modprobe -a loop crc32c_generic ext4; mount -o loop /scratch/disk /scratch/frozen
		fsfreeze -f /scratch/frozen; touch /scratch/frozen/file`
	status, err := Run(t.Context(), Config{Kernel: debianKernel(t, "6.1"), CPUs: 1}, "sh", "-ec", script)
	if status != -1 || !errors.Is(err, ErrCrash) || !strings.Contains(err.Error(), "task touch:") {
		t.Errorf("Run = %d, %v; want ErrCrash, naming the task", status, err)
	}
}

// On the way, the kernel patches hot code often enough that two emulated CPUs
// would crash it without int3fix.
func TestKernelWarningFailsASuccessfulProgram(t *testing.T) {
	kernel := debianKernel(t, "6.12")
	built, err := kernel.BuildModule(t.Context(), "testdata/splat")
	if err != nil {
		t.Fatal(err)
	}
	const script = `
		while :; do /bin/true; done &
		for i in $(seq 100); do echo $((i % 2)) >/proc/sys/kernel/sched_schedstats; done
		insmod "$0"`
	status, err := Run(t.Context(), Config{Kernel: kernel}, "sh", "-c", script, filepath.Join(built, "splat.ko"))
	if status != 0 || !errors.Is(err, ErrOops) || !strings.Contains(err.Error(), "a deliberate warning") {
		t.Errorf("Run = %d, %v; want 0 and ErrOops with the warning", status, err)
	}
}

// The kernels differ in who hears of such a trap first.
func TestStaleTrapIsRepaired(t *testing.T) {
	for _, series := range []string{"6.12", "6.1"} {
		t.Run(series, func(t *testing.T) {
			kernel := debianKernel(t, series)
			built, err := kernel.BuildModule(t.Context(), "testdata/stale")
			if err != nil {
				t.Fatal(err)
			}
			// Only emulation needs the repair, and only a second CPU brings the module.
			script, want := `echo 0 >/sys/devices/system/cpu/cpu1/online
				count=/sys/module/int3fix/parameters/repairs
				before=$(cat $count) && insmod "$0" && echo $(($(cat $count) - before))`, "1\n"
			if haveKVM() {
				script, want = "[ -e /sys/module/int3fix ] || echo absent", "absent\n"
			}
			var out strings.Builder
			status, err := Run(t.Context(), Config{Kernel: kernel, Stdout: &out, Stderr: &out}, "sh", "-ec", script, filepath.Join(built, "stale.ko"))
			if status != 0 || err != nil || out.String() != want {
				t.Errorf("Run = %d, %v, with output %q; want %q", status, err, &out, want)
			}
		})
	}
}

func TestSoftIWARP(t *testing.T) {
	kernel := debianKernel(t, "6.12")
	var out strings.Builder
	status, err := Run(t.Context(), Config{Kernel: kernel, CPUs: 1, SoftIWARP: true, Stdout: &out, Stderr: &out}, "rdma", "link")
	if err != nil || status != 0 || !strings.Contains(out.String(), "siw0/1 state ACTIVE") {
		t.Errorf("status %d, error %v, output:\n%s", status, err, &out)
	}
	byPath, err := FindKernel(t.Context(), kernel.image)
	if err == nil {
		_, err = byPath.SoftIWARP(t.Context())
	}
	if err == nil || !strings.Contains(err.Error(), "CONFIG_RDMA_SIW") {
		t.Errorf("a kernel with no siw module gave %v", err)
	}
}

func TestOutcome(t *testing.T) {
	for _, c := range []struct {
		console, status string
		timedOut        bool
		want            error
	}{
		{"[    0.1] Spectre V2 : WARNING: unprivileged eBPF\r\n", "0\n", false, nil},
		{"", "0\n", true, nil},
		{"", "", true, ErrTimeout},
		{"", "", false, ErrCrash},
		{"[    3.170800] Oops: int3: 0000 [#1] PREEMPT SMP NOPTI\r\n", "", false, ErrOops},
		{"x\r\n[   13.1] BUG: scheduling while atomic\r\n", "0\n", false, ErrOops},
		{"[    2.5][   T71] WARNING: CPU: 0 PID: 71 at lib/refcount.c:28\r\n", "0\n", false, ErrOops},
		{"[12345.1] kernel BUG at mm/slub.c:1!\r\n", "", true, ErrOops},
		{"[    9.1] general protection fault, probably for non-canonical address\r\n", "", false, ErrOops},
	} {
		job := t.TempDir()
		if err := errors.Join(
			os.WriteFile(filepath.Join(job, "console"), []byte(c.console), 0o600),
			os.WriteFile(filepath.Join(job, "status"), []byte(c.status), 0o600),
		); err != nil {
			t.Fatal(err)
		}
		if _, err := outcome(job, ending{timedOut: c.timedOut}); !errors.Is(err, c.want) {
			t.Errorf("%+v: got %v", c, err)
		}
	}
}

func TestBadConfigIsRefused(t *testing.T) {
	for want, config := range map[string]Config{
		"must not be negative": {Timeout: -1},
		"allows only 1":        {CPUs: 2, CountInstructions: true},
		"not NAME=VALUE":       {Env: []string{"NAME"}},
		`no adapter "mlx4"`:    {Adapters: []Adapter{MLX5, "mlx4"}},
		"the limit is 8":       {Adapters: slices.Repeat([]Adapter{EFA}, 9)},
		"Dir":                  {Dir: "testdata/missing"},
	} {
		if _, err := Run(t.Context(), config, "true"); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%+v: got %v, want %q", config, err, want)
		}
	}
	for path, want := range map[string]string{"missing": "nor a path", "testdata": "holds 0 files", "guest.go": "not an x86 bzImage"} {
		if _, err := openKernel(path); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("kernel %s: got %v, want %q", path, err, want)
		}
	}
}

func TestCancelledStepGivesTheContextsError(t *testing.T) {
	ctx, cancel := context.WithTimeout(t.Context(), 100*time.Millisecond)
	defer cancel()
	if _, err := output(ctx, "", nil, "sleep", "1000"); !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("got %v", err)
	}
}

func TestCacheIsFilledOnceAndWhole(t *testing.T) {
	t.Setenv("XDG_CACHE_HOME", t.TempDir())
	t.Setenv("HOME", t.TempDir())
	broken := errors.New("broken")
	if _, err := cached(t.Context(), "entry", func(string) error { return broken }); !errors.Is(err, broken) {
		t.Fatalf("got %v from a fill that failed", err)
	}
	const runners = 4
	fills, done := make(chan struct{}, runners), make(chan error)
	for range runners {
		go func() {
			dir, err := cached(t.Context(), "entry", func(dir string) error {
				fills <- struct{}{}
				return os.WriteFile(filepath.Join(dir, "file"), make([]byte, 1<<20), 0o600)
			})
			if err == nil {
				_, err = os.Stat(filepath.Join(dir, "file"))
			}
			done <- err
		}()
	}
	for range runners {
		if err := <-done; err != nil {
			t.Error(err)
		}
	}
	if len(fills) != 1 {
		t.Errorf("filled %d times", len(fills))
	}
}
