package main

import (
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
)

const sample = `package sample

import "testing"

func FuzzSound(f *testing.F) { f.Fuzz(func(*testing.T, byte) {}) }

func FuzzSkipped(f *testing.F) { f.Skip() }

func FuzzBroken(f *testing.F) {
	f.Add(byte(0))
	f.Fuzz(func(t *testing.T, b byte) {
		if b != 0 {
			t.Fatal("not zero")
		}
	})
}

func Fuzzy() {}
`

func TestRun(t *testing.T) {
	rdmatest.Slow(t)
	dir := t.TempDir()
	for name, text := range map[string]string{"go.mod": "module sample\n", "sample_test.go": sample} {
		if err := os.WriteFile(filepath.Join(dir, name), []byte(text), 0o644); err != nil {
			t.Fatal(err)
		}
	}
	for _, c := range []struct {
		run          string
		each         time.Duration
		list         bool
		output, fail string
	}{
		{"", time.Hour, true, `^sample.FuzzSound\nsample.FuzzSkipped\nsample.FuzzBroken\n$`, ""},
		{"Sound", time.Second, false, `sample.FuzzSound +1s +\d+ +ok\n\n1 targets, \d+ executions, 0 failed`, ""},
		{"Broken|Skipped", time.Hour, false, `(?s)not zero.*testdata/fuzz/FuzzBroken/.*FuzzSkipped .* FAIL\n.*FuzzBroken .* FAIL\n`, "2 of 2 targets failed"},
		{"Absent", time.Hour, false, `^$`, `no fuzz target in ./... matches "Absent"`},
	} {
		var out strings.Builder
		err := run(t.Context(), &options{dir: dir, packages: []string{"./..."}, run: regexp.MustCompile(c.run), each: c.each, jobs: 1, list: c.list}, &out)
		if (err == nil) != (c.fail == "") || err != nil && err.Error() != c.fail || !regexp.MustCompile(c.output).MatchString(out.String()) {
			t.Errorf("-run %q gave %v, and printed:\n%s", c.run, err, &out)
		}
	}
}

func TestShare(t *testing.T) {
	for _, c := range []struct {
		left          time.Duration
		waiting, jobs int
		want          time.Duration
	}{
		{7 * time.Minute, 28, 2, 30 * time.Second},
		{time.Minute, 3, 2, 30 * time.Second},
		{time.Minute, 1, 8, time.Minute},
		{-time.Minute, 5, 2, shortest},
	} {
		if got := share(c.left, c.waiting, c.jobs); got != c.want {
			t.Errorf("%+v gave %v", c, got)
		}
	}
}
