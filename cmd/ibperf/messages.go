package main

import (
	"bytes"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

// On the wire, a message is the magic, a byte of version, a byte of kind, a big-endian 16-bit length,
// and that much JSON. Both ends send a plan; then an endpoint for each QP, or with -R the server sends
// a cmPort; then both send a ready. For each size the client sends a result, and the server a
// serverCount. A heartbeat or a failure may come at any time.
const (
	magic      = "ibperf"
	version    = 2
	headerSize = len(magic) + 4
	maxBody    = 4096
)

type kind uint8

const (
	kindHeartbeat kind = iota
	kindFailure
	kindPlan
	kindEndpoint
	kindCMPort
	kindReady
	kindResult
	kindServerCount
)

var kindNames = [...]string{"heartbeat", "failure", "settings", "QP address", "rdma_cm port", "buffer address", "result", "count"}

func (k kind) String() string { return kindNames[k] }

// A message is a pointer to one of the types that the ends exchange.
type message interface{ kind() kind }

type (
	// A heartbeat shows that its sender is alive.
	heartbeat struct{}
	// A failure is why its sender gave up.
	failure struct{ Reason string }
	// A plan holds the settings on which both ends must agree.
	plan struct {
		Test             string
		Swap             bool
		MinSize, MaxSize int
		Iters            int64
		Duration         time.Duration
		QPs              int
		CM, SRD          bool
	}
	endpoint struct{ Endpoint uverbs.Endpoint }
	// A cmPort is where the server's connection manager listens.
	cmPort struct{ Port uint16 }
	// A ready says that its sender's QPs are connected, where writes, reads and atomics go, and how
	// many receives each QP has.
	ready struct {
		Target   work.Remote
		Receives uint32
	}
	// A serverCount is how many messages the server saw, or zero in a test where it sees none.
	serverCount struct{ Count int64 }
)

func (*heartbeat) kind() kind   { return kindHeartbeat }
func (*failure) kind() kind     { return kindFailure }
func (*plan) kind() kind        { return kindPlan }
func (*endpoint) kind() kind    { return kindEndpoint }
func (*cmPort) kind() kind      { return kindCMPort }
func (*ready) kind() kind       { return kindReady }
func (*result) kind() kind      { return kindResult }
func (*serverCount) kind() kind { return kindServerCount }

// String returns the plan as a command line.
func (p *plan) String() string {
	s := fmt.Sprintf("%s -s %d", p.Test, p.MinSize)
	if p.MinSize != p.MaxSize {
		s = p.Test + " -a"
	}
	if p.Duration == 0 {
		s += fmt.Sprintf(" -n %d", p.Iters)
	} else {
		s += fmt.Sprintf(" -D %v", p.Duration)
	}
	if p.QPs != 1 {
		s += fmt.Sprintf(" -q %d", p.QPs)
	}
	if p.Swap {
		s += " -A " + compareAndSwap
	}
	if p.CM {
		s += " -R"
	}
	if p.SRD {
		s += " -c SRD"
	}
	return s
}

// A frame is a message that has been read but not decoded.
type frame struct {
	kind kind
	body []byte
}

func encode(m message) ([]byte, error) {
	body, err := json.Marshal(m)
	if err != nil {
		return nil, err
	}
	header := append([]byte(magic), version, byte(m.kind()))
	return append(binary.BigEndian.AppendUint16(header, uint16(len(body))), body...), nil
}

// readFrame refuses a message above maxBody before it reads or allocates any of that.
func readFrame(r io.Reader) (frame, error) {
	var header [headerSize]byte
	if _, err := io.ReadFull(r, header[:]); err != nil {
		return frame{}, err
	}
	rest, ok := bytes.CutPrefix(header[:], []byte(magic))
	if !ok {
		return frame{}, fmt.Errorf("the peer is not ibperf: it sent %q; run ibperf at both ends", header)
	}
	k, length := kind(rest[1]), binary.BigEndian.Uint16(rest[2:])
	switch {
	case rest[0] != version:
		return frame{}, fmt.Errorf("the peer speaks version %d of ibperf's exchange, and this end version %d; use the same release at both", rest[0], version)
	case int(k) >= len(kindNames):
		return frame{}, fmt.Errorf("the peer sent a message of unknown kind %d", rest[1])
	case length > maxBody:
		return frame{}, fmt.Errorf("the peer sent a message of %d bytes, over the limit of %d", length, maxBody)
	}
	f := frame{k, make([]byte, length)}
	_, err := io.ReadFull(r, f.body)
	return f, err
}

func (f frame) decode(m message) error {
	if f.kind != m.kind() {
		return fmt.Errorf("the peer sent its %s in place of its %s", f.kind, m.kind())
	}
	d := json.NewDecoder(bytes.NewReader(f.body))
	d.DisallowUnknownFields()
	err := d.Decode(m)
	if err == nil && d.InputOffset() != int64(len(f.body)) {
		err = errors.New("there is more after its end")
	}
	if err != nil {
		return fmt.Errorf("the peer's %s message is malformed: %s", f.kind, printable(err.Error()))
	}
	return nil
}
