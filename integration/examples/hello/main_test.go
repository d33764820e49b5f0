package main

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/goverbs/goverbs/internal/rdmatest"
)

func TestTheREADMEShowsThisProgram(t *testing.T) {
	_, program, _ := strings.Cut(string(must(os.ReadFile("main.go"))), "\n")
	if !strings.Contains(string(must(os.ReadFile("../../../README.md"))), "```go\n"+program+"```") {
		t.Error("the README's program differs from main.go")
	}
}

func TestHello(t *testing.T) {
	rdmatest.NeedGuest(t)
	stdout, file := os.Stdout, must(os.Create(filepath.Join(t.TempDir(), "output")))
	defer file.Close()
	os.Stdout = file
	main()
	os.Stdout = stdout
	if got := string(must(os.ReadFile(file.Name()))); got != "hello\n" {
		t.Errorf("it printed %q", got)
	}
}
