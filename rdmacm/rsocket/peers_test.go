//go:build linux

package rsocket_test

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"io"
	"net"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	. "github.com/goverbs/goverbs/internal/testutil/errtest"
	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
	"github.com/goverbs/goverbs/rdmacm/rsocket"
)

// spawn starts a program, and returns its output and a function that waits for it to succeed.
func spawn(t *testing.T, program string, args ...string) (*bufio.Reader, func() string) {
	t.Helper()
	return start(t, exec.CommandContext(testContext(t), program, args...))
}

func start(t *testing.T, cmd *exec.Cmd) (*bufio.Reader, func() string) {
	t.Helper()
	var stderr bytes.Buffer
	cmd.Stderr = &stderr
	pipe, err := cmd.StdoutPipe()
	Check(t, err)
	Check(t, cmd.Start())
	t.Cleanup(func() {
		if _, _ = cmd.Process.Kill(), cmd.Wait(); t.Failed() {
			t.Logf("%s said:\n%s", cmd.Path, &stderr)
		}
	})
	stdout := bufio.NewReader(pipe)
	return stdout, func() string {
		t.Helper()
		rest, err := io.ReadAll(stdout)
		Check(t, errors.Join(err, cmd.Wait()))
		return string(rest)
	}
}

func portOf(ln net.Listener) string { return strconv.Itoa(ln.Addr().(*net.TCPAddr).Port) }

// against runs a script of testdata/peer.c there, and its mirror image here. One more step,
// "drag", is a "send" that this side reads slowly.
func against(t *testing.T, on rdmatest.End, peerListens bool, config rsocket.Config, script string) {
	t.Helper()
	peer := rdmatest.CProgram(t, "peer")
	theirs := strings.ReplaceAll(script, "drag:", "send:")
	// On iWARP librdmacm closes its socket once TCP has its data. If a credit from here arrives then,
	// TCP resets the connection and drops what it has not sent. So the peer is told when to close.
	held := on.Device == "siw0"
	if held {
		theirs = strings.ReplaceAll(theirs, "close", "hold close")
	}
	// Nor does its server wait for the client to send first, and Soft-iWARP refuses a reply with
	// anything behind it. So the peer is also told when the dial has returned.
	if held && peerListens {
		theirs = regexp.MustCompile(`open:\d+`).ReplaceAllString(theirs, "$0 hold")
	}
	var release io.Writer
	run := func(role, port string) (*bufio.Reader, func() string) {
		cmd := exec.CommandContext(testContext(t), peer, append([]string{role, on.Addr.String(), port}, strings.Fields(theirs)...)...)
		var err error
		release, err = cmd.StdinPipe()
		Check(t, err)
		return start(t, cmd)
	}
	var open func() (*rsocket.Conn, error)
	var wait func() string
	if peerListens {
		var stdout *bufio.Reader
		stdout, wait = run("listen", "0")
		port, err := stdout.ReadString('\n')
		Check(t, err)
		open = func() (*rsocket.Conn, error) {
			return (&rsocket.Dialer{Config: config}).Dial(testContext(t), net.JoinHostPort(on.Addr.String(), strings.TrimSpace(port)))
		}
	} else {
		ln := listen(t, on, rsocket.ListenConfig{Config: config})
		defer time.AfterFunc(hangTimeout, func() { ln.Close() }).Stop()
		_, wait = run("dial", portOf(ln))
		open = ln.AcceptConn
	}
	var c *rsocket.Conn
	var err error
	steps := strings.Fields(script)
	for i, step := range steps {
		verb, numbers, _ := strings.Cut(step, ":")
		var total, chunk int
		_, _ = fmt.Sscanf(numbers, "%d:%d", &total, &chunk) // Some steps have fewer.
		if held && (verb == "eof" && steps[i+1] == "close" || verb == "close" && steps[i-1] != "eof") {
			Check(t, ErrOf(release.Write([]byte{0})))
		}
		switch verb {
		case "open":
			if c = keep(t)(open()); held && peerListens {
				Check(t, ErrOf(release.Write([]byte{0})))
			}
		case "send":
			err = consume(c, total, max(chunk, 4096), 0)
		case "drag":
			err = consume(c, total, 5000, 2*time.Millisecond)
		case "recv", "slow":
			err = produce(c, total, chunk)
		case "both":
			wrote := background(func() error { return produce(c, total, chunk) })
			err = errors.Join(consume(c, total, 30_000, 0), wrote())
		case "shut":
			wantEOF(t, c)
		case "eof":
			if steps[i+1] == "close" {
				err = c.Close()
			} else {
				err = c.CloseWrite()
			}
		case "close":
			if steps[i-1] != "eof" {
				wantEOF(t, c)
				err = c.Close()
			}
		}
		if err != nil {
			t.Fatalf("step %d, %s: %v", i, step, err)
		}
	}
	wait()
}

func TestAgainstC(t *testing.T) {
	rdmatest.Slow(t)
	againstC(t, rdmatest.NeedRC(t))
}

func againstC(t *testing.T, on rdmatest.End) {
	noLeaks(t)
	const usualScript = `
		open:0 send:500:1 recv:500:1 send:6500:65 recv:6500:65 send:1100000:1048576 recv:1100000:1048576
			drag:300000:65536 slow:300000:5000 both:300:1 both:1000000:50000
			send:1000:100 shut recv:300000:4096 eof close
		open:0 recv:1000:100 eof send:300000:4096 close`
	const tinyScript = `open:4096 both:100:1 both:100000:9999 slow:60:1 send:50:1 close`
	for _, peerListens := range []bool{false, true} {
		against(t, on, peerListens, usual, usualScript)
		against(t, on, peerListens, tiny, tinyScript)
	}
	againstRstream(t, on)
}

// longStreams moves 32 MiB in each role, or 256 in a soak, once in each direction.
func longStreams(t *testing.T, on rdmatest.End, peerListens bool) {
	noLeaks(t)
	config, total := usual, 32<<20
	if rdmatest.Soaking() {
		total = 256 << 20
	}
	config.SendBuffer, config.RecvBuffer = 1<<20, 1<<20
	against(t, on, peerListens, config, fmt.Sprintf("open:1048576 send:%d:1048576 close", total))
	against(t, on, !peerListens, config, fmt.Sprintf("open:1048576 recv:%d:1048576 eof close", total))
}

func TestLongStreams(t *testing.T) {
	rdmatest.Slow(t)
	longStreams(t, rdmatest.NeedDevice(t, rdmatest.SoftRoCE, rdmatest.MLX5RoCE), true)
}

// againstRstream plays each end of rstream's exchange, in which -T v checks bytes that count upwards.
func againstRstream(t *testing.T, on rdmatest.End) {
	rstream := rdmatest.NeedProgram(t, "rstream")
	const size, messages, rounds = 10_000, 8, 3
	args := strings.Fields(fmt.Sprintf("-T b -T v -S %d -C %d -I %d", size, messages, rounds))
	counting := make([]byte, size+256)
	for i := range counting {
		counting[i] = byte(i)
	}
	run := func(c *rsocket.Conn, client bool) {
		var sent, received byte
		phase := func(send bool, count, size int) {
			for range count {
				if send {
					Check(t, ErrOf(c.Write(counting[sent:][:size])))
					sent += byte(size)
				} else {
					hear(t, c, string(counting[received:][:size]))
					received += byte(size)
				}
			}
		}
		phase(client, 1, 16)
		phase(!client, 1, 16)
		for range rounds {
			phase(client, messages, size)
			phase(!client, messages, size)
		}
		wantEOF(t, c)
		Check(t, c.Close())
	}
	wantFigures := func(output string) {
		if !strings.Contains(output, "custom") || strings.Contains(output, "failed") {
			t.Errorf("rstream said:\n%s", output)
		}
	}

	config := usual
	if on.Device == "siw0" { // rstream cannot be told when to close, so it gets room enough to need no credit.
		config.RecvBuffer = 1 << 20
	}
	ln := listen(t, on, rsocket.ListenConfig{Config: config})
	defer time.AfterFunc(hangTimeout, func() { ln.Close() }).Stop()
	_, wait := spawn(t, rstream, append(args, "-s", on.Addr.String(), "-p", portOf(ln))...)
	run(keep(t)(ln.AcceptConn()), false)
	wantFigures(wait())

	// rstream's server cannot be told to wait for the dial to return, and if it sends first Soft-iWARP
	// refuses its reply. It serves only one client, so each try has its own.
	var c *rsocket.Conn
	var err error
	for port := 7471; port < 7476; port++ {
		_, wait = spawn(t, rstream, append(args, "-b", on.Addr.String(), "-p", strconv.Itoa(port))...)
		eventually(t, "rstream listens", func() bool {
			time.Sleep(50 * time.Millisecond)
			c, err = (&rsocket.Dialer{Config: config}).Dial(testContext(t), net.JoinHostPort(on.Addr.String(), strconv.Itoa(port)))
			return !errors.Is(err, syscall.ECONNREFUSED)
		})
		if on.Device != "siw0" || !errors.Is(err, syscall.EINVAL) {
			break
		}
	}
	run(keep(t)(c, err), true)
	wantFigures(wait())
}

// TestAgainstPreload runs a plain TCP program under librspreload, in each role.
func TestAgainstPreload(t *testing.T) {
	rdmatest.NeedRC(t)
	libraries, _ := filepath.Glob("/usr/lib/*/rsocket/librspreload.so.1")
	if len(libraries) == 0 {
		t.Skip("librspreload is not installed")
	}
	noLeaks(t)
	echo, preload := rdmatest.CProgram(t, "echo"), "LD_PRELOAD="+libraries[0]
	exchange := func(c *rsocket.Conn) {
		const total = 500_000
		wrote := background(func() error { return errors.Join(produce(c, total, 30_000), c.CloseWrite()) })
		Check(t, errors.Join(consume(c, total, 7000, 0), wrote()))
		wantEOF(t, c)
		Check(t, c.Close())
	}

	ln := listen(t, local, rsocket.ListenConfig{Config: usual})
	defer time.AfterFunc(hangTimeout, func() { ln.Close() }).Stop()
	_, wait := spawn(t, "env", preload, echo, local.Addr.String(), portOf(ln))
	exchange(keep(t)(ln.AcceptConn()))
	wait()

	stdout, wait := spawn(t, "env", preload, echo, local.Addr.String(), "0")
	port, err := stdout.ReadString('\n')
	Check(t, err)
	exchange(keep(t)((&rsocket.Dialer{Config: usual}).Dial(testContext(t), net.JoinHostPort(local.Addr.String(), strings.TrimSpace(port)))))
	wait()
}
