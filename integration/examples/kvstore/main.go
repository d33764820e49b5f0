// Kvstore is a small key-value service over RDMA, to read and to copy from.
//
//	kvstore serve 192.0.2.1:7471
//	kvstore put 192.0.2.1:7471 KEY [VALUE]    (or the value on standard input)
//	kvstore get 192.0.2.1:7471 KEY
//	kvstore delete 192.0.2.1:7471 KEY
//
// Requests and replies are small messages, and all clients' requests arrive on one shared receive
// queue. Values move only by one-sided READ: the client reads what it gets, and the server reads
// what is put. Read protocol.go first, then client.go, server.go, session.go and store.go.
//
// It keeps nothing on disk, and has no access control: a client can read all the values' memory,
// though it can change that only by a request.
package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"os"
	"os/signal"
	"syscall"
	"time"
)

var errUsage = errors.New("usage: kvstore serve ADDR | put ADDR KEY [VALUE] | get ADDR KEY | delete ADDR KEY")

func main() {
	log.SetFlags(0)
	log.SetPrefix("kvstore: ")
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	context.AfterFunc(ctx, stop) // A second signal kills.
	if err := run(ctx, os.Args[1:], os.Stdin, os.Stdout); err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context, args []string, in io.Reader, out io.Writer) error {
	switch {
	case len(args) == 2 && args[0] == "serve":
		// These limits lock about 5 MiB, of the 8 that most systems allow a user.
		s, err := listen(args[1], limits{keys: 256, clients: 64, timeout: 30 * time.Second}, log.Printf)
		if err != nil {
			return err
		}
		log.Printf("serving %v on %s", s.listener.Addr(), s.dev.Name())
		return s.serve(ctx)

	case len(args) == 4 && args[0] == "put":
		return with(ctx, args[1], func(ctx context.Context, c *client) error { return c.put(ctx, args[2], []byte(args[3])) })

	case len(args) == 3 && args[0] == "put":
		value, err := io.ReadAll(io.LimitReader(in, maxValue+1))
		if err != nil {
			return err
		}
		return with(ctx, args[1], func(ctx context.Context, c *client) error { return c.put(ctx, args[2], value) })

	case len(args) == 3 && args[0] == "get":
		return with(ctx, args[1], func(ctx context.Context, c *client) error {
			value, err := c.get(ctx, args[2])
			if err == nil {
				_, err = out.Write(value)
			}
			return err
		})

	case len(args) == 3 && args[0] == "delete":
		return with(ctx, args[1], func(ctx context.Context, c *client) error { return c.delete(ctx, args[2]) })
	}
	return errUsage
}

// with calls f with a connection to the server, and gives the two a minute.
func with(ctx context.Context, address string, f func(context.Context, *client) error) error {
	ctx, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	c, err := dial(ctx, address)
	if err != nil {
		return fmt.Errorf("reach the server: %w", err)
	}
	return errors.Join(f(ctx, c), c.close())
}
