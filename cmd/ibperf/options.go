package main

import (
	"fmt"
	"io"
	"math"
	"slices"
	"strings"
	"time"

	"github.com/goverbs/goverbs/cmd/internal/cli"
	"github.com/goverbs/goverbs/cmd/internal/peer"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

const (
	// automatic is the value of -x and -I that leaves the choice to the command.
	automatic = peer.AnyGID

	atomicSize   = 8
	largestOfAll = 1 << 23
	// largestDatagram is the largest power of two that EFA carries in one send.
	largestDatagram = 8 << 10
	maxDepth        = 1 << 16
	maxQPs          = 1 << 14
	maxDuration     = 365 * 24 * time.Hour

	fetchAndAdd    = "FETCH_AND_ADD"
	compareAndSwap = "CMP_AND_SWAP"
)

// A test is an operation, and what to measure of it.
type test struct {
	name    string
	op      work.Op
	latency bool
}

var tests = []test{
	{"send-lat", work.SendMessage, true}, {"send-bw", work.SendMessage, false},
	{"write-lat", work.Write, true}, {"write-bw", work.Write, false},
	{"read-lat", work.Read, true}, {"read-bw", work.Read, false},
	{"atomic-lat", work.FetchAdd, true}, {"atomic-bw", work.FetchAdd, false},
}

const testNames = "send-lat, send-bw, write-lat, write-bw, read-lat, read-bw, atomic-lat or atomic-bw"

func (t test) atomic() bool { return t.op == work.FetchAdd || t.op == work.CompareSwap }

// fetches reports whether the data comes back in the operation's own response.
func (t test) fetches() bool { return t.op == work.Read || t.atomic() }

// pingPong reports whether the server answers each message with one like it.
func (t test) pingPong() bool { return t.latency && !t.fetches() }

type options struct {
	test
	host      string
	service   uint16
	cm        bool
	transport uverbs.Transport

	device                     string
	port, gidIndex             int
	mtu                        uverbs.MTU
	serviceLevel, trafficClass uint8

	sizes []int
	// One of iters and duration is zero.
	iters    int64
	duration time.Duration

	qps, txDepth, rxDepth, postList int
	cqMod                           int // zero to choose by size
	inline, outstanding             int
	events                          bool

	json, gbits       bool
	progress, timeout time.Duration
}

func (o *options) isClient() bool { return o.host != "" }

func (o *options) srd() bool { return o.transport == uverbs.SRD }

func (o *options) choice() peer.Choice {
	return peer.Choice{Device: o.device, Port: o.port, GIDIndex: o.gidIndex, GIDFlag: "-x", Check: o.checkDevice}
}

func parseOptions(args []string, stdout io.Writer) (*options, error) {
	o := &options{
		service: 18515, gidIndex: automatic, qps: 1, txDepth: 128, rxDepth: 512, postList: 1,
		inline: automatic, outstanding: uverbs.Max, progress: 5 * time.Second, timeout: 30 * time.Second,
	}
	size, all, atomicType := 0, false, fetchAndAdd
	f := cli.NewFlags("ibperf TEST [OPTION]... [HOST]",
		"Measure RDMA latency or bandwidth. With no HOST, wait for a client. Give both ends the same options.\n"+
			"TEST is "+testNames+".")
	f.Var("s,size=BYTES", cli.Parser(func(s string) (err error) { size, err = parseSize(s); return err }),
		"size of each message, with K, M or G if you like (default: 2 for latency, 64K for bandwidth)")
	f.Bool("a,all", &all, "run each power of two from 2 bytes to 8M")
	f.Var("n,iters=N", cli.Int(&o.iters, 1, 1<<40), "messages for each QP and size (default: 1000, or 5000 for write-bw)")
	f.Var("D,duration=SECONDS", cli.Parser(o.setDuration), "run each size for this long instead; a unit may be given, as in 500ms")
	f.Var("t,tx-depth=N", cli.Int(&o.txDepth, 1, maxDepth), "requests in flight on each QP")
	f.Var("r,rx-depth=N", cli.Int(&o.rxDepth, 1, maxDepth), "receives to keep posted on each QP")
	f.Var("q,qp=N", cli.Int(&o.qps, 1, maxQPs), "number of QPs")
	f.Var("I,inline_size=BYTES", cli.Int(&o.inline, 0, math.MaxInt32), "send messages up to this size inline (default: up to 220 for latency, else 0)")
	f.Var("l,post_list=N", cli.Int(&o.postList, 1, maxDepth), "requests in each post")
	f.Var("Q,cq-mod=N", cli.Int(&o.cqMod, 1, maxDepth), "ask for one completion in N (default: one a list with -l, else 100 up to 8K and 1 above)")
	f.Var("o,outs=N", cli.Int(&o.outstanding, 1, math.MaxUint8), "most reads or atomics outstanding on each QP (default: what both devices allow)")
	f.Var("A,atomic_type=TYPE", cli.Choice(&atomicType, fetchAndAdd, compareAndSwap), "atomic operation")
	f.Var("c,connection=TYPE", cli.Choice(&o.transport, uverbs.RC, uverbs.SRD), "type of QP")
	f.Bool("e,events", &o.events, "sleep on completion events instead of polling")
	f.Bool("R,rdma_cm", &o.cm, "connect the QPs through the RDMA connection manager")
	f.Var("p,port=PORT", cli.Int(&o.service, 1, math.MaxUint16), "TCP port to listen on or connect to")
	f.Var("d,ib-dev=DEVICE", cli.String(&o.device), "RDMA device (default: the one that routes to the peer, else the first)")
	f.Var("i,ib-port=PORT", cli.Int(&o.port, 1, math.MaxUint8), "port of the device (default: 1 with -x, else the chosen GID's)")
	f.Var("x,gid-index=INDEX", cli.Int(&o.gidIndex, 0, math.MaxUint16), "local GID's index (default: the one that routes to the peer)")
	f.Var("m,mtu=BYTES", cli.Choice(&o.mtu, 256, 512, 1024, 2048, 4096), "largest path MTU, if not the port's")
	f.Var("S,sl=LEVEL", cli.Int(&o.serviceLevel, 0, 15), "service level")
	f.Var("tclass=BYTE", cli.Int(&o.trafficClass, 0, math.MaxUint8), "traffic class: on RoCE v2, the DSCP and ECN bits")
	f.Bool("report_gbits", &o.gbits, "print bandwidth in Gb/sec, not MiB/sec")
	f.Bool("json", &o.json, "print a line of JSON for each size")
	f.Var("progress=TIME", cli.Duration(&o.progress, 0, maxDuration), "how often the client reports on standard error; 0 is never")
	f.Var("timeout=TIME", cli.Duration(&o.timeout, 2*heartbeatInterval, maxDuration), "give up after this long without progress")
	f.Bool("F,CPU-freq", new(bool), "accepted and ignored: times do not depend on the CPU's frequency")
	operands, err := f.Parse(args, stdout)
	if err != nil {
		return nil, err
	}
	if err := o.setOperands(operands); err != nil {
		return nil, err
	}
	if err := o.conflict(f, size); err != nil {
		return nil, err
	}
	if atomicType == compareAndSwap {
		o.op = work.CompareSwap
	}
	o.setDefaults(size, all)
	return o, nil
}

func parseSize(s string) (int, error) {
	digits, shift := s, 0
	for i, suffix := range []string{"K", "M", "G"} {
		if rest, ok := strings.CutSuffix(strings.ToUpper(s), suffix); ok {
			digits, shift = rest, 10*(i+1)
		}
	}
	n, err := cli.ParseInt(digits, 1, math.MaxInt32>>shift)
	if err != nil {
		return 0, fmt.Errorf("want a size from 1 to %d, such as 4096 or 64K", math.MaxInt32)
	}
	return n << shift, nil
}

func (o *options) setDuration(s string) (err error) {
	if strings.Trim(s, "0123456789.") == "" {
		s += "s"
	}
	if o.duration, err = time.ParseDuration(s); err != nil || o.duration <= 0 || o.duration > maxDuration {
		return fmt.Errorf("want a time above 0 and up to %.0fh, such as 10 or 500ms", maxDuration.Hours())
	}
	return nil
}

func (o *options) setOperands(operands []string) (err error) {
	if len(operands) == 0 {
		return cli.Usagef("name a test: %s", testNames)
	}
	i := slices.IndexFunc(tests, func(t test) bool { return t.name == operands[0] })
	if i < 0 {
		return cli.Usagef("%q is not a test; want %s", operands[0], testNames)
	}
	o.test = tests[i]
	o.host, err = cli.Host(operands[1:])
	return err
}

func (o *options) conflict(f *cli.Flags, size int) error {
	for _, rule := range []struct {
		applies bool
		letters string
		reason  string
	}{
		{f.Given("a"), "s", "-a runs every size"},
		{f.Given("D"), "n", "-D runs for a time, not a count"},
		{o.latency, "tqlQo", o.name + " has one message in flight, on one QP"},
		{o.op != work.SendMessage, "r", o.name + " uses no receives"},
		{o.fetches(), "I", "only sends and writes carry inline data"},
		{!o.fetches(), "o", o.name + " issues no reads or atomics"},
		{!o.atomic(), "A", o.name + " issues no atomics"},
		{o.atomic(), "a", "atomics are always 8 bytes"},
		{o.atomic() && size != atomicSize, "s", "atomics are always 8 bytes"},
		{o.latency && o.op == work.Write, "e", "write-lat watches memory, because a write raises no event at its target"},
		{o.srd(), "Rmo", "SRD has no connection, path MTU or read depth"},
		{o.srd() && o.op == work.Write, "I", "on SRD only sends carry inline data"},
		{o.cm, "xmS", "-R takes the GID, the MTU and the service level from the route"},
	} {
		for _, letter := range strings.Split(rule.letters, "") {
			if rule.applies && f.Given(letter) {
				return cli.Usagef("%s; leave out -%s", rule.reason, letter)
			}
		}
	}
	switch {
	case o.gbits && o.latency:
		return cli.Usagef("%s reports no bandwidth; leave out --report_gbits", o.name)
	case o.gbits && o.json:
		return cli.Usagef("--json always gives bytes a second; leave out --report_gbits")
	case o.postList > o.txDepth:
		return cli.Usagef("a list of %d does not fit a queue of %d; lower -l or raise -t", o.postList, o.txDepth)
	case o.cqMod > o.txDepth:
		return cli.Usagef("a queue of %d would fill before one completion in %d; lower -Q or raise -t", o.txDepth, o.cqMod)
	case o.cqMod%o.postList != 0 && o.postList%o.cqMod != 0:
		return cli.Usagef("one of -l %d and -Q %d must divide the other, or the queue could stall with no completion due", o.postList, o.cqMod)
	}
	return nil
}

// setDefaults fills in what depends on the test.
func (o *options) setDefaults(size int, all bool) {
	most := largestOfAll
	if o.srd() && o.op == work.SendMessage {
		most = largestDatagram
	}
	switch {
	case all:
		for n := 2; n <= most; n *= 2 {
			o.sizes = append(o.sizes, n)
		}
	case size != 0:
		o.sizes = []int{size}
	case o.atomic():
		o.sizes = []int{atomicSize}
	case o.latency:
		o.sizes = []int{2}
	default:
		o.sizes = []int{min(64<<10, most)}
	}
	if o.iters == 0 && o.duration == 0 {
		o.iters = 1000
		if o.op == work.Write && !o.latency {
			o.iters = 5000
		}
	}
	if o.latency {
		// The queue leaves room for late acknowledgements.
		o.txDepth, o.cqMod, o.outstanding = 16, 1, 1
	}
	if o.inline == automatic && (!o.pingPong() || o.srd() && o.op == work.Write) {
		o.inline = 0
	}
}

// moderation returns how many messages of this size share a completion.
func (o *options) moderation(size int) int {
	switch {
	case o.cqMod != 0:
		return o.cqMod
	case o.postList > 1:
		return o.postList
	case size > 8<<10:
		return 1
	}
	return min(100, o.txDepth)
}

// plan returns the settings on which both ends must agree.
func (o *options) plan() *plan {
	return &plan{
		Test: o.name, Swap: o.op == work.CompareSwap, MinSize: o.sizes[0], MaxSize: o.largest(),
		Iters: o.iters, Duration: o.duration, QPs: o.qps, CM: o.cm, SRD: o.srd(),
	}
}

func (o *options) largest() int { return o.sizes[len(o.sizes)-1] }
