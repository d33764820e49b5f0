package link

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/goverbs/goverbs/integration/guest"
	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
)

// agentVariable makes the test binary an agent.
const agentVariable = "GOVERBS_LINK_AGENT"

func TestMain(m *testing.M) {
	if os.Getenv(agentVariable) != "" {
		fmt.Fprintln(os.Stderr, "agent:", runAgent())
		os.Exit(1)
	}
	m.Run()
}

// hangTimeout is how long a job may take before it counts as hung. It is above the connection manager's own limit.
const hangTimeout = 4 * time.Minute

// A rig is the two guests and their link.
type rig struct {
	test     *testing.T
	link     guest.Link
	relay    relay
	free     chan *subnet
	path     string // of the directories with the programs
	kernels  [2]*guest.Kernel
	machines [2]*machine
	// round makes the kernels take turns as the victim.
	round int

	mu   sync.Mutex
	port uint16
}

func newRig(t *testing.T) *rig {
	rdmatest.Slow(t)
	for _, program := range []string{"qemu-system-x86_64", "gcc", "rping", "ibv_rc_pingpong"} {
		rdmatest.NeedProgram(t, program)
	}
	if os.Getenv(rdmatest.KernelsEnv) == "" {
		t.Skip("needs two guests, whose kernels make test-all provides")
	}
	r := &rig{test: t, free: make(chan *subnet, subnets), port: 20000, path: t.TempDir()}
	r.link.Carry = r.relay.carry
	for i := range r.relay {
		r.relay[i].number = i
		r.free <- &r.relay[i]
	}
	names := strings.Split(os.Getenv(rdmatest.KernelsEnv), ",")
	if !rdmatest.Soaking() {
		names = names[:1]
	}
	for i := range r.kernels { // One kernel alone is booted twice.
		var err error
		if r.kernels[i], err = guest.FindKernel(t.Context(), names[i%len(names)]); err != nil {
			t.Fatal(err)
		}
	}
	for _, name := range []string{"ibpingpong", "ibrping", "ibperf"} {
		if err := os.Symlink(rdmatest.Command(t, name), filepath.Join(r.path, name)); err != nil {
			t.Fatal(err)
		}
	}
	peer, err := rdmatest.CompileC("../../../rdmacm/rsocket/testdata/peer.c", t.TempDir())
	if err := cmp.Or(err, os.Symlink(peer, filepath.Join(r.path, "rsocket-peer"))); err != nil {
		t.Fatal(err)
	}
	r.boot(1)
	r.boot(2)
	for _, m := range r.machines {
		m.do(t, job{Chore: takeStock})
	}
	return r
}

// A machine is one boot of a guest, and the host's end of its agent.
type machine struct {
	name string
	// kill ends QEMU at once, and waits for that.
	kill func()
	gone chan struct{}

	mu     sync.Mutex
	orders *json.Encoder
	calls  []*call
}

// A call is a job that an agent has been given.
type call struct {
	machine *machine
	id      int
	ready   chan struct{}
	words   chan json.RawMessage
	ended   chan struct{}
	outcome outcome
}

// boot starts a guest, which runs until it is killed or the whole test ends.
func (r *rig) boot(node int) {
	t, out := r.test, r.test.TempDir()
	var addresses strings.Builder
	for subnet := range subnets {
		fmt.Fprintf(&addresses, "addr add %s/30 dev rdma0\n", subnetAddr(subnet, node))
	}
	self, selfErr := os.Executable()
	orders, err := os.Create(filepath.Join(out, "orders"))
	if err := errors.Join(selfErr, err, os.WriteFile(filepath.Join(out, "addresses"), []byte(addresses.String()), 0o600)); err != nil {
		t.Fatal(err)
	}
	ctx, cancel := context.WithCancel(context.Background())
	m := &machine{name: fmt.Sprintf("%s (node %d)", r.kernels[node-1].Release(), node), orders: json.NewEncoder(orders), gone: make(chan struct{})}
	m.kill = func() {
		cancel()
		<-m.gone
		orders.Close()
	}
	t.Cleanup(m.kill)
	r.machines[node-1] = m

	reports, stdout := io.Pipe()
	go m.listen(reports)
	go func() {
		defer close(m.gone)
		defer stdout.Close()
		// An MTU of 1500 makes for the most packets, and so the most faults, for the bytes.
		const script = `ip link set rdma0 mtu 1500 && ip -b /out/addresses &&
			PATH=$1:$PATH exec "$2" < <(tail ---disable-inotify -s 0.03 -n +1 -f /out/orders)`
		var stderr strings.Builder
		status, err := guest.Run(ctx, guest.Config{
			Kernel: r.kernels[node-1], CPUs: 1, MemoryMiB: 1024, Link: &r.link, Node: node, Timeout: 24 * time.Hour,
			Env: []string{agentVariable + "=1"}, OutDir: out, Stdout: stdout, Stderr: &stderr,
		}, "bash", "-c", script, "agent", r.path, self)
		if _, broken := errors.AsType[*guest.Error](err); broken || !errors.Is(err, context.Canceled) {
			t.Errorf("the guest with %s ended with status %d: %v\n%s", m.name, status, err, &stderr)
		}
	}()
}

func (m *machine) listen(reports *io.PipeReader) {
	for in := json.NewDecoder(reports); ; {
		var r report
		if err := in.Decode(&r); err != nil {
			reports.CloseWithError(err)
			return
		}
		m.mu.Lock()
		c := m.calls[r.ID]
		m.mu.Unlock()
		switch {
		case r.Ready:
			close(c.ready)
		case r.End != nil:
			c.outcome = *r.End
			close(c.ended)
		default:
			c.words <- r.Word
		}
	}
}

func (m *machine) start(j job) *call {
	m.mu.Lock()
	c := &call{machine: m, id: len(m.calls), ready: make(chan struct{}), words: make(chan json.RawMessage, 8), ended: make(chan struct{})}
	m.calls = append(m.calls, c)
	m.mu.Unlock()
	c.order(order{Start: &j})
	return c
}

func (c *call) order(o order) {
	c.machine.mu.Lock()
	defer c.machine.mu.Unlock()
	o.ID = c.id
	_ = c.machine.orders.Encode(o) // An order that is lost shows as a job that does not end.
}

// await waits for an event, or for the job's end. It fails the test, and returns false, if neither comes.
func (c *call) await(t *testing.T, event <-chan struct{}) bool {
	t.Helper()
	select {
	case <-event:
		return true
	case <-c.ended:
		return true
	case <-c.machine.gone:
		t.Errorf("the guest with %s has gone", c.machine.name)
	case <-time.After(hangTimeout):
		c.order(order{Cancel: true})
		select {
		case <-c.ended:
			t.Errorf("a job on %s hung for %v; once cancelled, it said %+v", c.machine.name, hangTimeout, c.outcome)
		case <-time.After(time.Minute):
			t.Errorf("a job on %s hung, and cannot be cancelled", c.machine.name)
		}
	}
	return false
}

// do runs a job that must succeed.
func (m *machine) do(t *testing.T, j job) {
	t.Helper()
	doOn(t, []*machine{m}, j)
}

// doOn runs a job that must succeed, on several machines at once.
func doOn(t *testing.T, machines []*machine, j job) {
	t.Helper()
	var calls []*call
	for _, m := range machines {
		calls = append(calls, m.start(j))
	}
	for _, c := range calls {
		if !c.await(t, nil) {
			t.FailNow()
		} else if len(c.outcome.Failures) > 0 {
			t.Fatalf("on %s: %+v", c.machine.name, c.outcome.Failures)
		}
	}
}

// wantNoLeaks checks that the agents and their kernels hold no more than at first.
func (r *rig) wantNoLeaks(t *testing.T) {
	t.Helper()
	for _, m := range r.machines {
		if !t.Failed() {
			m.do(t, job{Chore: checkStock})
		}
	}
}
