package main

import (
	"bytes"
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
	pkg   string
	build build
	skip  []string // the top-level tests to leave out
}

func (j job) covered() bool { return j.build == usual && *profile != "" }

// retry returns a job for the top-level tests that skipped, or had a subtest skip, for reasons that
// want accepts. It returns none if there are none. No other build or machine helps a test that is
// too slow or lacks a program.
func (j job) retry(results []result, how build, want func(why string) bool) []job {
	skips, skip := map[string]string{}, slices.Clone(j.skip)
	for _, r := range results {
		if top, _, _ := strings.Cut(r.test, "/"); r.status == skipped && !says(r.output, rdmatest.SkipSlow) && !says(r.output, rdmatest.SkipProgram) {
			skips[top] += r.output
		}
	}
	for _, r := range results {
		if r.topLevel() && (skips[r.test] == "" || !want(skips[r.test])) {
			skip = append(skip, r.test)
			delete(skips, r.test)
		}
	}
	if len(skips) == 0 {
		return nil
	}
	return []job{{j.pkg, how, skip}}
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
func (d *driver) script(m machine, out string, jobs ...job) []string {
	args := []string{"-c", jobScript, "testall", out, strconv.Itoa(int((*timeout + d.soak).Seconds())), *pattern}
	for _, j := range jobs {
		flags, cover := fmt.Sprintf("-test.short=%t -test.skip=^(%s)$", *short || m.short, strings.Join(j.skip, "|")), ""
		if j.covered() {
			cover = "yes"
		}
		args = append(args, m.name+string(j.build)+": "+j.pkg, filepath.Join(d.root, j.pkg), d.binary(j), flags, cover)
	}
	return args
}

func (d *driver) runOnHost(ctx context.Context, j job) ([]result, error) {
	out, err := os.MkdirTemp(d.work, "out-")
	if err := errors.Join(err, d.compile(ctx, j)); err != nil {
		return nil, err
	}
	cmd := exec.CommandContext(ctx, "sh", d.script(machine{name: host}, out, j)...)
	cmd.Stdout, cmd.Stderr = os.Stdout, os.Stderr
	// Without GOCOVERDIR, a test's child that has counters prints a warning.
	cmd.Env = slices.Concat(os.Environ(), d.env, []string{rdmatest.DownloadEnv + "=1", "CGO_ENABLED=0", "GOCOVERDIR=" + out})
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	cmd.Cancel = func() error { return syscall.Kill(-cmd.Process.Pid, syscall.SIGTERM) }
	if err := cmd.Run(); err != nil {
		return nil, fmt.Errorf("running %s: %w", j.pkg, err)
	}
	return d.collect(ctx, host, j, filepath.Join(out, "0"))
}

func (d *driver) runInGuest(ctx context.Context, m machine, jobs []job) error {
	jobs = slices.DeleteFunc(jobs, func(j job) bool { return j.build == raced && m.short })
	out, err := os.MkdirTemp(d.work, "out-")
	if err != nil || len(jobs) == 0 {
		return err
	}
	env := slices.Clone(d.env)
	if m.kind == rdmatest.SoftRoCE {
		modules, err := d.buildModules(ctx, m)
		if env = append(env, rdmatest.ModulesEnv+"="+strings.Join(modules, ":")); err != nil {
			fmt.Printf("%s: tests that need a module will fail: %v\n", m.name, err)
		}
	}
	if d.soak > 0 { // It has time for two guests side by side.
		env = append(env, fmt.Sprint(rdmatest.SoakVariable, "=", d.soak*2/time.Duration(max(2, len(d.machines)))))
	}
	status, err := guest.Run(ctx, guest.Config{
		Kernel: m.kernel, Adapters: adapters[m.kind], Dir: d.root, OutDir: out, Stdout: os.Stdout, Stderr: os.Stdout,
		Env: env, Timeout: 5*time.Minute + time.Duration(len(jobs))*(*timeout+d.soak+time.Minute),
	}, "sh", d.script(m, "/out", jobs...)...)
	if _, ok := errors.AsType[*guest.Error](err); err != nil && !ok {
		return err
	} else if err == nil && status != 0 {
		err = fmt.Errorf("the script that runs the tests ended with status %d", status)
	}
	if err != nil {
		d.add(result{pkg: "integration/guest", test: "[kernel]", machine: m.name, status: failed, output: err.Error()})
	}
	for n, j := range jobs {
		if _, err := d.collect(ctx, m.name, j, filepath.Join(out, strconv.Itoa(n))); err != nil {
			return err
		}
	}
	return nil
}

// collect adds the results of a job, from the files that the script left at stem, and returns them.
func (d *driver) collect(ctx context.Context, machine string, j job, stem string) ([]result, error) {
	log, _ := os.ReadFile(stem + ".log") // If either file is missing, so is the status.
	ending, _ := os.ReadFile(stem + ".status")
	whole := result{pkg: j.pkg, machine: machine, build: j.build, status: passed}
	var status int
	var start float64
	if _, err := fmt.Sscan(string(ending), &status, &start, &whole.seconds); err != nil {
		whole.status, whole.output = failed, "the guest stopped before this package's tests ended\n"
	} else if whole.seconds -= start; status != 0 {
		whole.status, whole.output = failed, fmt.Sprintf("exit status %d\n", status)
	}
	cmd := exec.CommandContext(ctx, "go", "tool", "test2json", "-t")
	cmd.Stdin = bytes.NewReader(log)
	events, err := cmd.Output()
	results, parseErr := parse(events, whole)
	if err := errors.Join(err, parseErr); err != nil {
		return nil, fmt.Errorf("reading the output of %s: %w", j.pkg, err)
	}
	d.add(results...)
	return results, nil
}
