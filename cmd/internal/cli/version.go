package cli

import (
	"fmt"
	"runtime"
	"runtime/debug"
	"strings"
)

// version is set by a release's build: -ldflags "-X github.com/goverbs/goverbs/cmd/internal/cli.version=v1.2.3".
var version string

// Version returns the version that the build was given, or else its module's, or else its revision.
func Version() string {
	if version != "" {
		return version
	}
	build, _ := debug.ReadBuildInfo()
	return versionOf(build)
}

func versionOf(build *debug.BuildInfo) string {
	const unknown = "(devel)"
	if build == nil {
		return unknown
	}
	if v := build.Main.Version; v != "" && v != unknown {
		return v
	}
	found := unknown
	for _, s := range build.Settings {
		if s.Key == "vcs.revision" {
			found = s.Value
		} else if s.Key == "vcs.modified" && s.Value == "true" {
			found += "+dirty"
		}
	}
	return found
}

// versionLine is what --version prints. The synopsis starts with the command's name.
func (f *Flags) versionLine() string {
	name, _, _ := strings.Cut(f.synopsis, " ")
	return fmt.Sprintf("%s (goverbs) %s, %s, %s/%s\n", name, Version(), runtime.Version(), runtime.GOOS, runtime.GOARCH)
}
