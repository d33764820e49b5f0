package main

import (
	"bytes"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
)

const host = "host"

type status string

// A test that started, and whose process ended first, has no status.
const passed, failed, skipped status = "pass", "fail", "skip"

// A result is what became of a test or a subtest in one job. With no test, it stands for the package.
type result struct {
	pkg, test, machine string
	build              build
	status             status
	output             string
	seconds            float64
}

func (r result) name() string   { return strings.TrimSpace(r.pkg + " " + r.test) }
func (r result) place() string  { return r.machine + string(r.build) }
func (r result) topLevel() bool { return r.test != "" && !strings.Contains(r.test, "/") }

func says(output string, reason rdmatest.Skip) bool { return strings.Contains(output, string(reason)) }

// parse returns whole, the package's result, and those of the tests in test2json's events. Nothing undoes a failure.
func parse(events []byte, whole result) ([]result, error) {
	tests := map[string]result{"": whole}
	for line := range bytes.Lines(events) {
		var e struct {
			Action       status
			Test, Output string
			Elapsed      float64
		}
		if err := json.Unmarshal(line, &e); err != nil {
			return nil, err
		} else if *verbose {
			fmt.Print(e.Output)
		}
		r, ok := tests[e.Test]
		if !ok {
			r = result{pkg: whole.pkg, test: e.Test, machine: whole.machine, build: whole.build}
		}
		if r.status != failed && (e.Action == passed || e.Action == failed || e.Action == skipped) {
			r.status = e.Action
		}
		if r.seconds += e.Elapsed; !strings.HasPrefix(e.Output, "=== ") {
			r.output += e.Output
		}
		tests[e.Test] = r
	}
	return slices.Collect(maps.Values(tests)), nil
}

// A failure is one reason why a test does not count as passed.
type failure struct{ name, why, output string }

// A verdict counts each test and subtest once, wherever it ran.
type verdict struct {
	passed, failed, leftOut int
	failures                []failure
}

// judge fails a test that passed nowhere only if the run was complete, or a program is missing.
func judge(results []result, complete bool) (v verdict) {
	tests := map[string][]result{}
	for _, r := range results {
		tests[r.name()] = append(tests[r.name()], r)
	}
	for _, name := range slices.Sorted(maps.Keys(tests)) {
		before, passes, reasons := len(v.failures), false, ""
		for _, r := range tests[name] {
			switch r.status {
			case passed:
				passes = true
			case skipped:
				reasons += r.place() + ": " + r.output
			case failed:
				v.failures = append(v.failures, failure{name, "failed on " + r.place(), r.output})
			default:
				v.failures = append(v.failures, failure{name, "did not finish on " + r.place(), r.output})
			}
		}
		if len(v.failures) == before && (complete && !passes || says(reasons, rdmatest.SkipProgram)) {
			v.failures = append(v.failures, failure{name, "skipped", reasons})
		}
		if len(v.failures) > before {
			v.failed++
		} else if !passes {
			v.leftOut++
		} else if tests[name][0].test != "" {
			v.passed++
		}
	}
	return v
}
