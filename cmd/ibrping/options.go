package main

import (
	"io"
	"math"
	"net"
	"strconv"
	"time"

	"github.com/goverbs/goverbs/cmd/internal/cli"
	"github.com/goverbs/goverbs/cmd/internal/peer"
	"github.com/goverbs/goverbs/rdmacm"
	"github.com/goverbs/goverbs/uverbs"
)

// The sizes that rping allows.
const (
	minSize = 26
	maxSize = 1<<16 - 1
)

type options struct {
	server, client, persistent         bool
	verbose, validate, debug           bool
	address, source                    string
	port                               uint16
	size, count                        int
	initiatorDepth, responderResources int
	timeout                            time.Duration
	params                             rdmacm.Params
}

func (o *options) hostPort() string { return net.JoinHostPort(o.address, strconv.Itoa(int(o.port))) }

func parseOptions(args []string, stdout io.Writer) (*options, error) {
	o := &options{port: 7174, size: 64, timeout: 30 * time.Second, params: rdmacm.Params{Retries: peer.Retries}}
	flags := cli.NewFlags("ibrping -s|-c [OPTION]...",
		"Connect by IP address, and have the server read a message from the client's memory and\n"+
			"write it back. Either end can be rping.")
	flags.Bool("s,server", &o.server, "be the server")
	flags.Bool("c,client", &o.client, "be the client")
	flags.Var("a,address=HOST", cli.String(&o.address), "the server's address; a server's default is 0.0.0.0, and :: adds IPv6")
	flags.Var("p,port=PORT", cli.Int(&o.port, 0, math.MaxUint16), "the server's port")
	flags.Var("I,source=HOST", cli.String(&o.source), "the client's own address")
	flags.Var("S,size=BYTES", cli.Int(&o.size, minSize, maxSize), "size of the client's messages")
	flags.Var("C,count=N", cli.Int(&o.count, 0, math.MaxInt32), "how many pings the client sends; 0 means until it is interrupted")
	flags.Bool("P,persistent", &o.persistent, "serve any number of clients, until interrupted")
	flags.Bool("v,verbose", &o.verbose, "print each message")
	flags.Bool("V,validate", &o.validate, "check that each message comes back unchanged")
	flags.Bool("d,debug", &o.debug, "print the addresses, and what was agreed")
	flags.Bool("q", new(bool), "accepted for rping's sake; the QP is always the program's own")
	flags.Var("initiator-depth=N", cli.Int(&o.initiatorDepth, 0, math.MaxInt32), "reads that this side may issue at once; 1 for a server and 0 for a client unless given")
	flags.Var("responder-resources=N", cli.Int(&o.responderResources, 0, math.MaxInt32), "most reads that this side serves; what the peer asks for unless given")
	flags.Var("min-rnr-timer=DURATION", cli.Duration(&o.params.MinRNRTimer, time.Nanosecond, 655360*time.Microsecond), "how long the peer waits when no receive is posted; 640us unless given")
	flags.Var("ack-timeout=DURATION", cli.Duration(&o.params.ACKTimeout, time.Nanosecond, 2*time.Hour), "how long to wait before sending again; the path's unless given")
	flags.Var("timeout=TIME", cli.Duration(&o.timeout, 0, 24*time.Hour), "give up on a peer after this long without progress; 0 never does")
	operands, err := flags.Parse(args, stdout)
	switch {
	case err != nil:
		return nil, err
	case len(operands) > 0:
		return nil, cli.Usagef("unexpected argument %q; give the address with -a", operands[0])
	case o.server == o.client:
		return nil, cli.Usagef("give either -s or -c")
	case o.client && o.address == "":
		return nil, cli.Usagef("a client needs the server's address: give -a")
	}
	if o.server && !flags.Given("initiator-depth") {
		o.initiatorDepth = 1
	}
	if o.responderResources == 0 && flags.Given("responder-resources") {
		o.responderResources = uverbs.None
	}
	return o, nil
}
