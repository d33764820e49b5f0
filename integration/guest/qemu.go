package guest

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"strconv"
	"strings"
	"time"

	"github.com/goverbs/goverbs/integration/guest/internal/emulator"
	"github.com/goverbs/goverbs/integration/guest/internal/emulator/pci"
)

const qemu = "qemu-system-x86_64"

// emulatedCPU lacks what is slow to emulate: copies that go byte by byte, a fifth level of page tables, and checks on each access.
const emulatedCPU = "max,-erms,-fsrm,-la57,-smap,-pku,-pks"

var commandLine = strings.Join([]string{
	// The console shows warnings and worse. An oops resets the machine, which ends QEMU.
	"console=ttyS0 loglevel=5 oops=panic panic=-1 reboot=t",
	// Reports of faults are found by their time stamps.
	"printk.time=1",
	// A busy host is not a fault of the guest's.
	"nowatchdog no_timer_check tsc=reliable",
	// init.sh may start more CPUs.
	"noreplace-smp",
	// Each of these saves time under emulation.
	"mitigations=off cryptomgr.notests=1 rodata=off lpj=4000000",
	"initcall_blacklist=ftrace_check_for_weak_functions",
	// QEMU would translate a library's code again for each address that it is loaded at.
	"norandmaps",
}, " ")

// commandLine makes the kernel panic on a hung task, which no signal would end. It does not
// when the clock counts instructions, since that clock leaps while the guest waits for the host.
func (c *Config) commandLine() string {
	line := commandLine + " rdmaguest=" + c.devices()
	if len(c.Adapters) == 0 {
		// An adapter's driver must find every CPU, to give each a vector. pci=noacpi saves time, but leaves no room for its BARs.
		line += " maxcpus=1 pci=noacpi"
	}
	if !c.CountInstructions {
		line += " sysctl.kernel.hung_task_panic=1"
	}
	return line
}

var virtualisationFlag = regexp.MustCompile(`(?m)^flags\s*:.* (vmx|svm)( |$)`)

// haveKVM asks the CPU too, because /dev/kvm can exist where it cannot work.
func haveKVM() bool {
	info, err := os.ReadFile("/proc/cpuinfo")
	if err != nil || !virtualisationFlag.Match(info) {
		return false
	}
	kvm, err := os.OpenFile("/dev/kvm", os.O_RDWR, 0)
	return err == nil && kvm.Close() == nil
}

func (c *Config) qemuArgs(job, image, initrd string, kvm bool) []string {
	escape := strings.NewReplacer(",", ",,").Replace
	args := []string{
		"-nodefaults", "-no-user-config", "-nic", "none", "-display", "none", "-no-reboot",
		"-smp", strconv.Itoa(c.CPUs), "-m", strconv.Itoa(c.MemoryMiB),
		"-kernel", image, "-initrd", initrd, "-append", c.commandLine(),
		"-chardev", "file,id=console,path=" + escape(filepath.Join(job, "console")), "-serial", "chardev:console",
	}
	for _, share := range []struct{ tag, path, options string }{
		{"host", "/", ",readonly=on"}, {"job", job, ""}, {"out", c.OutDir, ""},
	} {
		args = append(args, "-virtfs",
			"local,security_model=none,multidevs=remap,mount_tag="+share.tag+",path="+escape(share.path)+share.options)
	}
	switch {
	case c.CountInstructions:
		return append(args, "-accel", "tcg", "-cpu", "max", "-icount", "shift=0,sleep=off")
	case len(c.Adapters) > 0:
		// While one CPU waits for an adapter, QEMU would drop another's access as re-entrant.
		return append(args, "-accel", "tcg,thread=single", "-cpu", emulatedCPU)
	case kvm:
		return append(args, "-accel", "kvm", "-cpu", "host")
	}
	return append(args, "-accel", "tcg", "-cpu", emulatedCPU)
}

// An ending is what the host knows of how a guest ended.
type ending struct {
	timedOut   bool
	complaints []string // the adapters'
}

// boot runs QEMU to its end, passing on the job's output meanwhile.
func (c *Config) boot(ctx context.Context, job string, card *plug) (end ending, err error) {
	program, err := findProgram(qemu)
	if err != nil {
		return end, err
	}
	image, initrd, err := c.Kernel.bootFiles(ctx, c.drivers())
	if err != nil {
		return end, fmt.Errorf("preparing kernel %s: %w", c.Kernel.release, err)
	}
	stdout, err := os.Open(filepath.Join(job, "stdout"))
	if err != nil {
		return end, err
	}
	defer stdout.Close()
	stderr, err := os.Open(filepath.Join(job, "stderr"))
	if err != nil {
		return end, err
	}
	defer stderr.Close()

	limited, cancel := context.WithTimeout(ctx, c.Timeout)
	defer cancel()
	var messages bytes.Buffer
	cmd := exec.CommandContext(limited, program, c.qemuArgs(job, image, initrd, haveKVM())...)
	if card != nil {
		cmd.Args, cmd.ExtraFiles = append(cmd.Args, card.qemuArgs()...), []*os.File{card.card}
	}
	if len(c.Adapters) > 0 {
		var bus *pci.Bus
		if bus, err = emulator.Start(c.Adapters, c.MemoryMiB, c.Trace); err != nil {
			return end, err
		}
		defer func() {
			complaints, closeErr := bus.Close()
			end.complaints, err = complaints, errors.Join(err, closeErr)
		}()
		args, files := bus.QEMU()
		cmd.Args, cmd.ExtraFiles = append(cmd.Args, args...), files
	}
	cmd.Stderr = &messages
	cmd.SysProcAttr = dieWithParent()
	done := make(chan error, 1)
	go func() {
		// To the kernel, the parent is the thread that started the process.
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		done <- cmd.Run()
	}()

	tick := time.NewTicker(25 * time.Millisecond)
	defer tick.Stop()
	var runErr, copyErr, startErr error
	for running := true; running; {
		select {
		case runErr = <-done:
			running = false
		case <-tick.C:
		}
		startErr = cmp.Or(startErr, card.startWhenReady(job))
		if copyErr = cmp.Or(copyErr, drain(c.Stdout, stdout), drain(c.Stderr, stderr)); copyErr != nil || startErr != nil {
			cancel()
		}
	}
	switch {
	case startErr != nil:
		return end, startErr
	case copyErr != nil:
		return end, fmt.Errorf("passing on the output: %w", copyErr)
	case runErr == nil:
		return end, nil
	case ctx.Err() != nil:
		return end, ctx.Err()
	case limited.Err() != nil:
		return ending{timedOut: true}, nil
	}
	return end, fmt.Errorf("%s: %w: %s", qemu, runErr, bytes.TrimSpace(messages.Bytes()))
}

func drain(to io.Writer, from io.Reader) error {
	if to == nil {
		return nil
	}
	_, err := io.Copy(to, from)
	return err
}
