// Ibresolved answers the kernel's queries for InfiniBand paths, in ibacm's
// place. It does not serve ibacm's own client socket.
package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"math"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/goverbs/goverbs/cmd/internal/cli"
	"github.com/goverbs/goverbs/mad"
	"github.com/goverbs/goverbs/mad/sa"
	"github.com/goverbs/goverbs/netlinkls"
	"github.com/goverbs/goverbs/uverbs"
)

const about = `Answer the kernel's queries for InfiniBand paths, from files in ibacm's preload
formats, or else from the subnet administrator through a cache. This takes
ibacm's place for the kernel, but does not serve ibacm's own client socket.

SIGHUP reloads the files and empties the cache. SIGTERM stops the service.`

type options struct {
	files
	policy
	timeout time.Duration // zero leaves the kernel's alone
	check   bool
	guids   []portGUID
	verbose bool
}

func main() { cli.Main("ibresolved", run) }

func run(ctx context.Context, args []string, stdout, stderr io.Writer) error {
	o := options{policy: defaultPolicy}
	flags := cli.NewFlags("ibresolved [OPTION]...", about)
	flags.Var("routes=FILE", cli.String(&o.routes), "paths, as opensm's dump_pr plugin writes them")
	flags.Var("hosts=FILE", cli.String(&o.hosts), "IP addresses and their GIDs")
	flags.Var("packet-lifetime=CODE", cli.Int(&o.packetLifetime, 0, 31), "for the routes file's paths: opensm's subnet_timeout")
	flags.Var("cache-size=PATHS", cli.Int(&o.cacheSize, 1, 1<<24), "most answers to keep for each port")
	flags.Var("cache-lifetime=TIME", cli.Duration(&o.cacheLifetime, time.Millisecond, 365*24*time.Hour), "how long to keep an answer")
	flags.Bool("any-service", &o.anyService, "share an answer among all service IDs")
	flags.Var("timeout=TIME", cli.Duration(&o.timeout, netlinkls.MinKernelTimeout, netlinkls.MaxKernelTimeout), "set how long the kernel waits for an answer, host-wide")
	flags.Bool("check", &o.check, "load the files, print what was kept, and exit")
	flags.Var("guid=GUID", cli.List(&o.guids, func(p *portGUID) cli.Value { return cli.Int(p, 1, math.MaxUint64) }), "with --check, keep this port's paths, not this host's")
	flags.Bool("v,verbose", &o.verbose, "log every request")
	operands, err := flags.Parse(args, stdout)
	switch {
	case err != nil:
		return err
	case len(operands) > 0:
		return cli.Usagef("unexpected %q: name a file with --routes or --hosts", operands[0])
	case len(o.guids) > 0 && !o.check:
		return cli.Usagef("--guid needs --check")
	case o.check && o.files == files{}:
		return cli.Usagef("--check needs --routes or --hosts")
	case o.check:
		return check(ctx, o, stdout)
	}
	level := slog.LevelInfo
	if o.verbose {
		level = slog.LevelDebug
	}
	return serve(ctx, o, slog.New(slog.NewTextHandler(stderr, &slog.HandlerOptions{Level: level})))
}

func check(ctx context.Context, o options, stdout io.Writer) error {
	guids := o.guids
	if o.routes != "" && len(guids) == 0 {
		ports, err := listPorts()
		if len(ports) == 0 {
			return fmt.Errorf("%w: name a port with --guid", cmp.Or(err, errors.New("this host has no InfiniBand port")))
		}
		guids = guidsOf(ports)
	}
	t, err := o.load(ctx, guids)
	if err != nil {
		return err
	}
	if o.routes != "" && len(t.routes) == 0 {
		return fmt.Errorf("%s: the file describes none of the ports %v", o.routes, guids)
	}
	return t.print(stdout)
}

// listen waits for the host's first device, whose driver may load after this service has started.
// It returns nil if ctx ends first.
func listen(ctx context.Context, log *slog.Logger) (*netlinkls.Conn, error) {
	for first := true; ; first = false {
		conn, err := netlinkls.Listen()
		if !errors.Is(err, uverbs.ErrNoDevice) {
			return conn, err
		}
		if first {
			log.Info("waiting for an RDMA device")
		}
		select {
		case <-ctx.Done():
			return nil, nil
		case <-time.After(time.Second):
		}
	}
}

func serve(ctx context.Context, o options, log *slog.Logger) error {
	hangups := make(chan os.Signal, 1)
	signal.Notify(hangups, syscall.SIGHUP)
	defer signal.Stop(hangups)

	r := newResolver(o.policy, func(p mad.Local) (*sa.Client, error) { return sa.Open(p.Device, p.Port, nil) }, log)
	defer r.close()
	m := newMonitor(openDevice, os.DirFS(sysfsDevices), log)
	defer m.close()
	d := &daemon{files: o.files, resolver: r, listPorts: portLister(), monitor: m, log: log}
	// The files come first, so that the kernel does not wait while they load.
	if err := d.start(ctx); err != nil {
		if ctx.Err() != nil {
			return nil
		}
		return err
	}
	if o.timeout != 0 {
		if err := netlinkls.SetKernelTimeout(o.timeout); err != nil {
			return err
		}
	}
	conn, err := listen(ctx, log)
	if conn == nil {
		return err
	}
	server := &netlinkls.Server{
		Paths: r, Addrs: r, Logger: log,
		// A failure is of use only if it comes well before the kernel gives up.
		Timeout: cmp.Or(o.timeout, netlinkls.DefaultKernelTimeout) / 2,
		// The caches bound those that wait for an administrator, far below this.
		MaxInFlight: 16 * maxWaiters,
	}
	ctx, cancel := context.WithCancel(ctx)
	served := make(chan error, 1)
	go func() {
		defer cancel()
		served <- server.Serve(conn)
	}()
	log.Info("serving the kernel's queries")
	d.watch(ctx, hangups)

	// Close fails the requests under way, so the kernel asks the administrator itself.
	closeErr := server.Close()
	if err := <-served; !errors.Is(err, netlinkls.ErrServerClosed) {
		return err
	}
	log.Info("stopped")
	return closeErr
}
