package rdmatest

import (
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
)

// The environment variables through which the test driver hands over its work.
const (
	// CommandsEnv names the directory that holds the built cmd/*.
	CommandsEnv = "GOVERBS_COMMANDS"
	// ModulesEnv lists the files NAME.ko that were built for the running kernel, separated by colons.
	ModulesEnv = "GOVERBS_MODULES"
	// KernelsEnv lists the kernels under test, for a test that boots guests itself. They are
	// series or absolute paths, separated by commas.
	KernelsEnv = "GOVERBS_KERNELS"
	// DownloadEnv, when set, lets tests download Debian's packages.
	DownloadEnv = "GOVERBS_DOWNLOAD"
)

// Run runs a program, fails the test if it fails, and returns what it wrote
// to its standard output and error. It may be called in a clean-up function.
func Run(t testing.TB, program string, args ...string) string {
	t.Helper()
	out, err := exec.Command(program, args...).CombinedOutput()
	if err != nil {
		t.Fatalf("%s %s: %v\n%s", program, strings.Join(args, " "), err, out)
	}
	return string(out)
}

// Command returns the path of a static build of cmd/NAME. It builds the
// command unless the test driver has.
func Command(t testing.TB, name string) string {
	t.Helper()
	if dir := os.Getenv(CommandsEnv); dir != "" {
		path := filepath.Join(dir, name)
		if _, err := os.Stat(path); err != nil {
			t.Fatalf("cmd/%s was not built: %v", name, err)
		}
		return path
	}
	path := filepath.Join(t.TempDir(), name)
	build := exec.Command("go", "build", "-buildvcs=false", "-o", path, "github.com/goverbs/goverbs/cmd/"+name)
	build.Env = append(os.Environ(), "CGO_ENABLED=0")
	if out, err := build.CombinedOutput(); err != nil {
		t.Fatalf("building cmd/%s: %v\n%s", name, err, out)
	}
	return path
}

// LoadModule loads integration/modules/NAME into the guest's kernel, with
// parameters of the form "name=value", and unloads it at clean-up.
func LoadModule(t testing.TB, name string, params ...string) {
	t.Helper()
	NeedSoftRoCE(t)
	insertModule(t, name, params...)
	t.Cleanup(func() {
		// The test may have unloaded it, to see a device go away.
		if _, err := os.Stat("/sys/module/" + strings.ReplaceAll(name, "-", "_")); err == nil {
			Run(t, "rmmod", name)
		}
	})
}

// insertModule loads a module that the test driver built, after the modules that it depends on.
func insertModule(t testing.TB, name string, params ...string) {
	t.Helper()
	paths := filepath.SplitList(os.Getenv(ModulesEnv))
	i := slices.IndexFunc(paths, func(path string) bool { return strings.HasPrefix(filepath.Base(path), name+".ko") })
	if i < 0 {
		t.Fatalf("module %s was not built: run this test through integration/cmd/testall", name)
	}
	path := paths[i]
	depends := strings.FieldsFunc(Run(t, "modinfo", "-F", "depends", path), func(r rune) bool { return r == ',' || r == '\n' })
	if len(depends) > 0 {
		Run(t, "modprobe", append([]string{"-a"}, depends...)...)
	}
	Run(t, "insmod", append([]string{path}, params...)...)
}

// SetLimit sets the process's soft limit on a resource, such as syscall.RLIMIT_NOFILE, until restore is called.
func SetLimit(t testing.TB, resource int, value uint64) (restore func()) {
	check := func(err error) {
		if err != nil {
			t.Fatalf("changing resource limit %d: %v", resource, err)
		}
	}
	var old syscall.Rlimit
	check(syscall.Getrlimit(resource, &old))
	check(syscall.Setrlimit(resource, &syscall.Rlimit{Cur: value, Max: old.Max}))
	return func() { check(syscall.Setrlimit(resource, &old)) }
}

// Printed calls f, and returns what it wrote to os.Stdout.
func Printed(t testing.TB, f func()) string {
	t.Helper()
	file, err := os.Create(filepath.Join(t.TempDir(), "output"))
	if err != nil {
		t.Fatal(err)
	}
	defer file.Close()
	defer func(usual *os.File) { os.Stdout = usual }(os.Stdout)
	os.Stdout = file
	f()
	text, err := os.ReadFile(file.Name())
	if err != nil {
		t.Fatal(err)
	}
	return string(text)
}
