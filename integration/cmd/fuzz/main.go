// Fuzz runs the module's fuzz targets, one on each core, and prints how often each was executed.
//
//	fuzz [-time 3m | -total 7m] [-run REGEXP] [PACKAGE...]
//
// It fails if any target does. The go command then leaves the input under the package's
// testdata/fuzz, where every later go test runs it.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"os/signal"
	"regexp"
	"runtime"
	"syscall"
	"text/tabwriter"
	"time"
)

type options struct {
	// dir is where the go command runs.
	dir         string
	packages    []string
	run         *regexp.Regexp
	each, total time.Duration
	jobs        int
	list        bool
}

func main() {
	o := options{run: regexp.MustCompile("")}
	flag.DurationVar(&o.each, "time", 3*time.Minute, "how long to run each target")
	flag.DurationVar(&o.total, "total", 0, "share this time among the targets, building included, in place of -time")
	flag.IntVar(&o.jobs, "jobs", runtime.GOMAXPROCS(0), "how many targets to run at once")
	flag.BoolVar(&o.list, "list", false, "only name the targets")
	flag.Func("run", "only the targets whose name, such as mad/sa.FuzzHeader, matches `REGEXP`", func(s string) (err error) {
		o.run, err = regexp.Compile(s)
		return err
	})
	flag.Parse()
	if o.packages = flag.Args(); len(o.packages) == 0 {
		o.packages = []string{"./..."}
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	err := run(ctx, &o, os.Stdout)
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "fuzz:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context, o *options, out io.Writer) error {
	if o.each <= 0 || o.total < 0 || o.jobs < 1 {
		return errors.New("-time, -total and -jobs must be above zero")
	}
	start := time.Now()
	targets, err := findTargets(ctx, o)
	if err != nil {
		return err
	}
	if o.list {
		for _, t := range targets {
			if _, err := fmt.Fprintln(out, t); err != nil {
				return err
			}
		}
		return nil
	}
	var results []result
	for r := range fuzzAll(ctx, o, targets, start) {
		results = append(results, r)
		verdict := "ok"
		if r.err != nil {
			verdict = fmt.Sprintf("FAIL: %v\n%s", r.err, r.output)
		}
		_, _ = fmt.Fprintf(out, "%d/%d %s %s\n", len(results), len(targets), r.target, verdict) // The table's writes fail too.
	}
	return errors.Join(report(out, targets, results), ctx.Err())
}

// report prints the table, and returns an error if a target failed.
func report(out io.Writer, targets []target, results []result) error {
	text := "\nTARGET\tTIME\tEXECUTIONS\tRESULT\n"
	var executions, failures int64
	for _, t := range targets {
		for _, r := range results {
			if r.target != t {
				continue
			}
			verdict := "ok"
			if r.err != nil {
				verdict = "FAIL"
				failures++
			}
			executions += r.executions
			text += fmt.Sprintf("%s\t%v\t%d\t%s\n", t, r.allowed.Round(time.Second), r.executions, verdict)
		}
	}
	text += fmt.Sprintf("\n%d targets, %d executions, %d failed\n", len(results), executions, failures)
	table := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	_, err := io.WriteString(table, text)
	if err = errors.Join(err, table.Flush()); err == nil && failures > 0 {
		err = fmt.Errorf("%d of %d targets failed", failures, len(results))
	}
	return err
}
