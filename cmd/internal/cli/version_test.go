package cli

import (
	"errors"
	"os"
	"regexp"
	"runtime/debug"
	"strings"
	"testing"

	"github.com/goverbs/goverbs/cmd/internal/cmdtest"
	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
)

func TestVersionOf(t *testing.T) {
	revision := debug.BuildSetting{Key: "vcs.revision", Value: "abc123"}
	for want, build := range map[string]*debug.BuildInfo{
		"(devel)":      nil,
		"v1.2.3":       {Main: debug.Module{Version: "v1.2.3"}, Settings: []debug.BuildSetting{revision}},
		"abc123":       {Main: debug.Module{Version: "(devel)"}, Settings: []debug.BuildSetting{revision, {Key: "vcs.modified", Value: "false"}}},
		"abc123+dirty": {Settings: []debug.BuildSetting{revision, {Key: "vcs.modified", Value: "true"}}},
	} {
		if got := versionOf(build); got != want {
			t.Errorf("got %s, want %s", got, want)
		}
	}
}

func TestVersionGivenToTheBuild(t *testing.T) {
	version = "v9.8.7"
	defer func() { version = "" }()
	var out strings.Builder
	_, err := NewFlags("ibexample [HOST]", "").Parse([]string{"host", "--version", "--unknown"}, &out)
	if !errors.Is(err, ErrHelp) || !strings.HasPrefix(out.String(), "ibexample (goverbs) v9.8.7, go") {
		t.Errorf("got %q, %v", &out, err)
	}
}

func TestEveryCommandHasAVersion(t *testing.T) {
	entries, err := os.ReadDir("../..")
	if err != nil || len(entries) < 7 {
		t.Fatalf("found %d directories: %v", len(entries), err)
	}
	for _, entry := range entries {
		if name := entry.Name(); name != "internal" {
			out := cmdtest.Run(t, rdmatest.Command(t, name), "--version").Succeeds()
			if !regexp.MustCompile(`^` + name + ` \(goverbs\) \S+, go\S+, \w+/\w+\n$`).MatchString(out) {
				t.Errorf("%s --version printed %q", name, out)
			}
		}
	}
}
