package main

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"log"
	"time"

	"github.com/goverbs/goverbs/cmd/internal/peer"
	"github.com/goverbs/goverbs/rdmacm"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

// One ping is two rounds. In each the client sends an advert for a buffer, and the server, having
// read from the first or written to the second, sends a message of the same size that means "go on".

// advert is big-endian on the wire.
type advert struct {
	Remote work.Remote
	Size   uint32
}

const advertSize = 16

// disconnectTimeout is how long an end that leaves early waits for the peer to acknowledge that.
// The kernel repeats the request after 5 to 7 s.
const disconnectTimeout = 15 * time.Second

// session is one end of one connection.
type session struct {
	*options
	peer.End
	out  *log.Logger
	cq   *uverbs.CQ
	qp   *uverbs.QP
	conn *rdmacm.Conn
	// abandoned is set once the peer has been waited for in vain.
	abandoned bool
	// inbox takes the peer's messages. text is what the server reads, or where it keeps that,
	// and echo is where it writes.
	inbox, text, echo *uverbs.MR
}

func newSession(o *options, out *log.Logger, link *rdmacm.Link) (*session, error) {
	s := &session{options: o, out: out}
	s.Build = s.build
	if err := s.OpenLink(link); err != nil {
		s.Close()
		return nil, err
	}
	return s, nil
}

func (s *session) build() (err error) {
	if s.cq, err = s.Dev.NewCQ(uverbs.CQConfig{}); err != nil {
		return err
	}
	if s.inbox, err = s.PD.Alloc(advertSize, uverbs.MRConfig{}); err != nil {
		return err
	}
	if s.server {
		s.text, err = s.PD.Alloc(maxSize, uverbs.MRConfig{})
	} else if s.text, err = s.PD.Alloc(s.size, uverbs.MRConfig{Access: uverbs.RemoteRead}); err == nil {
		s.echo, err = s.PD.Alloc(s.size, uverbs.MRConfig{Access: uverbs.RemoteWrite})
	}
	if err != nil {
		return err
	}
	s.qp, err = s.NewQP(uverbs.QPConfig{
		SendCQ: s.cq, Port: s.GID.Port, MaxInline: advertSize, InitiatorDepth: s.initiatorDepth, ResponderResources: s.responderResources,
	})
	if err != nil {
		return err
	}
	return s.postReceive()
}

// close has nothing to report: whatever mattered has succeeded or failed by now.
func (s *session) close() {
	if s.conn != nil {
		// Once this process has exited, nothing repeats a lost disconnect request, and rping would wait for ever.
		if !s.abandoned && s.conn.Err() == nil {
			_ = peer.WithTimeout(context.Background(), disconnectTimeout, s.conn.Disconnect)
		}
		_ = s.conn.Close()
	}
	s.Close()
}

// withTimeout bounds a step by --timeout.
func (s *session) withTimeout(ctx context.Context, step func(context.Context) error) error {
	err := s.Dev.Diagnose(s.GID, peer.WithTimeout(ctx, s.timeout, step))
	s.abandoned = errors.Is(err, peer.ErrTimeout) || peer.IsOwnLoss(err) || errors.Is(err, work.RetriesExceeded)
	return err
}

// open makes the connection, with Connect or Accept.
func (s *session) open(ctx context.Context, handshake func(context.Context, *uverbs.QP, *rdmacm.Params) (*rdmacm.Conn, error)) error {
	err := s.withTimeout(ctx, func(ctx context.Context) (err error) {
		s.conn, err = handshake(ctx, s.qp, &s.params)
		return err
	})
	if err != nil || !s.debug {
		return err
	}
	conn := s.conn
	attr, err := s.qp.Query()
	if err != nil {
		return err
	}
	s.out.Printf("connected %s to %s through port %d of %s, MTU %d\n"+
		"agreed initiator depth %d (%d in effect), responder resources %d",
		conn.Local, conn.Remote, conn.Port, conn.Device, attr.PathMTU,
		conn.Agreed.InitiatorDepth, s.qp.ReadDepths().InitiatorDepth, conn.Agreed.ResponderResources)
	if !s.Dev.Attr().IWARP { // iWARP leaves the timers to TCP.
		s.out.Printf("min RNR timer %v, ACK timeout %v, retries %d, RNR retries %d", attr.MinRNRTimer, attr.ACKTimeout, attr.Retries, attr.RNRRetries)
	}
	return nil
}

func (s *session) postReceive() error { return s.qp.RecvOne(0, s.inbox.Slice(0, advertSize)) }

func (s *session) send(a advert) error {
	message, err := binary.Append(nil, binary.BigEndian, a)
	if err != nil {
		return err
	}
	return s.qp.SendInline(0, message, 0)
}

// await waits for a completion of one kind, passing over those of sent messages.
func (s *session) await(ctx context.Context, kind work.Kind) (work.Completion, error) {
	for {
		var batch [1]work.Completion
		_, err := s.cq.Wait(ctx, batch[:])
		switch c := batch[0]; {
		case err != nil:
			return c, err
		case c.Status == work.Flushed:
			if err := s.Dev.Diagnose(s.GID, c.Err()); peer.IsOwnLoss(err) {
				return c, err // A link that goes down does not end the connection.
			}
			select {
			case <-s.conn.Done():
				return c, s.conn.Err()
			case <-ctx.Done():
				return c, ctx.Err()
			}
		case c.Status != work.Success, c.Kind == kind:
			return c, c.Err()
		case c.Kind != work.KindSend:
			return c, errors.New("the peer sent a message out of turn")
		}
	}
}

// receive takes a message of exactly advertSize bytes. The device refuses a longer one.
func (s *session) receive(ctx context.Context) (a advert, err error) {
	c, err := s.await(ctx, work.KindRecv)
	if err != nil {
		return a, err
	}
	if c.Length != advertSize {
		return a, fmt.Errorf("the peer sent %d bytes, not %d; is it rping?", c.Length, advertSize)
	}
	if _, err := binary.Decode(s.inbox.Bytes(), binary.BigEndian, &a); err != nil {
		return a, err
	}
	return a, s.postReceive()
}

// fill writes the nth message: its number, then the characters from A to z over and over, starting
// one further on each time, then a zero.
func fill(buf []byte, n int) {
	const characters = 'z' - 'A' + 1
	rest := buf[copy(buf, fmt.Sprintf("rdma-ping-%d: ", n)):]
	for i := range rest {
		rest[i] = byte('A' + (n+i)%characters)
	}
	buf[len(buf)-1] = 0
}

func untilZero(buf []byte) []byte {
	text, _, _ := bytes.Cut(buf, []byte{0})
	return text
}

// printable keeps a peer's message from driving the terminal. What rping sends is left as it is.
func printable(text []byte) []byte {
	return bytes.Map(func(r rune) rune {
		if r < ' ' || r > '~' {
			return '?'
		}
		return r
	}, text)
}

// ping is the client's part.
func (s *session) ping(ctx context.Context, n int) error {
	fill(s.text.Bytes(), n)
	for _, mr := range []*uverbs.MR{s.text, s.echo} {
		if err := s.send(advert{mr.Remote(0), uint32(s.size)}); err != nil {
			return err
		}
		if _, err := s.receive(ctx); err != nil {
			return err
		}
	}
	if s.validate && !bytes.Equal(s.text.Bytes(), s.echo.Bytes()) {
		return errors.New("data mismatch: the message came back changed")
	}
	if s.verbose {
		s.out.Printf("ping data: %s\n", printable(untilZero(s.echo.Bytes())))
	}
	return nil
}

// pong is the server's part.
func (s *session) pong(ctx context.Context) error {
	source, err := s.receive(ctx)
	if err != nil {
		return err
	}
	if source.Size == 0 || source.Size > maxSize {
		return fmt.Errorf("the client's message has %d bytes, and must have from 1 to %d", source.Size, maxSize)
	}
	if err := s.transfer(ctx, s.qp.ReadOne, work.KindRead, source.Remote, int(source.Size)); err != nil {
		return err
	}
	text := untilZero(s.text.Bytes()[:source.Size])
	if s.verbose {
		s.out.Printf("server ping data: %s\n", printable(text))
	}
	if err := s.send(advert{}); err != nil {
		return err
	}
	sink, err := s.receive(ctx)
	if err != nil {
		return err
	}
	length := min(uint32(len(text)+1), source.Size)
	if length > sink.Size {
		return fmt.Errorf("the client has room for %d bytes of its message's %d", sink.Size, length)
	}
	if err := s.transfer(ctx, s.qp.WriteOne, work.KindWrite, sink.Remote, int(length)); err != nil {
		return err
	}
	return s.send(advert{})
}

// transfer posts a read or a write of the text, and waits for it.
func (s *session) transfer(ctx context.Context, post func(uint64, work.SGE, work.Remote, work.Flags) error, kind work.Kind, remote work.Remote, length int) error {
	if err := post(0, s.text.Slice(0, length), remote, 0); err != nil {
		return err
	}
	_, err := s.await(ctx, kind)
	return err
}
