package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os/exec"
	"path/filepath"
	"strings"
	"time"

	"github.com/goverbs/goverbs/internal/rdmatest"
)

// A pkg is a package that has tests.
type pkg struct {
	path   string // its import path
	dir    string
	module string // its module's folder
}

// goCommand builds statically unless the race detector is wanted.
func goCommand(ctx context.Context, dir string, race bool, verb string, args ...string) *exec.Cmd {
	cgo := "CGO_ENABLED=0"
	if race {
		cgo, args = "CGO_ENABLED=1", append([]string{"-race"}, args...)
	}
	cmd := exec.CommandContext(ctx, "go", append([]string{verb}, args...)...)
	cmd.Dir = dir
	cmd.Env = append(cmd.Environ(), cgo)
	return cmd
}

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
		out, err := output(goCommand(ctx, dir, false, "list", "-e", "-f", format, pattern))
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

// testOnHost runs go test for the packages that choose picks.
func (d *driver) testOnHost(ctx context.Context, race bool, choose func(pkg) bool) error {
	byModule := map[string][]string{}
	for _, p := range d.packages {
		if choose(p) {
			byModule[p.module] = append(byModule[p.module], p.path)
		}
	}
	where := place{race: race}
	for module, paths := range byModule {
		fmt.Printf("%s: %d packages\n", where, len(paths))
		cmd := goCommand(ctx, module, race, "test",
			append([]string{"-json", "-count=1", "-timeout", d.timeout.String(), "-run", d.pattern}, paths...)...)
		cmd.Env = append(cmd.Env, rdmatest.DownloadEnv+"=1")
		if d.commands != "" {
			cmd.Env = append(cmd.Env, rdmatest.CommandsEnv+"="+d.commands)
		}
		if err := d.recordFrom(cmd, where, paths); err != nil {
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
	recordErr := d.ledger.record(events, where, d.echo)
	_, drainErr := io.Copy(io.Discard, events)
	waitErr := cmd.Wait()
	explained := false
	for _, path := range paths {
		if r := d.ledger.at(testID{pkg: path}, where); r.status == failed || r.status == unfinished {
			explained = true
			r.output += stderr.String()
		}
	}
	if waitErr != nil && !explained {
		return fmt.Errorf("%s: %w\n%s", strings.Join(cmd.Args, " "), waitErr, &stderr)
	}
	return errors.Join(recordErr, drainErr)
}

// cheapLibrary picks the packages worth a second run under the race detector.
func (d *driver) cheapLibrary(p pkg) bool {
	const cheap = 20 * time.Second
	name := strings.TrimPrefix(p.dir, d.root)
	r := d.ledger.at(testID{pkg: p.path}, place{})
	return r.status == passed && r.elapsed < cheap && !strings.HasPrefix(name, "/cmd/") && !strings.HasPrefix(name, "/integration")
}

// buildCommands builds cmd/*, once. A command that fails to build is a failure
// of its own, and does not keep the others' tests from running.
func (d *driver) buildCommands(ctx context.Context) error {
	if d.commands != "" {
		return nil
	}
	d.commands = filepath.Join(d.work, "bin")
	out, err := output(goCommand(ctx, d.root, false, "list", "-e", "-f", `{{if eq .Name "main"}}{{.ImportPath}}{{end}}`, "./cmd/..."))
	if err != nil {
		return err
	}
	for _, path := range strings.Fields(out) {
		if _, err := output(goCommand(ctx, d.root, false, "build", "-buildvcs=false", "-o", d.commands+"/", path)); err != nil {
			d.ledger.fail(testID{path, "[build]"}, place{}, err.Error())
		}
	}
	return nil
}
