package main

import (
	"bytes"
	"context"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"

	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
)

// A pkg is a package that has tests. Its name is its directory within the project.
type pkg struct{ name, dir string }

// A build is a way to compile tests.
type build string

const (
	usual build = ""                // with coverage counters, if the run measures coverage
	raced build = " with -race"     // with the race detector, and no counters
	plain build = " without -cover" // with neither, as users build
)

// goOutput builds statically, unless the race detector needs cgo.
func goOutput(ctx context.Context, dir string, args ...string) (string, error) {
	var stderr bytes.Buffer
	cmd := exec.CommandContext(ctx, "go", args...)
	cmd.Dir, cmd.Stderr = dir, &stderr
	if cmd.Env = append(cmd.Environ(), "CGO_ENABLED=0"); slices.Contains(args, "-race") {
		cmd.Env = append(cmd.Env, "CGO_ENABLED=1")
	}
	out, err := cmd.Output()
	if err != nil {
		return "", fmt.Errorf("go %s: %w\n%s%s", args[0], err, out, &stderr)
	}
	return strings.TrimSpace(string(out)), nil
}

// findPackages resolves patterns; none means all, nested modules included.
func (d *driver) findPackages(ctx context.Context, patterns []string) (packages []pkg, err error) {
	if len(patterns) == 0 {
		patterns = []string{d.root + "/..."}
		err = filepath.WalkDir(filepath.Join(d.root, "integration"), func(path string, _ fs.DirEntry, err error) error {
			if dir, name := filepath.Split(path); name == "go.mod" {
				patterns = append(patterns, dir+"...")
			} else if name == "testdata" {
				return filepath.SkipDir
			}
			return err
		})
	}
	for _, pattern := range patterns {
		dir := "" // Listing from the pattern's own directory finds the module it is in.
		if strings.HasPrefix(pattern, ".") || filepath.IsAbs(pattern) {
			dir = strings.TrimSuffix(pattern, "/...")
			pattern = "." + pattern[len(dir):]
		}
		out, err := goOutput(ctx, dir, "list", "-f", "{{if or .TestGoFiles .XTestGoFiles}}{{.Dir}}{{end}}", pattern)
		if err != nil {
			return nil, err
		}
		for line := range strings.Lines(out) {
			dir := strings.TrimSpace(line)
			if p := (pkg{strings.TrimPrefix(dir, d.root+"/"), dir}); !slices.Contains(packages, p) {
				packages = append(packages, p)
			}
		}
	}
	return packages, err
}

func (d *driver) binary(j job) string {
	return filepath.Join(d.work, "tests"+strings.ReplaceAll(string(j.build), " ", ""), j.name+".test")
}

// compile builds a job's test binary, unless it is there. It leaves vet to make lint.
func (d *driver) compile(ctx context.Context, j job) error {
	if _, err := os.Stat(d.binary(j)); err == nil {
		return nil
	}
	args := []string{"test", "-c", "-vet=off", "-ldflags=-w", "-o", d.binary(j)}
	if j.build == raced {
		args = append(args, "-race")
	} else if d.covers(j) {
		args = append(args, "-covermode=set", "-coverpkg="+module+"/...")
	}
	_, err := goOutput(ctx, j.dir, args...)
	return err
}

func (d *driver) covers(j job) bool { return j.build == usual && d.profile != "" }

// buildPrograms builds the commands as users get them, and the packages' C peers.
func (d *driver) buildPrograms(ctx context.Context, packages []pkg) error {
	commands, peers := filepath.Join(d.work, "bin"), filepath.Join(d.work, "c")
	d.env = append(d.env, rdmatest.CommandsEnv+"="+commands, rdmatest.CProgramsEnv+"="+peers)
	for _, p := range packages {
		sources, _ := fs.Glob(os.DirFS(p.dir), "testdata/*.c") // The pattern is sound.
		for _, source := range sources {
			if _, err := rdmatest.CompileC(filepath.Join(p.dir, source), peers); err != nil {
				return err
			}
		}
	}
	_, err := goOutput(ctx, d.root, "build", "-buildvcs=false", "-o", commands+"/", "./cmd/...")
	return err
}

// buildModules links integration/modules/* and siw into dir, for a Soft-RoCE guest.
func (d *driver) buildModules(ctx context.Context, m machine, dir string) error {
	if m.kind != rdmatest.SoftRoCE {
		return nil
	}
	recipes, _ := fs.Glob(os.DirFS(d.root), "integration/modules/*/Kbuild") // The pattern is sound.
	for _, recipe := range recipes {
		source := filepath.Join(d.root, filepath.Dir(recipe))
		built, err := m.kernel.BuildModule(ctx, source)
		if name := filepath.Base(source) + ".ko"; err == nil {
			err = os.Symlink(filepath.Join(built, name), filepath.Join(dir, name))
		}
		if err != nil {
			return err
		}
	}
	if !rdmatest.InSeries(m.kernel.Release(), rdmatest.SIWKernel) {
		return nil
	}
	siw, err := m.kernel.SoftIWARP(ctx)
	if err != nil {
		return err
	}
	return os.Symlink(siw, filepath.Join(dir, "siw.ko"))
}
