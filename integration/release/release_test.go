// Package release tests what users get: the README's steps, on the module as go fetches it, and the archives.
package release

import (
	"bytes"
	"debug/elf"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
)

const (
	module  = "github.com/goverbs/goverbs"
	version = "v0.0.1"
	root    = "../.."
)

var commands = []string{"ibinfo", "ibperf", "ibpingpong", "ibquery", "ibresolved", "ibrping"}

func needFullRun(t *testing.T) {
	t.Helper()
	rdmatest.Slow(t)
	if os.Getenv(rdmatest.DownloadEnv) == "" {
		t.Skip("builds everything afresh and needs Debian's kernel, so only make test-all runs it")
	}
}

func run(t *testing.T, dir string, env []string, args ...string) string {
	t.Helper()
	var stderr bytes.Buffer
	cmd := exec.CommandContext(t.Context(), args[0], args[1:]...)
	cmd.Dir, cmd.Stderr = dir, &stderr
	cmd.Env = append(cmd.Environ(), env...)
	out, err := cmd.Output()
	if err != nil {
		t.Fatalf("%s: %v\n%s%s", cmd, err, out, &stderr)
	}
	return strings.TrimSpace(string(out))
}

// publish makes a repository of the work tree's files with one tagged commit, and returns its directory.
func publish(t *testing.T) string {
	t.Helper()
	repository := t.TempDir()
	git := []string{"git", "--git-dir", repository, "--work-tree", ".", "-c", "user.name=test", "-c", "user.email=test@example.com"}
	env := []string{"GIT_CONFIG_GLOBAL=" + os.DevNull}
	run(t, root, env, "git", "init", "-q", "--bare", repository)
	for _, args := range [][]string{{"add", "-A"}, {"commit", "-qm", version}, {"tag", version}} {
		run(t, root, env, slices.Concat(git, args)...)
	}
	return repository
}

// outsider returns the environment of a go command that takes this module from a git repository,
// and its dependencies from this machine's module cache. It can reach no network.
func outsider(t *testing.T, repository, bin string) []string {
	t.Helper()
	run(t, root, nil, "go", "mod", "download", "all")
	return []string{
		"GOPROXY=file://" + run(t, root, nil, "go", "env", "GOMODCACHE") + "/cache/download", "GONOPROXY=" + module, "GOSUMDB=off",
		"GIT_ALLOW_PROTOCOL=file", "GIT_CONFIG_COUNT=1",
		"GIT_CONFIG_KEY_0=url.file://" + repository + ".insteadOf", "GIT_CONFIG_VALUE_0=https://" + module,
		"GOMODCACHE=" + t.TempDir(), "GOFLAGS=-modcacherw -trimpath", "GOWORK=off", "GOBIN=" + bin, "CGO_ENABLED=0",
	}
}

func TestArchives(t *testing.T) {
	needFullRun(t)
	emulator := rdmatest.NeedProgram(t, "qemu-aarch64")
	dir := t.TempDir()
	run(t, ".", nil, "./dist.sh", dir, version)
	run(t, dir, nil, "sha256sum", "-c", "goverbs-"+version+".sha256")
	unpack := func(arch string) string {
		name := "goverbs-" + version + "-linux-" + arch
		run(t, dir, nil, "tar", "-xzf", name+".tar.gz", name+"/bin", name+"/LICENSE")
		return filepath.Join(dir, name, "bin")
	}
	checkCommands(t, unpack("amd64"), elf.EM_X86_64)
	checkCommands(t, unpack("arm64"), elf.EM_AARCH64, emulator)
}

// checkCommands checks that each command is static, is for the machine, and knows its version.
func checkCommands(t *testing.T, bin string, machine elf.Machine, emulator ...string) {
	t.Helper()
	for _, name := range commands {
		path := filepath.Join(bin, name)
		file, err := elf.Open(path)
		if err != nil {
			t.Fatal(err)
		}
		dynamic := slices.ContainsFunc(file.Progs, func(p *elf.Prog) bool { return p.Type == elf.PT_INTERP })
		if file.Close(); dynamic || file.Machine != machine {
			t.Errorf("%s is for %v, and dynamic is %t", name, file.Machine, dynamic)
		}
		if got := run(t, bin, nil, append(emulator, path, "--version")...); !strings.HasPrefix(got, name+" (goverbs) "+version+", ") {
			t.Errorf("%s --version printed %q", name, got)
		}
	}
}
