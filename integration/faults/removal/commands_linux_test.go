package removal

import (
	"bytes"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/vishvananda/netlink"

	. "github.com/goverbs/goverbs/internal/testutil/errtest"
	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

// A program is one end of a command.
type program struct {
	cmd    *exec.Cmd
	stderr bytes.Buffer
	ended  chan struct{}
}

func launch(t *testing.T, path, args string) *program {
	t.Helper()
	p := &program{cmd: exec.Command(path, strings.Fields(args)...), ended: make(chan struct{})}
	p.cmd.Stderr = &p.stderr
	Check(t, p.cmd.Start())
	go func() {
		_ = p.cmd.Wait() // The status tells.
		close(p.ended)
	}()
	t.Cleanup(p.kill)
	return p
}

func (p *program) kill() {
	_ = p.cmd.Process.Kill()
	<-p.ended
}

func (p *program) exited() bool {
	select {
	case <-p.ended:
		return true
	default:
		return false
	}
}

func (p *program) wantErrorLine(t *testing.T, what fault) {
	t.Helper()
	line, status := p.stderr.String(), p.cmd.ProcessState.ExitCode()
	if status != 1 || strings.Count(line, "\n") != 1 || !strings.HasPrefix(line, filepath.Base(p.cmd.Path)+": ") || !names(line, what) {
		t.Errorf("%s does not name the cause in one line, with status 1: status %d: %s", p.cmd, status, line)
	} else if !rdmatest.Soaking() {
		t.Log(line)
	}
}

// A pairing is a way to run a command. In its arguments DEVICE, GID and OWN stand for its own end's, and OTHER for the other's address.
type pairing struct {
	name, command, server, client string
	// overTCP is set if the ends exchange their addresses themselves.
	overTCP bool
}

const pingFlags = " -d DEVICE -e -c -n 2000000000 -r 8"

var pairings = []pairing{
	{name: "ibpingpong", command: "ibpingpong", server: "-g GID" + pingFlags, client: "-g GID" + pingFlags + " 127.0.0.1", overTCP: true},
	{name: "ibpingpong -R", command: "ibpingpong", server: "-R -g GID" + pingFlags, client: "-R -g GID" + pingFlags + " OTHER"},
	{name: "ibrping", command: "ibrping", server: "-s -a OWN", client: "-c -V -I OWN -a OTHER"},
}

const measure = " -d DEVICE -x GID -e -s 2000 -n 2000000000"

// The server of a test of writes makes no request, and so has none that would fail.
var measurements = []pairing{
	{name: "ibperf write-bw", command: "ibperf", server: "write-bw -t 4" + measure, client: "write-bw -t 4" + measure + " 127.0.0.1", overTCP: true},
	{name: "ibperf send-lat", command: "ibperf", server: "send-lat" + measure, client: "send-lat" + measure + " 127.0.0.1", overTCP: true},
}

// errorPatterns holds what the near end's one line may say of each fault.
var errorPatterns = map[fault]*regexp.Regexp{
	peerKilled:         regexp.MustCompile(`peer (disconnected|hung up|did not answer)|check that the peer is running`),
	deviceDeleted:      regexp.MustCompile(`the device was removed`),
	interfaceDeleted:   regexp.MustCompile(`the device was removed|the link of \S+ went down|port 1 of \S+ is down|address 198.51.100.1 was removed`),
	addressRemoved:     regexp.MustCompile(`address 198.51.100.1 was removed`),
	fatalError:         regexp.MustCompile(`the device had a fatal error`),
	linkDown:           regexp.MustCompile(`the link of \S+ went down|port 1 of \S+ is down`),
	linkSilent:         regexp.MustCompile(`peer (did not answer|sent nothing|failed: .*peer (did not answer|sent nothing))|check that the peer is running`),
	peerAddressRemoved: regexp.MustCompile(`peer (did not answer|sent nothing|failed: .*address 198.51.100.2 was removed)|check that the peer is running`),
}

func (f fault) isLocal() bool { return f != peerKilled && !f.silences() }

// names reports whether a complaint names the fault. For one at its own end, that must come before any word of the peer.
func names(complaint string, what fault) bool {
	if what.isLocal() {
		complaint, _, _ = strings.Cut(complaint, "the peer")
	}
	return errorPatterns[what].MatchString(complaint)
}

// A status lists every cause that it can have, which is not to name one.
func TestAGuessNamesNoFault(t *testing.T) {
	guesses := []string{"the peer failed: the device was removed"}
	for status := range work.General + 1 {
		guesses = append(guesses, (&work.Error{Status: status}).Error())
	}
	for what := range errorPatterns {
		for _, guess := range guesses {
			if what.isLocal() && names(guess, what) {
				t.Errorf("%q passes for %s", guess, what)
			}
		}
	}
}

// The short form gives each fault one of the pairings, in one role, and Soft-RoCE's local faults ibperf's
// idle server too. Six rounds give each fault them all.
func TestCommands(t *testing.T) {
	rdmatest.Slow(t)
	newFabric(t).each(t, share(2), func(t *testing.T, f fabric, what fault) {
		for round, random := range rdmatest.Rounds(t, 1, 18*time.Second) {
			before, turn := rdmatest.Held(t), round+slices.Index(faults(), what)
			f.interrupt(t, what, pairings[turn%len(pairings)], turn%2 == 0, random)
			if rdmatest.Soaking() || softRoCE && what.isLocal() {
				f.interrupt(t, what, measurements[(round+3)/2%2], round%2 == 1, random)
			}
			before.WantRestored(t)
		}
	})
}

func (f fabric) interrupt(t *testing.T, what fault, p pairing, nearServes bool, random *rand.Rand) {
	timeout := "4s"
	start := func(own, other rdmatest.End, args string) *program {
		return launch(t, rdmatest.Command(t, p.command), strings.NewReplacer(
			"DEVICE", own.Device, "GID", strconv.Itoa(gidIndex(t, own)), "OWN", own.Addr.String(), "OTHER", other.Addr.String()).Replace(args+" --timeout "+timeout))
	}
	serving, calling := f.far, f.near
	if nearServes {
		serving, calling = calling, serving
	}
	if !softRoCE { // After a port has come up, IPoIB can take longer to find the peer than the commands wait.
		eventually(t, "there is a route", func() bool {
			route, err := resolve(t.Context(), calling.Addr, at(serving.Addr, connPort), uverbs.RC)
			return err == nil && route.Close() == nil
		})
	}
	serve := func(own rdmatest.End, args string) *program {
		before := p.listeners(t, own)
		server := start(own, own, p.server+args)
		eventually(t, "the server listens", func() bool { return server.exited() || p.listeners(t, own) > before })
		return server
	}
	// A fault at the near end also meets a server that is still waiting for its client. That outlasts a dead link.
	var lonely *program
	if what.isLocal() && what != linkDown {
		lonely = serve(f.near, " -p 7100")
	}
	var near, far *program
	// The timeout also bounds the connection's setup, which on a busy host can take longer.
	for _, timeout = range []string{timeout, "20s"} {
		server := serve(serving, "")
		client := start(calling, serving, p.client)
		if near, far = client, server; nearServes {
			near, far = far, near
		}
		sent := packets(t, f.near)
		eventually(t, "there is traffic", func() bool { return near.exited() || far.exited() || packets(t, f.near) > sent+100 })
		if !client.exited() || !strings.Contains(client.stderr.String(), "did not answer within") {
			break
		}
		server.kill()
	}
	time.Sleep(time.Duration(random.Int64N(int64(50 * time.Millisecond))))
	if near.exited() || far.exited() {
		near.kill()
		far.kill()
		t.Fatalf("%s ended before the fault:\n%s%s", p.name, &near.stderr, &far.stderr)
	}

	if what == peerKilled {
		far.kill()
	}
	f.inject(t, what, func() {})
	await(t, p.name, near.ended)
	far.kill()
	// As with rping, a client ends its run by going.
	if quiet := near.cmd.ProcessState.Success() && near.stderr.Len() == 0; !quiet || what != peerKilled || p.command != "ibrping" || !nearServes {
		near.wantErrorLine(t, what)
	}
	if what == addressRemoved && !p.overTCP { // A listener waits for its address to come back.
		if lonely.exited() {
			t.Errorf("%s with no client ended: %s", p.name, &lonely.stderr)
		}
		lonely.kill()
	} else if lonely != nil {
		await(t, p.name+" with no client", lonely.ended)
		lonely.wantErrorLine(t, what)
	}
	f.undo(t, what)
	if end, ok := f.stripped(what); ok {
		f.revive(t, end)
	}
}

// packets returns a count that rises with traffic. An adapter's passes no interface, but its completions interrupt.
func packets(t *testing.T, end rdmatest.End) (n uint64) {
	if softRoCE {
		return link(t, end).Attrs().Statistics.TxPackets
	}
	table, err := os.ReadFile("/proc/interrupts")
	Check(t, err)
	for line := range strings.Lines(string(table)) {
		if strings.Contains(line, "mlx5_comp") {
			count, err := strconv.ParseUint(strings.Fields(line)[1], 10, 64)
			Check(t, err)
			n += count
		}
	}
	return n
}

// listeners returns a count that rises when a server starts to listen.
func (p pairing) listeners(t *testing.T, end rdmatest.End) int {
	if p.overTCP {
		sockets, err := os.ReadFile("/proc/net/tcp6")
		Check(t, err)
		return bytes.Count(sockets, []byte(":0000 0A "))
	}
	devices, err := netlink.RdmaResourceList()
	Check(t, err)
	for _, d := range devices {
		if d.Name == end.Device {
			return int(d.RdmaResourceSummaryEntries["cm_id"])
		}
	}
	return 0
}
