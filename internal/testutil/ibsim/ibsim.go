// Package ibsim gives tests a simulated InfiniBand subnet under a real opensm.
//
// The subnet, in subnet.net, has the switches spine1, spine2 and leaf1 to
// leaf3, and the adapters hca1 to hca5. opensm runs on hca1 and assigns the
// LIDs. Everything talks over abstract unix sockets.
//
// The simulator has no RMPP, so it cuts a table to one datagram, and it serves
// ten clients at a time, opensm included.
package ibsim

import (
	"bufio"
	"bytes"
	"crypto/rand"
	_ "embed"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
	"github.com/goverbs/goverbs/mad"
)

//go:embed subnet.net
var topology []byte

// hangTimeout bounds every wait for a program, on however busy a machine.
const hangTimeout = 2 * time.Minute

// A Subnet is a running simulator.
type Subnet struct {
	dir, socket string
	launcher    string
	stdin       io.Writer
	stdout      *os.File
}

// Start starts the simulator and opensm, waits until the subnet is up, and
// stops both at clean-up. It skips the test if they are not installed.
func Start(t testing.TB) *Subnet {
	t.Helper()
	opensm := rdmatest.NeedProgram(t, "opensm")
	s := StartUnmanaged(t)
	s.write(t, "opensm.conf", []byte("force_log_flush TRUE\n"))
	cmd := s.command("hca1", opensm, "--config", "opensm.conf", "--log_file", "stdout",
		"--dump_files_dir", s.dir, "--Pconfig", "partitions.conf", "--sweep", "0", "--timeout", "5000")
	out := start(t, cmd)
	readUntil(t, out, "SUBNET UP")
	go func() { _, _ = io.Copy(io.Discard, out) }()
	return s
}

// StartUnmanaged is Start without opensm. The ports have no LIDs, and only
// directed routes work.
func StartUnmanaged(t testing.TB) *Subnet {
	t.Helper()
	cmd := exec.Command(rdmatest.NeedProgram(t, "ibsim"), "-s", "subnet.net")
	s := &Subnet{launcher: rdmatest.NeedProgram(t, "ibsim-run"), dir: t.TempDir(), socket: "goverbs-" + rand.Text()}
	s.write(t, "subnet.net", topology)
	s.write(t, "partitions.conf", []byte("Default=0x7fff,ipoib:ALL=full;\n"))
	cmd.Dir, cmd.Env = s.dir, append(os.Environ(), "IBSIM_SOCKNAME="+s.socket)
	var err error
	if s.stdin, err = cmd.StdinPipe(); err != nil {
		t.Fatal(err)
	}
	s.stdout = start(t, cmd)
	readUntil(t, s.stdout, prompt)
	s.Console(t, "#") // The first prompt comes before the sockets are bound.
	return s
}

const prompt = "sim> "

func (s *Subnet) write(t testing.TB, name string, data []byte) {
	t.Helper()
	if err := os.WriteFile(filepath.Join(s.dir, name), data, 0o600); err != nil {
		t.Fatal(err)
	}
}

// start runs cmd until clean-up, and returns its standard output.
func start(t testing.TB, cmd *exec.Cmd) *os.File {
	t.Helper()
	r, w, err := os.Pipe()
	if err != nil {
		t.Fatal(err)
	}
	var stderr bytes.Buffer
	cmd.Stdout, cmd.Stderr = w, &stderr
	dieWithParent(cmd)
	err = cmd.Start()
	_ = w.Close()
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		_ = cmd.Process.Kill()
		_ = cmd.Wait()
		_ = r.Close()
		if !t.Failed() {
			return
		}
		for lines := bufio.NewScanner(&stderr); lines.Scan(); {
			// The simulator says this of every link that has no comment.
			if !strings.Contains(lines.Text(), "cannot parse remote lid") {
				t.Logf("%s: %s", cmd, lines.Text())
			}
		}
	})
	return r
}

func readUntil(t testing.TB, r *os.File, marker string) string {
	t.Helper()
	if err := r.SetReadDeadline(time.Now().Add(hangTimeout)); err != nil {
		t.Fatal(err)
	}
	defer func() { _ = r.SetReadDeadline(time.Time{}) }()
	var text string
	for buf := make([]byte, 4096); ; {
		n, err := r.Read(buf)
		text += string(buf[:n])
		if before, _, found := strings.Cut(text, marker); found {
			return before
		}
		if err != nil {
			t.Fatalf("waiting for %q: %v, after:\n%s", marker, err, text)
		}
	}
}

// Console gives the simulator a command, such as `Unlink "hca3"[1]`, and
// returns its answer. It must not be called concurrently.
func (s *Subnet) Console(t testing.TB, command string) string {
	t.Helper()
	if _, err := io.WriteString(s.stdin, command+"\n"); err != nil {
		t.Fatal(err)
	}
	return readUntil(t, s.stdout, prompt)
}

func (s *Subnet) command(node, program string, args ...string) *exec.Cmd {
	cmd := exec.Command(s.launcher, append([]string{program}, args...)...)
	cmd.Dir = s.dir
	cmd.Env = append(os.Environ(), "IBSIM_SOCKNAME="+s.socket, "SIM_HOST="+node, "OSM_TMP_DIR="+s.dir, "OSM_CACHE_DIR="+s.dir)
	return cmd
}

// Run runs one of infiniband-diags' programs on a node, fails the test if it
// fails, and returns its standard output.
func (s *Subnet) Run(t testing.TB, node, program string, args ...string) string {
	t.Helper()
	cmd := s.command(node, rdmatest.NeedProgram(t, program), append([]string{"--timeout", "10000"}, args...)...)
	var stderr bytes.Buffer
	cmd.Stderr = &stderr
	dieWithParent(cmd)
	out, err := cmd.Output()
	if err != nil {
		t.Fatalf("%s: %v\n%s%s", cmd, err, out, &stderr)
	}
	return string(out)
}

var fieldLine = regexp.MustCompile(`(?m)^\t*(\w[\w /]*)(?::\.+|\.{2,})(.*)$`)

// Fields parses the lines of the form "Name:....value" in a program's output.
func Fields(output string) map[string]string {
	fields := make(map[string]string)
	for _, m := range fieldLine.FindAllStringSubmatch(output, -1) {
		fields[m[1]] = strings.TrimSpace(m[2])
	}
	return fields
}

// Client returns a client with a long timeout on a node's first port, closed at clean-up.
func (s *Subnet) Client(t testing.TB, node string) *mad.Client {
	t.Helper()
	c, err := mad.NewClient(s.Transport(t, node), &mad.ClientConfig{Timeout: hangTimeout / 3})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = c.Close() })
	return c
}

// Local describes a node's first port, and so gives its LID and GID.
func (s *Subnet) Local(t testing.TB, node string) mad.Local {
	t.Helper()
	tr := s.Transport(t, node)
	defer func() { _ = tr.Close() }()
	local, err := tr.Local()
	if err != nil {
		t.Fatal(err)
	}
	return local
}
