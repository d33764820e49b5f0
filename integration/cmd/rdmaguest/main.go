// Rdmaguest runs a command on a real Linux kernel with a Soft-RoCE device or
// emulated adapters, in a throw-away QEMU guest.
//
//	rdmaguest [flags] 'SHELL COMMAND'
//	rdmaguest [flags] PROGRAM ARGUMENT...
//	go test -exec 'rdmaguest [flags]' PACKAGE...
//	rdmaguest [flags] -peer 'SHELL COMMAND' 'SHELL COMMAND'
//
// It exits with the command's status, or with 125 if the guest failed. With
// -peer it waits for both commands, unless one fails, which ends the other and
// gives the status.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/signal"
	"sync"
	"syscall"
	"time"

	"github.com/goverbs/goverbs/integration/guest"
)

const guestFailed = 125

func main() {
	config := guest.Config{Stdout: os.Stdout, Stderr: os.Stderr}
	kernel := flag.String("kernel", "", "Debian's kernel `series` (6.12, the default, or 6.1), or the path of a kernel image")
	flag.IntVar(&config.CPUs, "cpus", 0, "number of CPUs (default 2, or 1 with -adapter or -icount)")
	flag.IntVar(&config.MemoryMiB, "memory", 2048, "memory in `MiB`")
	flag.DurationVar(&config.Timeout, "timeout", 10*time.Minute, "time limit for the boot and the command")
	flag.BoolVar(&config.CountInstructions, "icount", false, "make the clock count instructions, 1 ns each, on one CPU")
	flag.BoolVar(&config.SoftIWARP, "siw", false, "add the Soft-iWARP device siw0, at 198.18.0.1")
	flag.StringVar(&config.OutDir, "out", "", "host `directory` that the guest can write to, as /out")
	peer := flag.String("peer", "", "shell `command` to run meanwhile in a second guest, at 192.0.2.2 on a link to the first")
	flag.Func("adapter", "replace Soft-RoCE with an emulated adapter of this `kind`: mlx5, mlx5-roce or efa; may be repeated", func(kind string) error {
		config.Adapters = append(config.Adapters, guest.Adapter(kind))
		return nil
	})
	trace := flag.Bool("trace", false, "log each command and request that an adapter takes")
	flag.Func("env", "set `NAME=VALUE` in the guest; may be repeated", func(entry string) error {
		config.Env = append(config.Env, entry)
		return nil
	})
	flag.Usage = func() {
		fmt.Fprintln(os.Stderr, "usage: rdmaguest [flags] 'SHELL COMMAND'\n       rdmaguest [flags] PROGRAM ARGUMENT...")
		flag.PrintDefaults()
	}
	flag.Parse()
	if flag.NArg() == 0 {
		flag.Usage()
		os.Exit(2)
	}
	if *trace {
		config.Trace = os.Stderr
	}
	status, err := run(*kernel, *peer, config, flag.Args())
	if err != nil {
		fmt.Fprintln(os.Stderr, "rdmaguest:", err)
		status = guestFailed
	}
	os.Exit(status)
}

func run(kernel, peer string, config guest.Config, argv []string) (status int, err error) {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	if config.Kernel, err = guest.FindKernel(ctx, kernel); err != nil {
		return 0, err
	}
	if _, err := os.Stat(argv[0]); err != nil && len(argv) == 1 {
		argv = []string{"bash", "-c", argv[0]}
	}
	if peer == "" {
		status, err = guest.Run(ctx, config, argv[0], argv[1:]...)
	} else {
		status, err = runPair(ctx, config, argv, []string{"bash", "-c", peer})
	}
	if errors.Is(err, guest.ErrTimeout) {
		err = fmt.Errorf("after -timeout %v: %w", config.Timeout, err)
	}
	return status, err
}

// runPair runs each command in a guest of its own, and returns the first failure.
func runPair(ctx context.Context, config guest.Config, first, second []string) (status int, err error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	config.Link = new(guest.Link)
	var guests sync.WaitGroup
	var failure sync.Once
	for i, argv := range [][]string{first, second} {
		config := config
		config.Node = i + 1
		guests.Go(func() {
			if s, e := guest.Run(ctx, config, argv[0], argv[1:]...); s != 0 || e != nil {
				failure.Do(func() { status, err = s, e })
				cancel()
			}
		})
	}
	guests.Wait()
	return status, err
}
