package link

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
	"github.com/goverbs/goverbs/rdmacm"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

// A job is one side's part in a scenario. It has one of Command, Verbs, Socket and Chore.
type job struct {
	// In Command, {server}, {port} and {gid} stand for the server's address, its port and the local GID's index.
	Command string
	Verbs   *verbsJob
	Socket  *socketJob
	Chore   chore

	Server      bool
	Local, Peer netip.Addr
	Port        uint16
	Seed        uint64
}

type chore string

const (
	awaitGIDs  chore = "await the GIDs"
	reopen     chore = "reopen"
	takeStock  chore = "take stock"
	checkStock chore = "check stock"
	checkIdle  chore = "check idle"
	// Between these two, the kernel may warn that a read's answer was wrong, and of nothing else.
	divertWarnings chore = "divert warnings"
	checkWarnings  chore = "check warnings"
)

// An order goes to an agent. It starts a job, passes on a word from the job's peer, or ends the job.
type order struct {
	ID     int
	Start  *job
	Word   json.RawMessage `json:",omitempty"`
	Cancel bool
}

// A report comes back: a server is ready, a job has a word for its peer, or a job has ended.
type report struct {
	ID    int
	Ready bool
	Word  json.RawMessage `json:",omitempty"`
	End   *outcome
}

type outcome struct {
	Output   string
	Failures []failure
}

// A failure is an error from one step. Is lists the causes that it matches.
type failure struct {
	Step, Text string
	Is         []string
}

var causes = []error{
	work.RetriesExceeded, work.Flushed, syscall.ETIMEDOUT, syscall.ECONNRESET, context.DeadlineExceeded, rdmacm.ErrDisconnected,
	work.LocalOperation, uverbs.ErrPortDown, context.Canceled, net.ErrClosed,
}

type agent struct {
	// dev serves every job, so each uses a device that has been through all the faults before.
	dev   *uverbs.Device
	stock rdmatest.Holdings

	mu  sync.Mutex
	out *json.Encoder
}

// A task is a running job.
type task struct {
	job
	agent  *agent
	id     int
	words  chan json.RawMessage
	cancel context.CancelFunc

	mu      sync.Mutex
	outcome outcome
}

// runAgent takes orders on its standard input, and reports on its standard output.
func runAgent() (err error) {
	a := &agent{out: json.NewEncoder(os.Stdout)}
	if a.dev, err = uverbs.Open("rxe0"); err != nil {
		return err
	}
	tasks := map[int]*task{}
	for in := json.NewDecoder(os.Stdin); ; {
		var o order
		switch err := in.Decode(&o); {
		case err != nil:
			return err
		case o.Start != nil:
			ctx, cancel := context.WithCancel(context.Background())
			tasks[o.ID] = &task{job: *o.Start, agent: a, id: o.ID, words: make(chan json.RawMessage, 8), cancel: cancel}
			go tasks[o.ID].run(ctx)
		case o.Cancel:
			tasks[o.ID].cancel()
		default:
			tasks[o.ID].words <- o.Word
		}
	}
}

func (t *task) report(r report) {
	t.agent.mu.Lock()
	defer t.agent.mu.Unlock()
	r.ID = t.id
	if err := t.agent.out.Encode(r); err != nil {
		panic(err)
	}
}

func (t *task) run(ctx context.Context) {
	defer t.report(report{End: &t.outcome})
	defer t.cancel()
	switch {
	case t.Verbs != nil:
		t.runVerbs(ctx)
	case t.Socket != nil:
		t.runSocket(ctx)
	case t.Chore == reopen:
		t.failed("close", t.agent.dev.Close())
		var err error
		t.agent.dev, err = uverbs.Open("rxe0")
		t.failed("open", err)
	case t.Chore == awaitGIDs:
		t.failed("GIDs", t.agent.awaitGIDs(ctx))
	case t.Chore == takeStock:
		t.failed("GIDs", t.agent.awaitGIDs(ctx))
		t.agent.stock = rdmatest.Held(leakChecker{task: t})
	case t.Chore == checkStock:
		t.agent.stock.WantRestored(leakChecker{task: t})
	case t.Chore == divertWarnings:
		rdmatest.DivertWarnings(leakChecker{task: t})
	case t.Chore == checkWarnings:
		rdmatest.WantOnlyWarningsIn(leakChecker{task: t}, "rxe_completer")
	case t.Chore == checkIdle:
		t.failed("idle", idle())
	default:
		t.failed("run", t.runCommand(ctx))
	}
}

// awaitGIDs waits for the subnets' GIDs, which the kernel adds some time after their addresses.
func (a *agent) awaitGIDs(ctx context.Context) error {
	for ; ctx.Err() == nil; time.Sleep(100 * time.Millisecond) {
		gids, err := a.dev.GIDs(1)
		if gids = slices.DeleteFunc(gids, func(g uverbs.GID) bool { return !linkNetwork.Contains(g.Addr) }); err != nil || len(gids) == subnets {
			return err
		}
	}
	return ctx.Err()
}

// failed records err, if there is one.
func (t *task) failed(step string, err error) bool {
	if err == nil {
		return false
	}
	f := failure{Step: step, Text: err.Error()}
	for _, cause := range causes {
		if errors.Is(err, cause) {
			f.Is = append(f.Is, cause.Error())
		}
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	t.outcome.Failures = append(t.outcome.Failures, f)
	return true
}

// swap trades words with the peer's task through the host, out of the reach of faults.
func swap[T any](ctx context.Context, t *task, ours T) (theirs T, err error) {
	word, err := json.Marshal(ours)
	if err != nil {
		return theirs, err
	}
	t.report(report{Word: word})
	select {
	case word := <-t.words:
		return theirs, json.Unmarshal(word, &theirs)
	case <-ctx.Done():
		return theirs, ctx.Err()
	}
}

func (j *job) serverAddress() netip.AddrPort {
	if j.Server {
		return netip.AddrPortFrom(j.Local, j.Port)
	}
	return netip.AddrPortFrom(j.Peer, j.Port)
}

// A leakChecker is as much of a test as the leak check uses.
type leakChecker struct {
	testing.TB
	task *task
}

func (leakChecker) Helper() {}

func (s leakChecker) Fatalf(format string, args ...any) {
	s.task.failed("stock", fmt.Errorf(format, args...))
	runtime.Goexit()
}

// idle checks that the agent's blocked calls are not spinning. Whatever else there is to do ends
// sooner or later, so one quiet second is enough.
func idle() (err error) {
	for range 3 {
		var before, after syscall.Rusage
		err = syscall.Getrusage(syscall.RUSAGE_SELF, &before)
		time.Sleep(time.Second)
		if err := errors.Join(err, syscall.Getrusage(syscall.RUSAGE_SELF, &after)); err != nil {
			return err
		}
		used := time.Duration(after.Utime.Nano() + after.Stime.Nano() - before.Utime.Nano() - before.Stime.Nano())
		if used < time.Second/4 {
			return nil
		}
		err = fmt.Errorf("used %v of CPU in a second\n%s", used, rdmatest.Stacks())
	}
	return err
}

// runCommand interrupts the command if ctx ends.
func (t *task) runCommand(ctx context.Context) error {
	words := []string{"{server}", t.serverAddress().Addr().String(), "{port}", strconv.Itoa(int(t.Port))}
	if strings.Contains(t.Command, "{gid}") {
		gid, err := t.agent.dev.SelectGID(uverbs.GIDQuery{Peer: t.Peer})
		if err != nil {
			return err
		}
		words = append(words, "{gid}", strconv.Itoa(gid.Index))
	}
	argv := strings.Fields(strings.NewReplacer(words...).Replace(t.Command))
	cmd := exec.CommandContext(ctx, argv[0], argv[1:]...)
	var output bytes.Buffer
	cmd.Stdout, cmd.Stderr, cmd.WaitDelay = &output, &output, time.Minute
	cmd.Cancel = func() error { return cmd.Process.Signal(os.Interrupt) }
	if err := cmd.Start(); err != nil {
		return err
	}
	running, ended := context.WithCancel(ctx)
	defer ended()
	if t.Server {
		go func() {
			for ; running.Err() == nil; time.Sleep(100 * time.Millisecond) {
				if listens(cmd.Process.Pid, t.Port) {
					t.report(report{Ready: true})
					return
				}
			}
		}()
	}
	err := cmd.Wait()
	t.outcome.Output = output.String()
	if err != nil && !cmd.ProcessState.Success() {
		return fmt.Errorf("%w: %s", err, &output)
	}
	return nil
}

// listens reports whether a process has begun to listen, on TCP or through the connection manager.
// What cannot be read counts as not yet.
func listens(pid int, port uint16) bool {
	files, _ := filepath.Glob(fmt.Sprintf("/proc/%d/fd/*", pid))
	for _, file := range files {
		switch target, _ := os.Readlink(file); {
		case strings.HasSuffix(target, "rdma_cm"):
			ids, _ := exec.Command("rdma", "resource", "show", "cm_id").Output()
			return regexp.MustCompile(fmt.Sprintf(`LISTEN .*:%d `, port)).Match(ids)
		case strings.HasPrefix(target, "socket:"):
			for _, table := range []string{"/proc/net/tcp6", "/proc/net/tcp"} {
				if sockets, _ := os.ReadFile(table); bytes.Contains(sockets, fmt.Appendf(nil, ":%04X 0000", port)) {
					return true
				}
			}
		}
	}
	return false
}

// period is the length after which the checked stream repeats.
const period = 100003

// pattern is two periods of the stream that the C peer of package rsocket sends and expects.
var pattern = sync.OnceValue(func() []byte {
	b, state := make([]byte, period), uint32(1)
	for i := range b {
		state = state*1664525 + 1013904223
		b[i] = byte(state >> 24)
	}
	return append(b, b...)
})
