package wiretest

import (
	"context"
	"sync"
	"testing"

	"github.com/goverbs/goverbs/mad"
	"github.com/goverbs/goverbs/uverbs"
)

// A Transport is a [mad.Transport] whose other end is the test.
type Transport struct {
	// In holds what Receive will return.
	In chan mad.Packet
	// OnSend is given each message that is sent.
	OnSend func(to mad.Addr, m *mad.Message)

	closed chan struct{}
	once   sync.Once

	mu    sync.Mutex
	local mad.Local
}

// NewTransport returns an active port whose subnet manager is at LID 1.
func NewTransport() *Transport {
	return &Transport{
		In: make(chan mad.Packet, 1024), closed: make(chan struct{}),
		local: mad.Local{Device: "test0", Port: 1, Active: true, LID: 2, SMLID: 1},
	}
}

// NewClient returns a client, closed at clean-up, whose requests go to answer.
// That may return nil for silence.
func NewClient(t testing.TB, config *mad.ClientConfig, answer func(to mad.Addr, req *mad.Message) *mad.Message) (*mad.Client, *Transport) {
	tr := NewTransport()
	tr.OnSend = func(to mad.Addr, req *mad.Message) {
		if resp := answer(to, req); resp != nil {
			tr.Deliver(t, resp)
		}
	}
	c, err := mad.NewClient(tr, config)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = c.Close() })
	return c, tr
}

// Deliver queues a message, from LID 9, for Receive.
func (tr *Transport) Deliver(t testing.TB, m *mad.Message) {
	b, err := m.MarshalBinary()
	if err != nil {
		t.Error(err)
	}
	tr.In <- mad.Packet{Addr: mad.Addr{LID: 9}, Data: b}
}

// Send calls OnSend.
func (tr *Transport) Send(p mad.Packet) error {
	m := new(mad.Message)
	if err := m.UnmarshalBinary(p.Data); err != nil {
		return err
	}
	tr.OnSend(p.Addr, m)
	return nil
}

// Receive reads In.
func (tr *Transport) Receive(ctx context.Context) (mad.Packet, error) {
	select {
	case p := <-tr.In:
		return p, nil
	case <-tr.closed:
		return mad.Packet{}, uverbs.ErrClosed
	case <-ctx.Done():
		return mad.Packet{}, ctx.Err()
	}
}

// Local describes the port.
func (tr *Transport) Local() (mad.Local, error) {
	tr.mu.Lock()
	defer tr.mu.Unlock()
	return tr.local, nil
}

// SetManager moves the subnet manager.
func (tr *Transport) SetManager(lid uverbs.LID) {
	tr.mu.Lock()
	defer tr.mu.Unlock()
	tr.local.SMLID = lid
}

// Close wakes Receive.
func (tr *Transport) Close() error {
	tr.once.Do(func() { close(tr.closed) })
	return nil
}
