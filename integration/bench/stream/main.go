// Stream times package rsocket, or rdma-core's rstream, as a server and a client in two processes.
// Both do rstream's work: the client sends some messages, the server sends as many back, and that
// is repeated. Each has its own default sizes.
//
//	stream go|c round-trip|throughput
package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"time"

	"github.com/goverbs/goverbs/rdmacm/rsocket"
)

const host, port = "192.0.2.1", "7471"

type load struct {
	size, messages, rounds int
	// figure is given the microseconds for each message.
	figure func(float64) float64
}

var loads = map[string]load{
	"round-trip": {64, 1, 3000, func(each float64) float64 { return 2 * each }},
	"throughput": {64 << 10, 200, 1, func(each float64) float64 { return 64 << 10 / each }},
}

func main() {
	if err := run(os.Args[1:]); err != nil {
		fmt.Fprintln(os.Stderr, "stream:", err)
		os.Exit(1)
	}
}

func run(args []string) error {
	if len(args) == 2 && loads[args[1]].size > 0 {
		l := loads[args[1]]
		switch args[0] {
		case "go":
			return l.measure([]string{os.Args[0], "server", args[1]}, []string{os.Args[0], "client", args[1]})
		case "c":
			rstream := strings.Fields(fmt.Sprintf("rstream -T b -p %s -S %d -C %d -I %d", port, l.size, l.messages, l.rounds))
			return l.measure(rstream, append(rstream, "-s", host))
		case "server":
			return l.serve()
		case "client":
			return l.call()
		}
	}
	return errors.New("usage: stream go|c round-trip|throughput")
}

// measure runs the two commands. The client's last word is the microseconds for each message.
func (l load) measure(server, client []string) error {
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	serving := exec.CommandContext(ctx, server[0], server[1:]...)
	serving.Stderr = os.Stderr
	if err := serving.Start(); err != nil {
		return err
	}
	const tries = 50
	for try := 1; ; try++ {
		time.Sleep(50 * time.Millisecond)
		out, err := exec.CommandContext(ctx, client[0], client[1:]...).CombinedOutput()
		if err != nil && try < tries && strings.Contains(string(out), "refused") {
			continue // The server is not listening yet.
		}
		words := strings.Fields("none " + string(out))
		each, parseErr := strconv.ParseFloat(words[len(words)-1], 64)
		if err = cmp.Or(err, parseErr); err != nil {
			cancel()
			return errors.Join(fmt.Errorf("%s: %w\n%s", client[0], err, out), serving.Wait())
		}
		fmt.Printf("figure %.2f\n", l.figure(each))
		return serving.Wait()
	}
}

func (l load) serve() error {
	ln, err := rsocket.Listen(":" + port)
	if err != nil {
		return err
	}
	defer ln.Close()
	conn, err := ln.AcceptConn()
	if err != nil {
		return err
	}
	defer conn.Close()
	_, err = l.exchange(func(p []byte) (int, error) { return io.ReadFull(conn, p) }, conn.Write)
	return err
}

func (l load) call() error {
	conn, err := rsocket.Dial(context.Background(), host+":"+port)
	if err != nil {
		return err
	}
	defer conn.Close()
	took, err := l.exchange(conn.Write, func(p []byte) (int, error) { return io.ReadFull(conn, p) })
	if err == nil {
		fmt.Printf("%.3f\n", took.Seconds()*1e6/float64(2*l.messages*l.rounds))
	}
	return err
}

// exchange starts, as rstream does, with 16 bytes each way that are not timed.
func (l load) exchange(steps ...func([]byte) (int, error)) (time.Duration, error) {
	buf := make([]byte, l.size)
	for _, step := range steps {
		if _, err := step(buf[:16]); err != nil {
			return 0, err
		}
	}
	began := time.Now()
	for range l.rounds {
		for _, step := range steps {
			for range l.messages {
				if _, err := step(buf); err != nil {
					return 0, err
				}
			}
		}
	}
	return time.Since(began), nil
}
