//go:build linux

package vendors

import (
	"context"
	"embed"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
)

//go:embed peer
var sources embed.FS

// A Library is the peer program with one release of rdma-core.
type Library struct {
	// Version is rdma-core's major version.
	Version int
	// dir holds the program, and a sysfs for each driver.
	dir     string
	command []string
	env     []string
}

func (l Library) String() string { return fmt.Sprint("rdma-core-", l.Version) }

// The PCI ids by which libibverbs picks a provider, when it has no netlink.
var pciIDs = map[string]string{"mlx5": "v000015B3d00001017", "efa": "v00001D0Fd0000EFA1"}

const libraryDir = "usr/lib/x86_64-linux-gnu"

// Build compiles the peer in dir, unless it is there already, and returns it with the installed rdma-core.
func Build(ctx context.Context, dir string) (Library, error) {
	program := filepath.Join(dir, "peer", "peer")
	if _, err := os.Stat(program); err != nil {
		if err := compile(ctx, dir); err != nil {
			return Library{}, err
		}
	}
	linked, err := run(ctx, dir, "cc", "-print-file-name=libefa.so")
	if err != nil {
		return Library{}, err
	}
	version, err := versionOf(linked)
	return Library{Version: version, dir: dir, command: []string{program}}, err
}

// At returns the same peer with the rdma-core that is installed under prefix.
func (l Library) At(prefix string) (_ Library, err error) {
	libraries := filepath.Join(prefix, "lib")
	l.env = []string{"LD_LIBRARY_PATH=" + libraries}
	l.Version, err = versionOf(filepath.Join(libraries, "libefa.so.1"))
	return l, err
}

func compile(ctx context.Context, dir string) error {
	if err := os.CopyFS(dir, sources); err != nil {
		return err
	}
	// No builtins, or the compiler could turn the peer's calloc into a call to itself.
	_, err := run(ctx, filepath.Join(dir, "peer"), "cc", "-O2", "-Wall", "-Werror", "-U_FORTIFY_SOURCE", "-fno-builtin-malloc", "-fno-builtin-calloc",
		"-fno-strict-aliasing", "-rdynamic", "-o", "peer", "shim.c", "verbs.c", "bench.c", "-Wl,--no-as-needed", "-libverbs", "-lmlx5", "-lefa")
	if err != nil {
		return err
	}
	for driver, id := range pciIDs {
		for name, content := range map[string]string{
			"infiniband_verbs/abi_version": "6", "infiniband_verbs/uverbs0/abi_version": "1",
			"infiniband_verbs/uverbs0/ibdev": "fake0", "infiniband_verbs/uverbs0/dev": "231:192",
			"infiniband/fake0/node_type": "1: CA", "infiniband/fake0/device/modalias": "pci:" + id + "sv0",
		} {
			path := filepath.Join(dir, driver, "class", name)
			if err := errors.Join(os.MkdirAll(filepath.Dir(path), 0o755), os.WriteFile(path, []byte(content+"\n"), 0o644)); err != nil {
				return err
			}
		}
	}
	return nil
}

// versionOf reads rdma-core's version from the name of a library, such as libefa.so.1.2.44.0.
func versionOf(link string) (int, error) {
	path, err := filepath.EvalSymlinks(link)
	if err != nil {
		return 0, err
	}
	parts := strings.Split(filepath.Base(path), ".")
	if len(parts) < 6 {
		return 0, fmt.Errorf("the name of %s gives no version of rdma-core", path)
	}
	return strconv.Atoi(parts[4])
}

// newerSuite is a Debian whose libefa has RDMA writes, which Debian 12's lacks.
const newerSuite = "trixie"

// Newer returns the same peer with Debian 13's rdma-core. The first use must be allowed to download
// its packages, which are unpacked in the user's cache directory; otherwise the error is fs.ErrNotExist.
func (l Library) Newer(ctx context.Context, download bool) (Library, error) {
	cache, err := os.UserCacheDir()
	if err != nil {
		return l, err
	}
	root := filepath.Join(cache, "rdmaguest", "rdma-core-"+newerSuite)
	if _, err := os.Stat(root); errors.Is(err, fs.ErrNotExist) && download {
		if err := fetchNewer(ctx, root); err != nil {
			return l, fmt.Errorf("fetch Debian 13's rdma-core: %v", err) //nolint:errorlint // It must not pass for ErrNotExist.
		}
	}
	libraries := filepath.Join(root, libraryDir)
	// Those libraries need their own C library, and so its loader.
	l.command = append([]string{filepath.Join(libraries, "ld-linux-x86-64.so.2"), "--library-path", libraries}, l.command...)
	l.Version, err = versionOf(filepath.Join(libraries, "libefa.so.1"))
	return l, err
}

// fetchNewer asks the mirror that apt already uses, with lists of its own, so it changes nothing of apt's.
func fetchNewer(ctx context.Context, root string) error {
	mirrors, err := run(ctx, "", "apt-get", "indextargets", "--format", "$(REPO_URI)", "Label: Debian")
	if err != nil {
		return err
	}
	mirror, _, _ := strings.Cut(mirrors, "\n")
	if mirror == "" {
		return errors.New("apt knows no mirror of Debian; run apt-get update")
	}
	if err := os.MkdirAll(filepath.Dir(root), 0o755); err != nil {
		return err
	}
	dir, err := os.MkdirTemp(filepath.Dir(root), "partial")
	if err != nil {
		return err
	}
	defer func() { _ = os.RemoveAll(dir) }()
	source := fmt.Sprintf("deb [arch=amd64 target=Packages signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] %s %s main\n", mirror, newerSuite)
	if err := errors.Join(os.WriteFile(dir+"/sources.list", []byte(source), 0o644), os.MkdirAll(dir+"/lists/partial", 0o755)); err != nil {
		return err
	}
	const script = `set -e
		own="-qq -o Dir::Etc::SourceList=$PWD/sources.list -o Dir::Etc::SourceParts=- -o Dir::State::Lists=$PWD/lists -o Dir::Cache=$PWD -o Dir::State::status=/dev/null"
		apt-get $own update
		apt-get $own download libc6 libnl-3-200 libnl-route-3-200 libibverbs1 ibverbs-providers
		for package in *.deb; do dpkg-deb -x "$package" root; done`
	if _, err := run(ctx, dir, "sh", "-c", script); err != nil {
		return err
	}
	if err := os.Rename(dir+"/root", root); !errors.Is(err, fs.ErrExist) { // Another process may have been quicker.
		return err
	}
	return nil
}

func run(ctx context.Context, dir, name string, args ...string) (string, error) {
	var stderr strings.Builder
	cmd := exec.CommandContext(ctx, name, args...)
	cmd.Dir, cmd.Stderr = dir, &stderr
	out, err := cmd.Output()
	if err != nil {
		return "", fmt.Errorf("%s: %w\n%s", name, err, &stderr)
	}
	return strings.TrimSpace(string(out)), nil
}
