package link

import (
	"fmt"
	"math"
	"strings"
	"time"

	"github.com/goverbs/goverbs/rdmacm/rsocket"
)

const (
	// shortWait is a time limit that is meant to pass, and longWait one that is not.
	shortWait = 8 * time.Second
	longWait  = 2 * time.Minute
	// endless is a count that is never reached.
	endless = math.MaxInt32
)

// A pairing says which sides are C programs, on rdma-core.
type pairing [2]bool

var (
	allGo    = pairing{}
	cServer  = pairing{server: true}
	cClient  = pairing{client: true}
	pairings = []pairing{allGo, cServer, cClient}
)

func (c pairing) String() string {
	return map[pairing]string{allGo: "Go to Go", cServer: "Go to C", cClient: "C to Go"}[c]
}

// commands is a scenario with a command on each side, ours or theirs. Each side's own arguments follow.
func commands(name string, c pairing, ours, theirs, ofServer, ofClient string) scenario {
	s := scenario{name: strings.TrimSpace(name) + " " + c.String()}
	for i, arguments := range []string{ofServer, ofClient} {
		if s.jobs[i].Command = ours + " " + arguments; c[i] {
			s.jobs[i].Command = theirs + " " + arguments
		}
	}
	return s
}

func pingpong(c pairing, flags string, exchanges, size int, limit time.Duration) scenario {
	both := fmt.Sprintf("-e -c -r 50 -p {port} -n %d -s %d", exchanges, size)
	return commands("ibpingpong "+flags, c, fmt.Sprintf("ibpingpong %s --timeout %v", flags, limit), "ibv_rc_pingpong -g {gid}", both, both+" {server}")
}

func rping(c pairing, pings, size int, limit time.Duration) scenario {
	both := fmt.Sprintf("-V -a {server} -p {port} -S %d", size)
	return commands("ibrping", c, fmt.Sprintf("ibrping --timeout %v", limit), "rping", "-s "+both, fmt.Sprintf("-c -C %d %s", pings, both))
}

func perf(test string, iterations int, limit time.Duration) scenario {
	return commands("ibperf "+test, allGo, fmt.Sprintf("ibperf %s -e -p {port} -n %d --timeout %v", test, iterations, limit), "", "", "{server}")
}

func verbs(o ops, v verbsJob) scenario {
	v.Ops = o
	s := scenario{name: "verbs", jobs: [2]job{{Verbs: &v}, {Verbs: &v}}}
	if v.Managed {
		s.name = "rdmacm"
	}
	s.name += map[int]string{len(pushes): " sends and writes", len(fetches): " reads and atomics"}[len(o)]
	return s
}

// longTimeouts and shortTimeouts are for sockets that should outlast a fault, and that should notice one.
var (
	longTimeouts  = rsocket.Config{HandshakeTimeout: longWait, KeepAliveTimeout: longWait, Linger: longWait}
	shortTimeouts = rsocket.Config{
		KeepAlive: time.Second, KeepAliveTimeout: shortWait - 2*time.Second, Linger: shortWait,
		RecvBuffer: 16 << 10, // Less of the traffic that never ends leaves more time for the rest.
	}
)

// socket moves so many bytes each way.
func socket(c pairing, size int, config rsocket.Config) scenario {
	// The C side does not shut down first. If it then met the end of ours, librdmacm would close
	// without waiting for its own last packets, which may have been lost.
	script := fmt.Sprintf("{server} {port} open:0 both:%d:20000 eof close", size)
	s := commands("rsocket", c, "", "rsocket-peer", "listen "+script, "dial "+script)
	for i := range s.jobs {
		if !c[i] {
			s.jobs[i] = job{Socket: &socketJob{Config: config, Write: size, Read: size}}
		}
	}
	return s
}

func sockets(name string, ofServer, ofClient socketJob) scenario {
	return scenario{name: "rsocket " + name, jobs: [2]job{{Socket: &ofServer}, {Socket: &ofClient}}}
}
