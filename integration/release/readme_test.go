package release

import (
	"debug/elf"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	. "github.com/goverbs/goverbs/internal/testutil/errtest"
	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
)

var codeBlock = regexp.MustCompile("(?ms)^```(sh|go)\n(.*?)^```$")

// The test follows the README word for word, as a user with an empty module cache. It saves each
// Go block as main.go in an empty directory, and runs each shell block in the latest such directory.
func TestAnOutsideModuleMovesData(t *testing.T) {
	needFullRun(t)
	rdmatest.NeedProgram(t, "git")
	readme, err := os.ReadFile(filepath.Join(root, "README.md"))
	Check(t, err)
	bin, dir := t.TempDir(), t.TempDir()
	env := append(outsider(t, publish(t), bin), "PATH="+bin+":"+os.Getenv("PATH"))
	run(t, root, nil, "go", "build", "-o", bin, "./integration/cmd/rdmaguest")

	var transcript string
	for _, block := range codeBlock.FindAllStringSubmatch(string(readme), -1) {
		if block[1] == "go" {
			dir = t.TempDir()
			Check(t, os.WriteFile(filepath.Join(dir, "main.go"), []byte(block[2]), 0o600))
			continue
		}
		script := "exec 2>&1\n"
		for line := range strings.Lines(block[2]) {
			line = strings.TrimSpace(line)
			script += "echo " + quote("$ "+line) + "\n{ " + onThisMachine(line) + "\n} || exit\n"
		}
		transcript += run(t, dir, env, "sh", "-c", script) + "\n"
	}
	t.Log(transcript)

	checkCommands(t, bin, elf.EM_X86_64)
	seen := map[string]bool{}
	for _, step := range strings.Split("\n"+transcript, "\n$ ")[1:] {
		line, output, _ := strings.Cut(step+"\n", "\n")
		for command, want := range wantOutput {
			if strings.Contains(line, command) {
				if seen[command] = true; !strings.Contains("\n"+output, want) {
					t.Errorf("%s printed no %q", line, want)
				}
			}
		}
	}
	if len(seen) < len(wantOutput) {
		t.Errorf("the README shows only %v of %q", seen, wantOutput)
	}
}

// wantOutput has the commands that the README must show, and something that each must print.
var wantOutput = map[string]string{"ibpingpong": " iters in ", "make demo": " iters in ", "go run": "\nhello\n"}

// onThisMachine has a guest stand in for a machine with an RDMA device.
func onThisMachine(line string) string {
	switch program, _, _ := strings.Cut(line, " "); {
	case slices.Contains(commands, program):
		return "rdmaguest -cpus 1 " + quote(line)
	case strings.HasPrefix(line, "go run ") && !strings.Contains(line, " -exec "):
		return `GOFLAGS="$GOFLAGS -exec=rdmaguest" ` + line
	case strings.HasPrefix(line, "make test"): // CI runs it in earnest, and it takes minutes.
		return "MAKEFLAGS=-n " + line
	}
	return line
}

func quote(text string) string { return "'" + strings.ReplaceAll(text, "'", `'\''`) + "'" }
