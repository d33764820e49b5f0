package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"

	"github.com/goverbs/goverbs/internal/rdmatest"
)

// A pkg is a package that has tests.
type pkg struct {
	path   string // its import path
	dir    string
	module string // its module's folder
}

// goCommand builds statically.
func goCommand(ctx context.Context, dir string, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, "go", args...)
	cmd.Dir = dir
	cmd.Env = append(cmd.Environ(), "CGO_ENABLED=0")
	return cmd
}

// goTest leaves vet to make lint, and leaves out what only a debugger reads.
func (d *driver) goTest(ctx context.Context, module string, how build, args ...string) *exec.Cmd {
	flags := []string{"test", "-vet=off", "-ldflags=-w"}
	switch {
	case how == raced:
		flags = append(flags, "-race")
	case d.counts(how):
		flags = append(flags, "-covermode=set", "-coverpkg="+d.module+"/...")
	}
	cmd := goCommand(ctx, module, append(flags, args...)...)
	if how == raced {
		cmd.Env = append(cmd.Env, "CGO_ENABLED=1")
	}
	return cmd
}

// counts reports whether a build has coverage counters.
func (d *driver) counts(how build) bool { return how == usual && d.profile != "" }

func output(cmd *exec.Cmd) (string, error) {
	var stderr bytes.Buffer
	cmd.Stderr = &stderr
	out, err := cmd.Output()
	if err != nil {
		return "", fmt.Errorf("%s: %w\n%s", strings.Join(cmd.Args, " "), err, &stderr)
	}
	return strings.TrimSpace(string(out)), nil
}

// findPackages resolves patterns; none means all, nested modules included.
func (d *driver) findPackages(ctx context.Context, patterns []string) error {
	if len(patterns) == 0 {
		patterns = []string{d.root + "/..."}
		err := filepath.WalkDir(filepath.Join(d.root, "integration"), func(path string, entry fs.DirEntry, err error) error {
			switch {
			case err != nil:
				return err
			case entry.Name() == "testdata":
				return filepath.SkipDir
			case entry.Name() == "go.mod":
				patterns = append(patterns, filepath.Dir(path)+"/...")
			}
			return nil
		})
		if err != nil {
			return err
		}
	}
	const format = "{{if .Error}}!{{.Error}}{{else if or .TestGoFiles .XTestGoFiles}}{{.ImportPath}}\t{{.Dir}}\t{{.Module.Dir}}{{end}}"
	for _, pattern := range patterns {
		// Listing from the pattern's own folder finds the module it is in.
		dir := ""
		if strings.HasPrefix(pattern, ".") || filepath.IsAbs(pattern) {
			var tree bool
			dir, tree = strings.CutSuffix(pattern, "/...")
			if pattern = "."; tree {
				pattern = "./..."
			}
		}
		out, err := output(goCommand(ctx, dir, "list", "-e", "-f", format, pattern))
		if err != nil {
			return err
		}
		for line := range strings.Lines(out) {
			fields := strings.Split(strings.TrimSpace(line), "\t")
			if len(fields) != 3 {
				return errors.New(strings.TrimPrefix(strings.TrimSpace(line), "!"))
			}
			d.packages[fields[0]] = pkg{fields[0], fields[1], fields[2]}
		}
	}
	return nil
}

// testOnHost runs go test for the packages.
func (d *driver) testOnHost(ctx context.Context, how build, pattern string, packages ...pkg) error {
	byModule := map[string][]string{}
	for _, p := range packages {
		byModule[p.module] = append(byModule[p.module], p.path)
	}
	where := place{build: how}
	for _, module := range slices.Sorted(maps.Keys(byModule)) {
		paths := byModule[module]
		if len(paths) == 1 {
			fmt.Printf("%s: %s\n", where, d.short(paths[0]))
		} else {
			fmt.Printf("%s: %d packages\n", where, len(paths))
		}
		out, err := os.MkdirTemp(d.work, "host-")
		if err != nil {
			return err
		}
		args, profile := []string{"-json", "-count=1", "-timeout", d.timeout.String(), "-run", pattern}, filepath.Join(out, "cover")
		if d.counts(how) {
			args = append(args, "-coverprofile", profile)
		}
		cmd := d.goTest(ctx, module, how, append(args, paths...)...)
		cmd.Env = append(cmd.Env, rdmatest.DownloadEnv+"=1", rdmatest.KernelsEnv+"="+strings.Join(d.kernelNames, ","), "GOROOT="+d.goroot)
		if d.whole {
			cmd.Env = append(cmd.Env, rdmatest.CommandsEnv+"="+d.commands())
		}
		if err := errors.Join(d.recordFrom(cmd, where, paths), d.mergeProfile(profile)); err != nil {
			return err
		}
	}
	return nil
}

// recordFrom runs a command that prints test events for the packages.
func (d *driver) recordFrom(cmd *exec.Cmd, where place, paths []string) error {
	var stderr bytes.Buffer
	cmd.Stderr = &stderr
	events, err := cmd.StdoutPipe()
	if err != nil {
		return err
	}
	if err := cmd.Start(); err != nil {
		return err
	}
	// The events gather apart, so that no plan is made from half of a run.
	run := newLedger(nil, nil)
	recordErr := run.record(events, where, d.echo)
	_, drainErr := io.Copy(io.Discard, events)
	waitErr := cmd.Wait()
	explained := false
	for _, path := range paths {
		if r := run.at(testID{pkg: path}, where); r.status == failed || r.status == unfinished {
			explained = true
			r.output += stderr.String()
		}
	}
	d.update(func(l *ledger) { l.merge(run) })
	if waitErr != nil && !explained {
		return fmt.Errorf("%s: %w\n%s", strings.Join(cmd.Args, " "), waitErr, &stderr)
	}
	return errors.Join(recordErr, drainErr)
}

// commands returns the folder that buildCommands fills.
func (d *driver) commands() string { return filepath.Join(d.work, "bin") }

// buildCommands builds cmd/*, once, and never with counters: tests run what
// users get. A command that fails to build is a failure of its own, and does
// not keep the others' tests from running.
func (d *driver) buildCommands(ctx context.Context) error {
	return d.once(d.commands(), func() error {
		compile := func(pattern string) error {
			_, err := output(goCommand(ctx, d.root, "build", "-buildvcs=false", "-o", d.commands()+"/", pattern))
			return err
		}
		if compile("./cmd/...") == nil {
			return nil
		}
		out, err := output(goCommand(ctx, d.root, "list", "-e", "-f", `{{if eq .Name "main"}}{{.ImportPath}}{{end}}`, "./cmd/..."))
		for _, path := range strings.Fields(out) {
			if err := compile(path); err != nil {
				d.fail(testID{path, "[build]"}, place{}, err.Error())
			}
		}
		return err
	})
}
