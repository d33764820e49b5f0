// Ibrping connects through the RDMA connection manager, and has the server read a message from the
// client's memory and write it back. It can stand at either end in place of rping.
package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"sync"
	"time"

	"github.com/goverbs/goverbs/cmd/internal/cli"
	"github.com/goverbs/goverbs/cmd/internal/peer"
	"github.com/goverbs/goverbs/rdmacm"
)

func main() { cli.Main("ibrping", run) }

func run(ctx context.Context, args []string, stdout, stderr io.Writer) error {
	o, err := parseOptions(args, stdout)
	if err != nil {
		return err
	}
	out := log.New(stdout, "", 0)
	if o.server {
		err = runServer(ctx, o, out, log.New(stderr, "ibrping: ", 0))
	} else {
		err = runClient(ctx, o, out)
	}
	// A signal is the only way to stop these two.
	if endless := o.server && o.persistent || o.client && o.count == 0; endless && errors.Is(err, context.Canceled) {
		return nil
	}
	return err
}

func runClient(ctx context.Context, o *options, out *log.Logger) error {
	route, err := resolve(ctx, o)
	if err != nil {
		return err
	}
	defer route.Close()
	s, err := newSession(o, out, &route.Link)
	if err != nil {
		return err
	}
	defer s.close()
	if err := s.open(ctx, route.Connect); err != nil {
		return err
	}
	if s.conn.Agreed.ResponderResources == 0 {
		return errors.New("the server has to read from the client, but no reads were agreed; " +
			"see --responder-resources here and --initiator-depth there")
	}
	for n := 0; o.count == 0 || n < o.count; n++ {
		if err := s.withTimeout(ctx, func(ctx context.Context) error { return s.ping(ctx, n) }); err != nil {
			return fmt.Errorf("ping %d: %w", n, err)
		}
	}
	return s.withTimeout(ctx, s.conn.Disconnect)
}

func resolve(ctx context.Context, o *options) (route *rdmacm.Route, err error) {
	if o.source == "" {
		return rdmacm.Resolve(ctx, o.hostPort(), nil)
	}
	sources, err := peer.LookUp(ctx, o.source)
	for _, source := range sources {
		if route, err = rdmacm.Resolve(ctx, o.hostPort(), &rdmacm.RouteConfig{Source: rdmacm.Addr{IP: source}}); err == nil {
			break
		}
	}
	return route, err
}

func runServer(ctx context.Context, o *options, out, errorLog *log.Logger) error {
	o.address = cmp.Or(o.address, "0.0.0.0")
	ln, err := rdmacm.Listen(o.hostPort(), nil)
	if err != nil {
		return err
	}
	defer ln.Close()
	if o.debug {
		out.Printf("listening on %s", ln.Addr())
	}
	var clients sync.WaitGroup
	defer clients.Wait()
	for {
		req, err := ln.Next(ctx)
		if err != nil && (!o.persistent || ctx.Err() != nil || ln.Err() != nil) {
			return err
		} else if err != nil { // A shortage passes when a client leaves.
			errorLog.Printf("%v", err)
			time.Sleep(time.Second)
			continue
		}
		if !o.persistent {
			closeErr := ln.Close()
			return cmp.Or(serve(ctx, o, out, req), closeErr)
		}
		clients.Go(func() {
			if err := serve(ctx, o, out, req); err != nil && ctx.Err() == nil {
				errorLog.Printf("%s: %v", req.Remote, err)
			}
		})
	}
}

func serve(ctx context.Context, o *options, out *log.Logger, req *rdmacm.Request) error {
	s, err := newSession(o, out, &req.Link)
	if err != nil {
		return cmp.Or(err, req.Reject(nil))
	}
	defer s.close()
	if _, agreed := s.qp.Negotiation().Reply(req.Depths); agreed.InitiatorDepth == 0 {
		const why = "the server has to read from the client, but no reads can be agreed"
		return cmp.Or(req.Reject([]byte(why)), errors.New(why+"; see --initiator-depth here and --responder-resources there"))
	}
	if err = s.open(ctx, req.Accept); err != nil {
		return err
	}
	for err == nil {
		err = s.withTimeout(ctx, s.pong)
	}
	if errors.Is(err, rdmacm.ErrDisconnected) {
		return nil
	}
	return err
}
