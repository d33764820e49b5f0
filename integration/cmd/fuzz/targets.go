package main

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"go/ast"
	"go/parser"
	"go/token"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"
)

// A target is a Fuzz function.
type target struct {
	// pkg is the package's path within the module, and dir its directory.
	pkg, dir, name string
}

func (t target) String() string { return t.pkg + "." + t.name }

func goCommand(ctx context.Context, dir string, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, "go", args...)
	cmd.Dir, cmd.WaitDelay = dir, 10*time.Second
	cmd.Cancel = func() error { return cmd.Process.Signal(os.Interrupt) }
	return cmd
}

// findTargets reads the test files, which is far quicker than building them to ask.
func findTargets(ctx context.Context, o *options) (targets []target, err error) {
	var complaints bytes.Buffer
	list := goCommand(ctx, o.dir, append([]string{"list", "-json=ImportPath,Dir,Module,TestGoFiles,XTestGoFiles"}, o.packages...)...)
	list.Stderr = &complaints
	listing, err := list.Output()
	if err != nil {
		return nil, fmt.Errorf("go list: %w\n%s", err, &complaints)
	}
	for packages := json.NewDecoder(bytes.NewReader(listing)); packages.More(); {
		var p struct {
			ImportPath, Dir           string
			Module                    struct{ Path string }
			TestGoFiles, XTestGoFiles []string
		}
		if err := packages.Decode(&p); err != nil {
			return nil, fmt.Errorf("go list: %w", err)
		}
		for _, name := range slices.Concat(p.TestGoFiles, p.XTestGoFiles) {
			file, err := parser.ParseFile(token.NewFileSet(), filepath.Join(p.Dir, name), nil, parser.SkipObjectResolution)
			if err != nil {
				return nil, err
			}
			for _, declaration := range file.Decls {
				if f, ok := declaration.(*ast.FuncDecl); ok && f.Recv == nil && targetName.MatchString(f.Name.Name) {
					targets = append(targets, target{strings.TrimPrefix(p.ImportPath, p.Module.Path+"/"), p.Dir, f.Name.Name})
				}
			}
		}
	}
	if targets = slices.DeleteFunc(targets, func(t target) bool { return !o.run.MatchString(t.String()) }); len(targets) == 0 {
		return nil, fmt.Errorf("no fuzz target in %s matches %q", strings.Join(o.packages, " "), o.run)
	}
	return targets, nil
}

var (
	targetName = regexp.MustCompile(`^Fuzz($|\P{Ll})`)
	progress   = regexp.MustCompile(`(?m)^fuzz: elapsed: .*\n`)
	executions = regexp.MustCompile(`execs: (\d+)`)
)

type result struct {
	target     target
	allowed    time.Duration
	executions int64
	err        error
	// output is what the go command printed, without its reports of progress.
	output []byte
}

// shortest is what a target gets even when the total has been used up.
const shortest = 2 * time.Second

// share divides what is left of the total among the targets that have not begun. So time that went
// on building comes out of the later ones'.
func share(left time.Duration, waiting, jobs int) time.Duration {
	rounds := (waiting + jobs - 1) / jobs
	return max(left/time.Duration(rounds), shortest).Round(time.Second / 10)
}

// fuzzAll gives each result as it comes, and begins no more targets once ctx is done.
func fuzzAll(ctx context.Context, o *options, targets []target, start time.Time) <-chan result {
	results, cores := make(chan result), make(chan struct{}, o.jobs)
	go func() {
		defer close(results)
		var running sync.WaitGroup
		defer running.Wait()
		for i, t := range targets {
			if cores <- struct{}{}; ctx.Err() != nil {
				return
			}
			allowed := o.each
			if o.total > 0 {
				allowed = share(o.total-time.Since(start), len(targets)-i, o.jobs)
			}
			running.Go(func() {
				results <- fuzz(ctx, t, allowed, max(o.jobs/len(targets), 1))
				<-cores
			})
		}
	}()
	return results
}

func fuzz(ctx context.Context, t target, allowed time.Duration, workers int) result {
	// Left alone, the fuzzer spends up to a minute on shrinking each input that reaches new code.
	output, err := goCommand(ctx, t.dir, "test", "-vet=off", "-run=^$", "-fuzz=^"+t.name+"$", "-fuzztime="+allowed.String(),
		"-fuzzminimizetime=200x", "-parallel="+strconv.Itoa(workers), ".").CombinedOutput()
	r := result{target: t, allowed: allowed, err: err, output: progress.ReplaceAll(output, nil)}
	if counts := executions.FindAllSubmatch(output, -1); counts != nil {
		r.executions, _ = strconv.ParseInt(string(counts[len(counts)-1][1]), 10, 64)
	}
	switch {
	case ctx.Err() != nil:
		r.err = ctx.Err()
	case err != nil && r.executions > 0 && onlyOutOfTime.Match(r.output):
		r.err = nil
	case err == nil && !progress.Match(output):
		r.err = errors.New("it was skipped")
	}
	return r
}

// onlyOutOfTime is how the fuzzer now and then reports the end of -fuzztime, with no input to blame.
var onlyOutOfTime = regexp.MustCompile(`\A--- FAIL: \w+ \(.*\)\n\s+context deadline exceeded\nFAIL\n`)
