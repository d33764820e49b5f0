package main

import (
	"os"
	"regexp"
	"strings"
	"testing"

	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
	"github.com/goverbs/goverbs/rdmacm"
)

// shown returns the tutorial's blocks in one language, in order.
func shown(language string) (blocks []string) {
	page := string(must(os.ReadFile("../../../docs/tutorial.md")))
	for _, match := range regexp.MustCompile("(?s)```"+language+"\n(.*?)```").FindAllStringSubmatch(page, -1) {
		blocks = append(blocks, match[1])
	}
	return blocks
}

func TestTheTutorialShowsThisProgram(t *testing.T) {
	_, program, _ := strings.Cut(string(must(os.ReadFile("main.go"))), "\n")
	if strings.Join(shown("go"), "\n") != program {
		t.Error("the Go blocks of docs/tutorial.md, joined by empty lines, differ from main.go")
	}
}

func TestTheProgramPrintsWhatTheTutorialShows(t *testing.T) {
	rdmatest.NeedRC(t)
	ln := must(rdmacm.Listen(":0", nil))
	defer ln.Close()
	got := rdmatest.Printed(t, func() {
		served := make(chan struct{})
		go func() {
			defer close(served)
			server(t.Context(), ln)
		}()
		client(t.Context(), ln.Addr().String())
		<-served
	})
	if want := strings.Join(shown("text"), ""); got != want {
		t.Errorf("it printed:\n%swant:\n%s", got, want)
	}
}
