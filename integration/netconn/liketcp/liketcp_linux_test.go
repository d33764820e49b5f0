package liketcp

import (
	"bufio"
	"fmt"
	"io"
	"os"
	"os/exec"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
)

// hangTimeout is how long a step may take on a heavily loaded machine.
const hangTimeout = 3 * time.Minute

// A path is where the clients and the server are, and what loses packets between them.
type path struct {
	client, server rdmatest.End
	// links lose packets through netem.
	links []string
	// adapter, if there is one, carries RDMA alone. It can lose all packets, but not a share.
	adapter *rdmatest.Adapter
}

// The programs run as nobody, with 8 MiB of locked memory.
func TestSameOutcomesAsTCP(t *testing.T) {
	rdmatest.SlowOn(t, rdmatest.MLX5)
	rdmatest.NeedRC(t)
	if rdmatest.On(rdmatest.SoftRoCE) {
		t.Run("Soft-RoCE", func(t *testing.T) {
			a, b := rdmatest.Wire(t)
			compare(t, path{client: a, server: b, links: []string{a.Link, b.Link}})
		})
		t.Run("Soft-iWARP", func(t *testing.T) {
			siw := rdmatest.NeedSIW(t)
			compare(t, path{client: siw, server: siw, links: []string{"lo"}})
		})
		return
	}
	a, b := rdmatest.NeedPair(t)
	compare(t, path{client: a, server: b, links: []string{"lo"}, adapter: new(rdmatest.Control(t, a))})
}

func compare(t *testing.T, p path) {
	for _, link := range p.links {
		rdmatest.Run(t, "tc", "qdisc", "add", "dev", link, "root", "netem")
		t.Cleanup(func() { rdmatest.Run(t, "tc", "qdisc", "del", "dev", link, "root") })
	}
	lose := func(share string, links ...string) {
		for _, link := range links {
			rdmatest.Run(t, "tc", "qdisc", "change", "dev", link, "root", "netem", "loss", share)
		}
	}
	var servers, first, second []*program
	for _, network := range []string{"tcp", "rsocket"} {
		servers = append(servers, start(t, network, "server", p))
		first, second = append(first, start(t, network, "client", p)), append(second, start(t, network, "client", p))
	}
	// outage has the clients begin their steps on a path that loses everything.
	outage := func(ofFirst, ofSecond string) {
		if lose("100%", p.links[0]); p.adapter != nil {
			p.adapter.Drop()
		}
		begin(t, first, ofFirst)
		begin(t, second, ofSecond)
		if time.Sleep(100 * time.Millisecond); p.adapter != nil {
			p.adapter.Pass()
		}
		lose(usualLoss, p.links[0])
	}

	begin(t, servers, "listen")
	want(t, servers, "listening")
	begin(t, first, "connect")
	begin(t, second, "connect")
	for _, clients := range [][]*program{first, second} {
		want(t, clients, "a closed port: refused", "a read with a deadline: timed out", "gRPC: connected", "HTTP/1.1: connected", "HTTP/2.0: connected")
	}
	lose(usualLoss, p.links[1:]...)

	outage("talk", "crowd")
	want(t, first, "HTTP/1.1 echo: intact", "HTTP/2.0 echo: intact", "gRPC call: intact", "gRPC stream: intact", "an answer that ends with Close: intact")
	want(t, second, fmt.Sprint(crowd, " answers, with all their connections open"))
	begin(t, first, "burst")
	want(t, first, fmt.Sprint(burst, " answers"))
	begin(t, second, "disperse")
	want(t, second, "the next request: answered")

	outage("copy and Close", "copy and CloseWrite")
	want(t, first, "copy, then Close: <nil>", "copy over TLS, then Close: <nil>")
	want(t, second, "copy, then CloseWrite: <nil>")
	for _, client := range slices.Concat(first, second) {
		if err := client.Wait(); err != nil {
			t.Errorf("%s: %v", client.name, err)
		}
	}
	want(t, servers, "copy, then Close: intact", "copy over TLS, then Close: intact", "copy, then CloseWrite: intact")
}

// usualLoss is that of a link between outages.
const usualLoss = "1%"

// A program takes the name of a step on each line of its input, and answers with lines of outcomes.
type program struct {
	*exec.Cmd
	name  string
	steps io.Writer
	lines chan string
}

func start(t *testing.T, network, role string, p path) *program {
	self, err := os.Executable()
	check(t, err)
	c := &program{Cmd: exec.Command(self), name: "the " + role + " on " + network, lines: make(chan string, 16)}
	c.Env = append(c.Environ(), fmt.Sprintf("%s=%s %s %s %s", roleVariable, network, role, p.client.Addr, p.server.Addr))
	c.steps, err = c.StdinPipe()
	check(t, err)
	out, in, err := os.Pipe()
	check(t, err)
	defer in.Close()
	c.Stdout, c.Stderr = in, os.Stderr
	check(t, c.Start())
	t.Cleanup(func() { _, _ = c.Process.Kill(), c.Wait() })
	go func() {
		defer out.Close()
		defer close(c.lines)
		for lines := bufio.NewScanner(out); lines.Scan(); {
			c.lines <- lines.Text()
		}
	}()
	return c
}

// read returns the next n lines, sorted, or as many as come.
func (p *program) read(n int) (lines []string) {
	for limit := time.After(hangTimeout); len(lines) < n; slices.Sort(lines) {
		select {
		case line, ok := <-p.lines:
			if !ok {
				return append(lines, "(it exited)")
			}
			lines = append(lines, line)
		case <-limit:
			return append(lines, "(it hung)")
		}
	}
	return lines
}

// begin returns once the programs are about to take a step.
func begin(t *testing.T, programs []*program, step string) {
	t.Helper()
	for _, p := range programs {
		_, err := fmt.Fprintln(p.steps, step)
		check(t, err)
	}
	want(t, programs, step)
}

// want holds the program on TCP and the one on rsocket to the same outcomes, in any order.
func want(t *testing.T, programs []*program, outcomes ...string) {
	t.Helper()
	slices.Sort(outcomes)
	began := time.Now()
	for _, p := range programs {
		if got := p.read(len(outcomes)); !slices.Equal(got, outcomes) {
			t.Errorf("%s had:\n\t%s\nwant:\n\t%s", p.name, strings.Join(got, "\n\t"), strings.Join(outcomes, "\n\t"))
		}
	}
	if t.Logf("%.1f s: %s", time.Since(began).Seconds(), strings.Join(outcomes, "; ")); t.Failed() {
		t.FailNow()
	}
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
