package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/goverbs/goverbs/integration/guest"
	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
)

// A job is one run of a test binary.
type job struct {
	pkg
	build build
	skip  []string // the top-level tests to leave out
}

// jobScript runs the jobs that its arguments describe, five words each. A binary's own time
// limit dumps its goroutines; timeout's later SIGQUIT does so for one that is stuck before or
// after its tests. Counters are written in small pieces, which is too slow for a guest's /out.
const jobScript = `
out=$1 limit=$2 run=$3 n=0
shift 3
mkdir "$out/cover" && counters=$(mktemp -d) || exit
while [ $# -gt 0 ]; do
	echo "$1"
	read -r start _ </proc/uptime
	(cd "$2" && exec timeout --foreground -s QUIT -k 10 $((limit + 30)) "$3" -test.v=test2json -test.paniconexit0 \
		-test.timeout="${limit}s" -test.run="$run" $4 ${5:+-test.gocoverdir="$counters"}) >>"$out/$n.log" 2>&1
	status=$?
	read -r end _ </proc/uptime
	echo "$status $start $end" >"$out/$n.status"
	n=$((n + 1))
	shift 5
done
cp -r "$counters/." "$out/cover" && rm -r "$counters"`

// script returns the shell's arguments.
func (d *driver) script(machine, out string, short bool, jobs ...job) []string {
	args := []string{"-c", jobScript, "testall", out, strconv.Itoa(int(d.timeout.Seconds())), d.pattern}
	for _, j := range jobs {
		flags, cover := fmt.Sprintf("-test.short=%t -test.skip=^(%s)$", d.short || short, strings.Join(j.skip, "|")), ""
		if d.covers(j) {
			cover = "yes"
		}
		args = append(args, fmt.Sprint(place{machine, j.build}, ": ", j.name), j.dir, d.binary(j), flags, cover)
	}
	return args
}

func (d *driver) runOnHost(ctx context.Context, j job) error {
	out, err := os.MkdirTemp(d.work, "out-")
	if err := errors.Join(err, d.compile(ctx, j)); err != nil {
		return err
	}
	var kernels []string
	for _, m := range d.machines {
		kernels = append(kernels, m.kernelName)
	}
	cmd := exec.CommandContext(ctx, "sh", d.script(host, out, false, j)...)
	cmd.Stdout, cmd.Stderr = os.Stdout, os.Stderr
	cmd.Env = slices.Concat(os.Environ(), d.env, []string{
		rdmatest.DownloadEnv + "=1", rdmatest.KernelsEnv + "=" + strings.Join(slices.Compact(kernels), ","), "CGO_ENABLED=0",
		"GOCOVERDIR=" + out, // Without it, a test's child that has counters prints a warning.
	})
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	cmd.Cancel = func() error { return syscall.Kill(-cmd.Process.Pid, syscall.SIGTERM) }
	if err := cmd.Run(); err != nil {
		return fmt.Errorf("running %s: %w", j.name, err)
	}
	return d.collect(ctx, host, out, j)
}

func (d *driver) runInGuest(ctx context.Context, m machine, jobs []job) error {
	jobs = slices.DeleteFunc(slices.Clone(jobs), func(j job) bool { return j.build == raced && m.short })
	if len(jobs) == 0 {
		return nil
	}
	out, err := os.MkdirTemp(d.work, "out-")
	if err != nil {
		return err
	}
	if err := d.buildModules(ctx, m, out); err != nil {
		fmt.Printf("%v: tests that need a module will fail: %v\n", m, err)
	}
	env := slices.Concat(d.env, []string{rdmatest.ModulesEnv + "=" + out})
	if d.soak > 0 { // It has time for two guests side by side.
		env = append(env, fmt.Sprint(rdmatest.SoakVariable, "=", d.soak*2/time.Duration(max(2, len(d.machines)))))
	}
	status, err := guest.Run(ctx, guest.Config{
		Kernel: m.kernel, Adapters: adapters[m.kind], Dir: d.root, OutDir: out, Stdout: os.Stdout, Stderr: os.Stdout,
		Env: env, Timeout: 5*time.Minute + time.Duration(len(jobs))*(d.timeout+time.Minute),
	}, "sh", d.script(m.String(), "/out", m.short, jobs...)...)
	if _, ok := errors.AsType[*guest.Error](err); err != nil && !ok {
		return err
	}
	if err == nil && status != 0 {
		err = fmt.Errorf("the script that runs the tests ended with status %d", status)
	}
	if err != nil {
		d.ledger.enter(testID{"integration/guest", "[kernel]"}, place{machine: m.String()}, result{failed, err.Error(), 0})
	}
	return d.collect(ctx, m.String(), out, jobs...)
}

// collect enters what the script left in out.
func (d *driver) collect(ctx context.Context, machine, out string, jobs ...job) error {
	for n, j := range jobs {
		stem, where := filepath.Join(out, strconv.Itoa(n)), place{machine, j.build}
		log, err := os.Open(stem + ".log")
		if err != nil {
			d.ledger.enter(testID{pkg: j.name}, where, result{failed, "the guest stopped before this package's tests\n", 0})
			continue
		}
		cmd := exec.CommandContext(ctx, "go", "tool", "test2json", "-t")
		cmd.Stdin = log
		events, err := cmd.Output()
		if err := errors.Join(err, log.Close(), d.ledger.record(j.name, where, events, d.verbose)); err != nil {
			return fmt.Errorf("reading the output of %s: %w", j.name, err)
		}
		var status int
		var start, end float64
		text, _ := os.ReadFile(stem + ".status") // Without it, the scan fails.
		r := result{status: passed}
		if _, err := fmt.Sscan(string(text), &status, &start, &end); err != nil {
			r = result{failed, "the guest stopped during this package's tests\n", 0}
		} else if r.seconds = end - start; status != 0 {
			r.status, r.output = failed, fmt.Sprintf("exit status %d\n", status)
		}
		d.ledger.enter(testID{pkg: j.name}, where, r)
	}
	return nil
}
