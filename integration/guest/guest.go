// Package guest runs a program on a real Linux kernel that has an RDMA device,
// in a throw-away QEMU guest. It needs no RDMA hardware and no root, and
// changes neither the host's kernel nor its network.
//
// The program runs as root and sees the host's files, but for /dev, /proc and
// /sys. What it writes is thrown away, except under /out (see [Config.OutDir]).
// Its Soft-RoCE device, rxe0, sits on the interface rdma0 (192.0.2.1/24,
// 2001:db8::1/64, MTU 9000). That is a dummy, or the guest's only network card
// if a [Link] joins it to a second guest. A guest with emulated adapters (see
// [Config.Adapters]) has those instead.
//
// The host must be linux/amd64 with QEMU, a static BusyBox, kmod, xz and
// iproute2. KVM is used where the CPU offers it. Any number of guests may run
// at once, from one process or several, and they share one cache.
package guest

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"
)

// Config describes a guest. The zero value is ready to use.
type Config struct {
	// Kernel is the kernel to boot; nil means [FindKernel]'s default.
	Kernel *Kernel
	// Adapters replaces the Soft-RoCE device with up to 8 emulated adapters.
	// Those of one kind reach each other. The guest's command rdmaadapter injects
	// faults into them. KVM is not used, and several CPUs take turns on one thread.
	Adapters []Adapter
	// Trace, if not nil, gets a line for each command and request that an adapter takes.
	Trace io.Writer
	// CPUs defaults to 2, or to 1 with Adapters or CountInstructions.
	CPUs int
	// MemoryMiB defaults to 2048.
	MemoryMiB int
	// Timeout limits the boot and the program together. It defaults to ten minutes.
	Timeout time.Duration
	// CountInstructions makes the guest's clock advance 1 ns for each
	// instruction, so that timings repeat whatever the host's load. The guest
	// then has one CPU, and its clock leaps over idle time.
	CountInstructions bool
	// SoftIWARP adds the iWARP device siw0, on the dummy link iwarp0
	// (198.18.0.1/24, 2001:db8:18::1/64). See [Kernel.SoftIWARP].
	SoftIWARP bool
	// Link, if not nil, is what rdma0 is plugged into.
	Link *Link
	// Node is which end of the Link this guest is, 1 or 2, and so whether its
	// addresses are 192.0.2.1 and 2001:db8::1, or end in 2. It defaults to 1.
	Node int

	// Dir is the program's working directory. It defaults to the caller's.
	Dir string
	// Env holds NAME=VALUE entries, added to the caller's PATH and HOME and to
	// TMPDIR=/scratch and GUEST_OUT=/out.
	Env []string
	// OutDir is a host directory that the guest can write to, as /out. It is made
	// if it is missing.
	OutDir string
	// Stdout and Stderr receive the program's output as it comes; nil discards
	// it. They are never written to at the same time.
	Stdout, Stderr io.Writer
}

// The ways in which a guest fails. An [Error] wraps one of them.
var (
	ErrTimeout = errors.New("the time limit passed")
	ErrCrash   = errors.New("the kernel stopped before the program ended")
	ErrOops    = errors.New("the kernel reported an oops, a BUG or a WARNING")
	ErrAdapter = errors.New("software broke an emulated adapter's rules")
)

// An Error tells that the guest failed, as opposed to the program in it.
type Error struct {
	Err     error  // ErrTimeout, ErrCrash or ErrOops, or one that wraps ErrAdapter and lists the rules
	Console string // all that the kernel printed
}

// Error gives the cause, and the part of the console that bears on it.
func (e *Error) Error() string {
	const most = 80
	console := strings.TrimSpace(e.Console)
	if console == "" {
		return "guest: " + e.Err.Error()
	}
	lines := strings.Split(console, "\n")
	first := max(0, len(lines)-most)
	if at := splat.FindStringIndex(console); at != nil {
		first = max(0, strings.Count(console[:at[0]], "\n")-10)
	}
	return fmt.Sprintf("guest: %v; the console shows:\n%s", e.Err, strings.Join(lines[first:min(len(lines), first+most)], "\n"))
}

func (e *Error) Unwrap() error { return e.Err }

// splat matches the first line of the kernel's reports of its own faults.
// After the time, a kernel built with CONFIG_PRINTK_CALLER names the thread or CPU.
var splat = regexp.MustCompile(`(?m)^\[ *\d+\.\d+\](?:\[ *[TC]\d+\])? (BUG: |kernel BUG at |WARNING: |Oops|general protection fault|UBSAN: )`)

// Run boots a guest, runs a program in it, and returns the program's exit
// status, which is 128+N after signal N. Processes that the program leaves
// behind are killed. Its standard input is empty.
//
// A status other than zero is not an error. If the guest itself fails, the
// error is an [*Error], and the status is -1 unless the program had ended.
func Run(ctx context.Context, config Config, program string, args ...string) (status int, err error) {
	if config.Node = cmp.Or(config.Node, 1); config.Node != 1 && (config.Node != 2 || config.Link == nil) {
		return -1, fmt.Errorf("guest: Node is %d, and must be 1, or 2 with a Link", config.Node)
	}
	var card *plug
	if config.Link != nil {
		if card, err = config.Link.plugIn(config.Node); err != nil {
			return -1, fmt.Errorf("guest: %w", err)
		}
		defer card.unplug()
		defer config.Link.arrive(config.Node) // The other guest must not wait for one that failed.
	}
	if err := config.fillDefaults(ctx); err != nil {
		return -1, err
	}
	job, err := os.MkdirTemp("", "rdmaguest-")
	if err != nil {
		return -1, fmt.Errorf("guest: %w", err)
	}
	defer func() { err = errors.Join(err, os.RemoveAll(job)) }()
	// Without these workarounds the guest still boots, and nearly always survives.
	var extra extraModules
	var int3Err, madErr error
	if len(config.Adapters) == 0 {
		if config.CPUs > 1 && !haveKVM() {
			extra.int3fix, int3Err = config.Kernel.buildWorkaround(ctx, int3fix)
		}
		extra.madfix, madErr = config.Kernel.buildWorkaround(ctx, madfix)
	}
	if slices.Contains(config.Adapters, EFA) {
		if extra.efa, err = config.Kernel.driver(ctx, efaDriver, nil); err != nil {
			return -1, err
		}
	}
	if config.SoftIWARP {
		if extra.siw, err = config.Kernel.SoftIWARP(ctx); err != nil {
			return -1, err
		}
	}
	if err := config.writeJob(job, extra, append([]string{program}, args...)); err != nil {
		return -1, fmt.Errorf("guest: %w", err)
	}
	end, err := config.boot(ctx, job, card)
	if err != nil {
		err = fmt.Errorf("guest: %w", err)
		// A guest that is cancelled must not hide a fault.
		if _, fault := outcome(job, end); errors.Is(fault, ErrOops) || errors.Is(fault, ErrAdapter) {
			err = errors.Join(err, fault)
		}
		return -1, err
	}
	status, err = outcome(job, end)
	switch failed, ok := errors.AsType[*Error](err); {
	case ok && int3Err != nil && strings.Contains(failed.Console, "int3: "):
		err = fmt.Errorf("%w\nAn int3 oops comes from emulating several CPUs. Use one, or let the module that works around it be built: %w", err, int3Err)
	case ok && madErr != nil && strings.Contains(failed.Console, " ib_mad_post_receive_mads+"):
		err = fmt.Errorf("%w\nThe kernel can do this whenever a device is deleted. Let the module that works around it be built: %w", err, madErr)
	}
	return status, err
}

func (c *Config) fillDefaults(ctx context.Context) (err error) {
	switch {
	case c.CPUs < 0, c.MemoryMiB < 0, c.Timeout < 0:
		return fmt.Errorf("guest: CPUs (%d), MemoryMiB (%d) and Timeout (%v) must not be negative", c.CPUs, c.MemoryMiB, c.Timeout)
	case c.CountInstructions && c.CPUs > 1:
		return fmt.Errorf("guest: CPUs is %d, but counting instructions allows only 1", c.CPUs)
	case c.CountInstructions && c.Link != nil:
		return errors.New("guest: CountInstructions cannot go with a Link, because the clock would leap while the guest waits for the other")
	case c.CountInstructions, len(c.Adapters) > 0:
		c.CPUs = cmp.Or(c.CPUs, 1)
	}
	if err := c.checkAdapters(); err != nil {
		return err
	}
	for _, entry := range c.Env {
		if strings.Index(entry, "=") < 1 {
			return fmt.Errorf("guest: Env entry %q is not NAME=VALUE", entry)
		}
	}
	c.CPUs = cmp.Or(c.CPUs, 2)
	c.MemoryMiB = cmp.Or(c.MemoryMiB, 2048)
	c.Timeout = cmp.Or(c.Timeout, 10*time.Minute)
	if c.Dir, err = filepath.Abs(c.Dir); err == nil {
		_, err = os.Stat(c.Dir)
	}
	if err != nil {
		return fmt.Errorf("guest: Dir: %w", err)
	}
	if c.Kernel == nil {
		c.Kernel, err = FindKernel(ctx, "")
	}
	return err
}

// extraModules has the paths of the modules that were built for a guest. Any may be empty.
type extraModules struct{ int3fix, madfix, siw, efa string }

// writeJob leaves in the directory job what init.sh expects there.
func (c *Config) writeJob(job string, extra extraModules, argv []string) error {
	c.OutDir = cmp.Or(c.OutDir, filepath.Join(job, "out"))
	if err := os.MkdirAll(c.OutDir, 0o755); err != nil {
		return err
	}
	modules := ""
	if c.Kernel.root != "" {
		modules = c.Kernel.modules()
	}
	settings := "release=" + quote(c.Kernel.release) + "\nmodules=" + quote(modules) + "\n"
	settings += "int3fix=" + quote(extra.int3fix) + "\nmadfix=" + quote(extra.madfix) + "\nsiw=" + quote(extra.siw) + "\n"
	settings += "efa=" + quote(extra.efa) + "\n"
	settings += fmt.Sprintf("node=%d\nlinked=%t\n", c.Node, c.Link != nil)
	for _, name := range []string{"ip", "rdma", "devlink"} {
		path, err := findProgram(name)
		if err != nil {
			return err
		}
		settings += name + "=" + quote(path) + "\n"
	}
	env := append([]string{
		"PATH=" + cmp.Or(os.Getenv("PATH"), "/usr/bin:/bin") + ":/usr/sbin:/sbin",
		"HOME=" + cmp.Or(os.Getenv("HOME"), "/scratch"),
		"TMPDIR=/scratch", "GUEST_OUT=/out",
	}, c.Env...)
	// The host's shell finds the program, because BusyBox prefers its own.
	command := "cd " + quote(c.Dir) + " && exec env -i " + quote(env...) + ` /bin/sh -c 'exec "$@"' guest ` + quote(argv...) + "\n"
	for name, text := range map[string]string{
		"settings": settings, "command": command, "adapters": c.adapterTable(), "rdmaadapter": adapterScript,
		"stdout": "", "stderr": "", "status": "", "console": "",
	} {
		if err := os.WriteFile(filepath.Join(job, name), []byte(text), 0o600); err != nil {
			return err
		}
	}
	return nil
}

func quote(words ...string) string {
	quoted := make([]string, len(words))
	for i, word := range words {
		quoted[i] = "'" + strings.ReplaceAll(word, "'", `'\''`) + "'"
	}
	return strings.Join(quoted, " ")
}

// outcome judges what a guest left in the directory job.
func outcome(job string, end ending) (int, error) {
	raw, consoleErr := os.ReadFile(filepath.Join(job, "console"))
	text, statusErr := os.ReadFile(filepath.Join(job, "status"))
	if err := errors.Join(consoleErr, statusErr); err != nil {
		return -1, fmt.Errorf("guest: %w", err)
	}
	console := strings.ReplaceAll(string(raw), "\r", "")
	status, err := strconv.Atoi(strings.TrimSpace(string(text)))
	if err != nil {
		status = -1
	}
	switch {
	case splat.MatchString(console):
		return status, &Error{ErrOops, console}
	case len(end.complaints) > 0:
		return status, &Error{fmt.Errorf("%w:\n\t%s", ErrAdapter, strings.Join(end.complaints, "\n\t")), console}
	case status >= 0:
		return status, nil
	case end.timedOut:
		return status, &Error{ErrTimeout, console}
	}
	return status, &Error{ErrCrash, console}
}
