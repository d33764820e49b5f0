package main

import (
	"cmp"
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

// A build is a way to compile tests.
type build string

const (
	usual build = ""                // with coverage counters, if the run measures coverage
	raced build = " with -race"     // with the race detector, and no counters
	plain build = " without -cover" // with neither, as users build
)

// goOutput runs the go command. It builds statically, unless the race detector needs cgo.
func goOutput(ctx context.Context, dir string, args ...string) (string, error) {
	cmd := exec.CommandContext(ctx, "go", args...)
	cmd.Dir, cmd.Stderr = dir, os.Stderr
	if cmd.Env = append(cmd.Environ(), "CGO_ENABLED=0"); slices.Contains(args, "-race") {
		cmd.Env = append(cmd.Env, "CGO_ENABLED=1")
	}
	out, err := cmd.Output()
	if err != nil {
		return "", fmt.Errorf("go %s in %s: %w\n%s", args[0], cmp.Or(dir, "."), err, out)
	}
	return strings.TrimSpace(string(out)), nil
}

// findPackages returns the directories, within the project, of the matching packages that have tests.
func (d *driver) findPackages(ctx context.Context, patterns []string) (packages []string, err error) {
	if len(patterns) == 0 {
		patterns = []string{d.root + "/..."}
		err = filepath.WalkDir(filepath.Join(d.root, "integration"), func(path string, _ fs.DirEntry, err error) error {
			if dir, name := filepath.Split(path); name == "go.mod" && !strings.Contains(dir[len(d.root):], "/testdata/") {
				patterns = append(patterns, dir+"...")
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
		out, listErr := goOutput(ctx, dir, "list", "-f", "{{if or .TestGoFiles .XTestGoFiles}}{{.Dir}}{{end}}", pattern)
		packages, err = append(packages, strings.Fields(strings.ReplaceAll(out, d.root+"/", ""))...), cmp.Or(err, listErr)
	}
	slices.Sort(packages)
	return slices.Compact(packages), err
}

func (d *driver) binary(j job) string {
	return filepath.Join(d.work, "tests"+strings.ReplaceAll(string(j.build), " ", ""), j.pkg+".test")
}

// compile builds a job's test binary, unless it is there. It leaves vet to make lint.
func (d *driver) compile(ctx context.Context, j job) error {
	if _, err := os.Stat(d.binary(j)); err == nil {
		return nil
	}
	args := []string{"test", "-c", "-vet=off", "-ldflags=-w", "-o", d.binary(j)}
	if j.build == raced {
		args = append(args, "-race")
	} else if j.covered() {
		args = append(args, "-covermode=set", "-coverpkg="+module+"/...")
	}
	_, err := goOutput(ctx, filepath.Join(d.root, j.pkg), args...)
	return err
}

// buildPrograms builds the commands as users get them, and the packages' C peers.
func (d *driver) buildPrograms(ctx context.Context, packages []string) error {
	commands, peers := filepath.Join(d.work, "bin"), filepath.Join(d.work, "c")
	goroot, err := goOutput(ctx, "", "env", "GOROOT") // A test built with -trimpath cannot find it.
	d.env = append(d.env, "GOROOT="+goroot, rdmatest.SeedVariable+"="+os.Getenv(rdmatest.SeedVariable),
		rdmatest.CommandsEnv+"="+commands, rdmatest.CProgramsEnv+"="+peers)
	for _, pkg := range packages {
		sources, _ := fs.Glob(os.DirFS(d.root), pkg+"/testdata/*.c") // The pattern is sound.
		for _, source := range sources {
			if _, err := rdmatest.CompileC(filepath.Join(d.root, source), peers); err != nil {
				return err
			}
		}
	}
	_, buildErr := goOutput(ctx, d.root, "build", "-buildvcs=false", "-o", commands+"/", "./cmd/...")
	return cmp.Or(err, buildErr)
}

// buildModules returns the paths of integration/modules/* and of siw, built for a Soft-RoCE guest.
func (d *driver) buildModules(ctx context.Context, m machine) (paths []string, err error) {
	recipes, _ := fs.Glob(os.DirFS(d.root), "integration/modules/*/Kbuild") // The pattern is sound.
	for _, recipe := range recipes {
		source := filepath.Join(d.root, filepath.Dir(recipe))
		dir, err := m.kernel.BuildModule(ctx, source)
		if err != nil {
			return paths, err
		}
		paths = append(paths, filepath.Join(dir, filepath.Base(source)+".ko"))
	}
	if !rdmatest.InSeries(m.kernel.Release(), rdmatest.SIWKernel) {
		return paths, nil
	}
	siw, err := m.kernel.SoftIWARP(ctx)
	return append(paths, siw), err
}
