package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/goverbs/goverbs/integration/guest"
	"github.com/goverbs/goverbs/internal/rdmatest"
)

// A job is one run of a test binary in a guest.
type job struct {
	pkg     pkg
	where   place
	binary  string
	pattern string
}

// jobScript runs the jobs that its arguments describe, five words each. A
// binary's own time limit dumps its goroutines; timeout's later SIGQUIT does so
// for one that is stuck before or after its tests. A profile is written a line
// at a time, which is too slow for /out.
const jobScript = `
limit=$1 n=0
shift
while [ $# -gt 0 ]; do
	echo "$1"
	read -r start _ </proc/uptime
	(cd "$2" && exec timeout -s QUIT -k 10 $((limit + 30)) \
		"$3" -test.v=test2json -test.paniconexit0 -test.timeout="${limit}s" -test.run="$4" $5) >>/out/$n.log 2>&1
	status=$?
	read -r end _ </proc/uptime
	[ ! -e ` + guestProfile + ` ] || mv ` + guestProfile + ` /out/$n.cover
	echo "$status $start $end" >/out/$n.status
	n=$((n + 1))
	shift 5
done`

const guestProfile = "/scratch/testall.cover"

// testInGuest boots the kernel once for all that todo has for it.
func (d *driver) testInGuest(ctx context.Context, kernel *guest.Kernel, todo map[place][]testID) error {
	var jobs []job
	for _, how := range []build{usual, raced, ordinary} {
		where := place{kernel.Release(), how}
		jobs = append(jobs, d.jobs(ctx, where, todo[where])...)
	}
	if len(jobs) == 0 {
		return ctx.Err()
	}
	out, err := os.MkdirTemp(d.work, "guest-")
	if err != nil {
		return err
	}
	env, err := d.provide(ctx, kernel, jobs, filepath.Join(out, "modules"))
	if err != nil {
		return err
	}
	args := []string{"-c", jobScript, "testall", strconv.Itoa(int(d.timeout.Seconds()))}
	for _, j := range jobs {
		flags := ""
		if d.counts(j.where.build) {
			flags = "-test.gocoverdir=/scratch -test.coverprofile=" + guestProfile
		}
		args = append(args, fmt.Sprintf("%s: %s", j.where, d.short(j.pkg.path)), j.pkg.dir, j.binary, j.pattern, flags)
	}
	status, err := guest.Run(ctx, guest.Config{
		Kernel: kernel, Dir: d.root, Env: env, OutDir: out, Stdout: os.Stdout, Stderr: os.Stdout,
		Timeout: 5*time.Minute + time.Duration(len(jobs))*(d.timeout+time.Minute),
	}, "sh", args...)
	if _, ok := errors.AsType[*guest.Error](err); err != nil && !ok {
		return err
	}
	if err == nil && status != 0 {
		err = fmt.Errorf("the script that runs the tests ended with status %d", status)
	}
	if err != nil {
		d.fail(testID{"integration/guest", "[kernel]"}, place{kernel: kernel.Release()}, err.Error())
	}
	for n, j := range jobs {
		if err := d.collect(ctx, j, filepath.Join(out, strconv.Itoa(n))); err != nil {
			return err
		}
	}
	return nil
}

func byPackage(ids []testID) map[string][]testID {
	groups := map[string][]testID{}
	for _, id := range ids {
		groups[id.pkg] = append(groups[id.pkg], id)
	}
	return groups
}

// jobs builds the test binaries for one place, unless another guest has.
func (d *driver) jobs(ctx context.Context, where place, ids []testID) []job {
	groups := byPackage(ids)
	var jobs []job
	for _, path := range slices.Sorted(maps.Keys(groups)) {
		p := d.packages[path]
		binary := filepath.Join(d.work, fmt.Sprint("build-", where.build), path, filepath.Base(path)+".test")
		err := d.once(binary, func() error {
			_, err := output(d.goTest(ctx, p.module, where.build, "-c", "-o", binary, path))
			return err
		})
		if err != nil {
			d.fail(testID{pkg: path}, where, err.Error())
			continue
		}
		jobs = append(jobs, job{p, where, binary, runPattern(groups[path], d.pattern)})
	}
	return jobs
}

// provide builds commands, modules and C programs if a job can ask for them, which
// shows in whether the linker kept the function that asks. It returns the
// environment that tells the tests where they are.
func (d *driver) provide(ctx context.Context, kernel *guest.Kernel, jobs []job, modules string) ([]string, error) {
	var wantCommands, wantModules, wantSIW bool
	cPrograms := filepath.Join(d.work, "c")
	for _, j := range jobs {
		binary, err := os.ReadFile(j.binary)
		if err != nil {
			return nil, err
		}
		if bytes.Contains(binary, []byte("internal/rdmatest.CProgram\x00")) {
			d.buildCPrograms(j.pkg, cPrograms)
		}
		wantCommands = wantCommands || bytes.Contains(binary, []byte("internal/rdmatest.Command\x00"))
		wantModules = wantModules || bytes.Contains(binary, []byte("internal/rdmatest.LoadModule\x00"))
		wantSIW = wantSIW || bytes.Contains(binary, []byte("internal/rdmatest.NeedSIW\x00"))
	}
	if wantCommands {
		if err := d.buildCommands(ctx); err != nil {
			return nil, err
		}
	}
	if wantModules {
		if err := d.buildModules(ctx, kernel, modules); err != nil {
			return nil, err
		}
	}
	env := []string{rdmatest.CommandsEnv + "=" + d.commands(), rdmatest.ModulesEnv + "=" + modules, rdmatest.CProgramsEnv + "=" + cPrograms}
	for _, name := range []string{rdmatest.SoakVariable, rdmatest.SeedVariable} {
		if value := os.Getenv(name); value != "" {
			env = append(env, name+"="+value)
		}
	}
	if wantSIW && rdmatest.InSeries(kernel.Release(), rdmatest.SIWKernel) {
		if siw, err := kernel.SoftIWARP(ctx); err != nil {
			d.fail(testID{"integration/guest", "[build siw]"}, place{kernel: kernel.Release()}, err.Error())
		} else {
			env = append(env, rdmatest.SIWEnv+"="+siw)
		}
	}
	return env, nil
}

// buildCPrograms builds a package's testdata/*.c into dir.
func (d *driver) buildCPrograms(p pkg, dir string) {
	sources, _ := fs.Glob(os.DirFS(p.dir), "testdata/*.c") // The pattern is sound.
	for _, source := range sources {
		source = filepath.Join(p.dir, source)
		// The test that wants a program tries again, and reports the failure.
		_ = d.once(source, func() error {
			_, err := rdmatest.CompileC(source, dir)
			return err
		})
	}
}

// buildModules builds integration/modules/*, and links the results into dir.
func (d *driver) buildModules(ctx context.Context, kernel *guest.Kernel, dir string) error {
	recipes, err := fs.Glob(os.DirFS(d.root), "integration/modules/*/Kbuild")
	if err != nil {
		return err
	}
	if err := os.Mkdir(dir, 0o755); err != nil {
		return err
	}
	for _, recipe := range recipes {
		source := filepath.Dir(recipe)
		built, err := kernel.BuildModule(ctx, filepath.Join(d.root, source))
		if err != nil {
			d.fail(testID{source, "[build]"}, place{kernel: kernel.Release()}, err.Error())
			continue
		}
		name := filepath.Base(source) + ".ko"
		if err := os.Symlink(filepath.Join(built, name), filepath.Join(dir, name)); err != nil {
			return err
		}
	}
	return nil
}

// collect enters what a job left in STEM.log, STEM.status and STEM.cover.
func (d *driver) collect(ctx context.Context, j job, stem string) error {
	log, err := os.ReadFile(stem + ".log")
	if errors.Is(err, fs.ErrNotExist) {
		return nil // the guest failed first, and the tests count as not run
	} else if err != nil {
		return err
	}
	cmd := goCommand(ctx, d.root, "tool", "test2json", "-t", "-p", j.pkg.path)
	cmd.Stdin = bytes.NewReader(log)
	if err := d.recordFrom(cmd, j.where, []string{j.pkg.path}); err != nil {
		return err
	}
	id := testID{pkg: j.pkg.path}
	var status int
	var start, end float64
	text, err := os.ReadFile(stem + ".status")
	if err == nil {
		_, err = fmt.Sscan(strings.TrimSpace(string(text)), &status, &start, &end)
	}
	if err != nil {
		d.fail(id, j.where, "the guest stopped during this package's tests\n")
	} else if status != 0 {
		d.fail(id, j.where, fmt.Sprintf("exit status %d\n", status))
	}
	d.update(func(l *ledger) { l.at(id, j.where).elapsed += time.Duration((end - start) * float64(time.Second)) })
	return d.mergeProfile(stem + ".cover")
}
