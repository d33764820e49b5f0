package main

import (
	"os"
	"strings"
	"testing"

	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
)

func TestTheREADMEShowsThisProgram(t *testing.T) {
	_, program, _ := strings.Cut(string(must(os.ReadFile("main.go"))), "\n")
	if !strings.Contains(string(must(os.ReadFile("../../../README.md"))), "```go\n"+program+"```") {
		t.Error("the README's program differs from main.go")
	}
}

func TestHello(t *testing.T) {
	rdmatest.NeedRC(t)
	if got := rdmatest.Printed(t, main); got != "hello\n" {
		t.Errorf("it printed %q", got)
	}
}
