// Ibquery reads nodes, ports, counters, paths and the topology of an
// InfiniBand subnet.
package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"time"

	"github.com/goverbs/goverbs/cmd/internal/cli"
	"github.com/goverbs/goverbs/mad"
	"github.com/goverbs/goverbs/mad/perf"
	"github.com/goverbs/goverbs/mad/sa"
	"github.com/goverbs/goverbs/mad/smp"
	"github.com/goverbs/goverbs/uverbs"
)

const about = `Query an InfiniBand subnet.

Queries:
  node [TARGET]              a node's identity, and a switch's settings
  port [TARGET [PORT]]       a port's addresses, state and link
  counters [TARGET [PORT]]   a port's counters; without PORT, all of a switch's
  path [SOURCE] TARGET       the subnet administrator's path between two ports
  topology                   every node and link

A TARGET or SOURCE is a LID (7), a GID (fe80::2:c903:0:1491), a port GUID
(0x0002c90300001491) or a directed route (0,1,3). The default is the local port.`

func main() { cli.Main("ibquery", command{openPort}.run) }

func openPort(device string, port int) (mad.Transport, error) {
	p, err := mad.Open(device, port)
	if err != nil {
		return nil, err
	}
	return p, nil
}

// A command is ibquery over some kind of transport.
type command struct {
	open func(device string, port int) (mad.Transport, error)
}

type options struct {
	device    string
	port      int
	json, dot bool
	client    mad.ClientConfig
	mkey      uint64
	path      mad.PathRecord
	pathMask  sa.PathMask

	query      string
	targets    []target
	targetPort *uint8
}

func parse(args []string, stdout io.Writer) (*options, error) {
	o := &options{client: mad.ClientConfig{Timeout: time.Second, Retries: 2}}
	flags := cli.NewFlags("ibquery [OPTION]... QUERY [OPERAND]...", about)
	flags.Var("d,ib-dev=DEVICE", cli.String(&o.device), "local device (default: the first suitable)")
	flags.Var("i,ib-port=PORT", cli.Int(&o.port, 0, 254), "local port (default: the first suitable)")
	flags.Bool("j,json", &o.json, "write JSON")
	flags.Bool("dot", &o.dot, "write the topology for Graphviz")
	flags.Var("t,timeout=TIME", cli.Duration(&o.client.Timeout, time.Millisecond, time.Hour), "wait for each attempt")
	flags.Var("retries=COUNT", cli.Int(&o.client.Retries, 0, 99), "times to send a request again")
	flags.Var("m-key=KEY", cli.Int(&o.mkey, 0, math.MaxUint64), "the subnet's management key")
	flags.Var("pkey=PKEY", cli.Int(&o.path.PKey, 0, math.MaxUint16), "ask for a path in this partition")
	flags.Var("sl=SL", cli.Int(&o.path.SL, 0, 15), "ask for a path at this service level")
	flags.Var("service-id=ID", cli.Int(&o.path.ServiceID, 0, math.MaxUint64), "ask for a path for this service")
	operands, err := flags.Parse(args, stdout)
	if err != nil {
		return nil, err
	}
	o.client.Retries = cmp.Or(o.client.Retries, uverbs.None)
	if err := o.parseOperands(operands); err != nil {
		return nil, err
	}
	for name, bit := range map[string]sa.PathMask{"pkey": sa.PathPKey, "sl": sa.PathSL, "service-id": sa.PathServiceID} {
		if flags.Given(name) {
			o.pathMask |= bit
		}
	}
	switch {
	case o.pathMask != 0 && o.query != "path":
		return nil, cli.Usagef("--pkey, --sl and --service-id are only for the path query")
	case o.dot && o.query != "topology":
		return nil, cli.Usagef("--dot is only for the topology query")
	case o.dot && o.json:
		return nil, cli.Usagef("choose one of --dot and --json")
	}
	return o, nil
}

var queries = map[string]struct {
	operands    string
	least, most int
	run         func(*session, context.Context) (report, error)
}{
	"node":     {"at most a TARGET", 0, 1, (*session).node},
	"port":     {"at most a TARGET and a PORT", 0, 2, (*session).port},
	"counters": {"at most a TARGET and a PORT", 0, 2, (*session).counters},
	"path":     {"a TARGET, or a SOURCE and a TARGET", 1, 2, (*session).path},
	"topology": {"no operands", 0, 0, (*session).topology},
}

func (o *options) parseOperands(operands []string) error {
	const want = "want node, port, counters, path or topology"
	if len(operands) == 0 {
		return cli.Usagef("no query: %s; try --help", want)
	}
	o.query, operands = operands[0], operands[1:]
	q, ok := queries[o.query]
	if !ok {
		return cli.Usagef("unknown query %.80q: %s", o.query, want)
	}
	if len(operands) < q.least || len(operands) > q.most {
		return cli.Usagef("%s takes %s", o.query, q.operands)
	}
	if len(operands) == 2 && o.query != "path" {
		port, err := cli.ParseInt[uint8](operands[1], 0, math.MaxUint8)
		if err != nil {
			return cli.Usagef("bad port %.80q: %v", operands[1], err)
		}
		o.targetPort, operands = &port, operands[:1]
	}
	if len(operands) == 0 || len(operands) == 1 && o.query == "path" {
		o.targets = []target{{}}
	}
	for _, operand := range operands {
		t, err := parseTarget(operand)
		if err != nil {
			return cli.Usagef("bad target %.80q: %v", operand, err)
		}
		o.targets = append(o.targets, t)
	}
	return nil
}

// A session holds a client for each class, all on one port.
type session struct {
	options *options
	local   mad.Local
	smp     *smp.Client
	sa      *sa.Client
	perf    *perf.Client
}

func (c command) run(ctx context.Context, args []string, stdout, _ io.Writer) (err error) {
	o, err := parse(args, stdout)
	if err != nil {
		return err
	}
	transport, err := c.open(o.device, o.port)
	if err != nil {
		return err
	}
	client, err := mad.NewClient(transport, &o.client)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, client.Close()) }()
	s := &session{options: o, smp: smp.NewClient(client, &smp.ClientConfig{MKey: o.mkey}), sa: sa.NewClient(client), perf: perf.NewClient(client)}
	if s.local, err = client.Local(); err != nil {
		return err
	}
	if s.local.Ethernet {
		_, err := s.local.SubnetManager()
		return err
	}

	r, err := queries[o.query].run(s, ctx)
	if r == nil {
		return err
	}
	text, formatErr := format(r, o.json)
	if formatErr != nil {
		return formatErr
	}
	if _, err := io.WriteString(stdout, text); err != nil {
		return fmt.Errorf("write the result: %w", err)
	}
	return err
}
