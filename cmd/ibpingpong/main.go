// Ibpingpong bounces messages between two RDMA ports and times them. It can stand at either end in
// place of ibv_rc_pingpong, ibv_uc_pingpong, ibv_ud_pingpong or ibv_srq_pingpong.
package main

import (
	"cmp"
	"context"
	"io"
	"net/netip"

	"github.com/goverbs/goverbs/cmd/internal/cli"
)

func main() { cli.Main("ibpingpong", run) }

func run(ctx context.Context, args []string, stdout, _ io.Writer) error {
	o, err := parseOptions(args, stdout)
	if err != nil {
		return err
	}
	out := &printer{options: o, w: stdout}
	switch {
	case o.cm && o.loopback:
		return runCMLoopback(ctx, o, out)
	case o.cm && o.host != "":
		return runCMClient(ctx, o, out)
	case o.cm:
		return runCMServer(ctx, o, out)
	case o.loopback:
		return runLoopback(ctx, o, out)
	case o.host != "":
		return runTCPClient(ctx, o, out)
	}
	return runTCPServer(ctx, o, out)
}

// runLoopback connects two sides directly, and reports the client's view.
func runLoopback(ctx context.Context, o *options, out *printer) error {
	server, client := newSide(o), newSide(o)
	for _, s := range []*side{server, client} {
		defer s.Close()
		if err := s.Open(netip.Addr{}); err != nil {
			return err
		}
	}
	if err := server.connect(client.local); err != nil {
		return err
	}
	if err := client.connect(server.local); err != nil {
		return err
	}
	out.local(client)
	return both(ctx, func(ctx context.Context) error {
		return server.run(ctx, serverRole, &printer{options: o, w: io.Discard})
	}, func(ctx context.Context) error {
		return client.run(ctx, clientRole, out)
	})
}

// both runs two functions at once. The first to fail stops the other, and its error is returned.
func both(ctx context.Context, f, g func(context.Context) error) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	errs := make(chan error, 2)
	go func() { errs <- f(ctx) }()
	go func() { errs <- g(ctx) }()
	first := <-errs
	if first != nil {
		cancel()
	}
	return cmp.Or(first, <-errs)
}
