package main

import (
	"fmt"
	"io"
	"math"
	"time"

	"github.com/goverbs/goverbs/cmd/internal/cli"
	"github.com/goverbs/goverbs/cmd/internal/peer"
	"github.com/goverbs/goverbs/uverbs"
)

const (
	// automatic is the value of -g and --inline that leaves the choice to the command.
	automatic = peer.AnyGID

	defaultDatagramSize = 1024 // ibv_ud_pingpong's, whatever its help says
	defaultSharedQPs    = 16
)

type options struct {
	host     string
	service  uint16
	loopback bool
	cm       bool

	device   string
	port     int // zero for the one that leads to the peer
	gidIndex int

	transport    uverbs.Transport
	srq          bool
	qps          int
	mtu          uverbs.MTU
	serviceLevel uint8
	rxDepth      int
	inline       int

	size, iters         int
	events, check, json bool
	lockstep, stamps    bool
	timeout             time.Duration
}

var transports = []uverbs.Transport{uverbs.RC, uverbs.UC, uverbs.UD, uverbs.SRD}

// unavailable lists ibv_rc_pingpong's flags for features that the library lacks.
var unavailable = []struct{ letter, name, feature string }{
	{"o", "odp", "on-demand paging"},
	{"O", "iodp", "implicit on-demand paging"},
	{"P", "prefetch", "prefetching for on-demand paging"},
	{"j", "dm", "device memory"},
}

func (o *options) choice() peer.Choice {
	return peer.Choice{Device: o.device, Port: o.port, GIDIndex: o.gidIndex, GIDFlag: "-g", Check: o.checkDevice}
}

func (o *options) datagrams() bool { return o.transport == uverbs.UD || o.transport == uverbs.SRD }

func parseOptions(args []string, stdout io.Writer) (*options, error) {
	o := &options{
		service: 18515, gidIndex: automatic, qps: defaultSharedQPs, mtu: 1024, rxDepth: 500, inline: automatic,
		size: 4096, iters: 1000, timeout: 10 * time.Second,
	}
	f := cli.NewFlags("ibpingpong [OPTION]... [HOST]",
		"Bounce messages between two RDMA ports. With no HOST, wait for a client.\n"+
			"The other end may be ibv_rc_pingpong, or its uc, ud or srq sibling.")
	f.Var("p,port=PORT", cli.Int(&o.service, 1, math.MaxUint16), "port to listen on or connect to")
	f.Var("d,ib-dev=DEVICE", cli.String(&o.device), "RDMA device (default: the one that routes to the peer)")
	f.Var("i,ib-port=PORT", cli.Int(&o.port, 1, math.MaxUint8), "port of the device (default: 1 with -g, else the one that routes to the peer)")
	f.Var("s,size=BYTES", cli.Int(&o.size, 1, math.MaxInt32), "size of each message; 1024 by default with UD")
	f.Var("m,mtu=BYTES", cli.Choice(&o.mtu, 256, 512, 1024, 2048, 4096), "path MTU")
	f.Var("r,rx-depth=N", cli.Int(&o.rxDepth, 1, math.MaxInt32), "receives to keep posted")
	f.Var("n,iters=N", cli.Int(&o.iters, 1, math.MaxInt32), "number of exchanges")
	f.Var("l,sl=LEVEL", cli.Int(&o.serviceLevel, 0, 15), "service level")
	f.Bool("e,events", &o.events, "sleep on completion events instead of polling")
	f.Var("g,gid-idx=INDEX", cli.Int(&o.gidIndex, automatic, math.MaxUint16), "local GID's index; -1 picks the one that routes to the peer")
	f.Bool("c,chk", &o.check, "send a fresh pattern each time, and compare the whole echo")
	f.Bool("t,ts", &o.stamps, "report the device's clock between one receive's completion and the next")
	f.Var("transport=TYPE", cli.Choice(&o.transport, transports...), "type of QP")
	f.Bool("srq", &o.srq, "use several RC QPs and one shared receive queue")
	f.Var("q,num-qp=N", cli.Int(&o.qps, 1, sharedRecords-1), "number of QPs, with --srq")
	f.Var("inline=BYTES|max", cli.Parser(o.setInline), "inline data to ask for (default: the message, if the device can take it)")
	f.Bool("lockstep", &o.lockstep, "signal every send, and wait for its completion before the next, as the C tools do")
	f.Bool("R,rdma_cm", &o.cm, "connect through the RDMA connection manager, not over TCP")
	f.Bool("loopback", &o.loopback, "run both ends in this process")
	f.Var("timeout=TIME", cli.Duration(&o.timeout, 0, 24*time.Hour), "give up after this long without progress; 0 never does")
	f.Bool("json", &o.json, "print the result as JSON, with latency percentiles")
	f.Bool("N,new_send", new(bool), "accepted and ignored: there is one way to post")
	for _, u := range unavailable {
		f.Bool(u.letter+","+u.name, new(bool), "not available: "+u.feature)
	}
	operands, err := f.Parse(args, stdout)
	if err != nil {
		return nil, err
	}
	if o.host, err = cli.Host(operands); err != nil {
		return nil, err
	}
	if !o.srq {
		o.qps = 1
	}
	if o.cm {
		o.mtu = 0 // the path's
	}
	if o.transport == uverbs.UD && !f.Given("size") {
		o.size = defaultDatagramSize
	}
	return o, o.conflict(f)
}

func (o *options) setInline(s string) (err error) {
	if s == "max" {
		o.inline = uverbs.Max
	} else if o.inline, err = cli.ParseInt(s, 0, math.MaxInt32); err != nil {
		return fmt.Errorf("%w, or max", err)
	}
	return nil
}

func (o *options) conflict(f *cli.Flags) error {
	for _, u := range unavailable {
		if f.Given(u.name) {
			return cli.Usagef("%s is not available; leave out -%s (--%s)", u.feature, u.letter, u.name)
		}
	}
	switch {
	case o.loopback && o.host != "":
		return cli.Usagef("--loopback runs both ends here; leave out the host, %s", o.host)
	case o.srq && o.transport != uverbs.RC:
		return cli.Usagef("--srq uses RC; leave out --transport %s", o.transport)
	case !o.srq && f.Given("num-qp"):
		return cli.Usagef("-q counts the QPs that share a receive queue; add --srq")
	case o.rxDepth < o.qps:
		return cli.Usagef("-r %d is too few receives for %d QPs; give each at least one", o.rxDepth, o.qps)
	case o.cm && o.transport != uverbs.RC:
		return cli.Usagef("-R connects RC QPs; leave out --transport %s", o.transport)
	case o.cm && (f.Given("mtu") || f.Given("sl")):
		return cli.Usagef("-R takes the MTU and the service level from the path; leave out -m and -l")
	case o.datagrams() && f.Given("mtu"):
		return cli.Usagef("%s has no path MTU; leave out -m", o.transport)
	}
	return nil
}
