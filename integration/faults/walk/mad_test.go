//go:build linux

package walk

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"net/netip"
	"time"

	"github.com/goverbs/goverbs/mad"
	"github.com/goverbs/goverbs/uverbs"
)

var madSteps = []step{
	{1, func(w *walker) { w.openPort() }, "mad.Open"},
	{2, (*walker).describePort, "Port.Local GIDIndex"},
	{4, (*walker).sendToSelf, "Port.Listen Port.Send Receive"},
	{1, func(w *walker) { w.newClient() }, "NewClient"},
	{4, (*walker).ask, "Do Client.Send Client.Local Serve"},
	{1, func(w *walker) { closeOne(w, "mad.Port.Close", &w.madPorts, (*mad.Port).Close) }, "Port.Close"},
	{1, func(w *walker) { closeOne(w, "mad.Client.Close", &w.clients, (*mad.Client).Close) }, "Client.Close"},
}

const (
	madClass    mad.Class = 0x0b // a vendor's, with no header of its own; mlx5's firmware takes the two below it
	madDataSize           = mad.Size - 24
)

func (w *walker) openPort() *madPort {
	p, err := mad.Open(orBad(w, "name", oneOf(w, w.devices...), "absent"), w.number("port", w.IntN(2)))
	return keep(w, "mad.Open", &w.madPorts, &madPort{v: p}, err)
}

func (w *walker) port() *madPort { return w.madPorts.pick(w, nil, (*walker).openPort) }

func (w *walker) describePort() {
	p := w.port().v
	_, err := p.Local()
	w.tried("mad.Port.Local", err)
	// An address that is not there is sought in every entry, which is slow.
	_, err = p.GIDIndex(mayBe(w, w.self.GID, netip.Addr{}))
	w.tried("mad.Port.GIDIndex", err)
}

func (w *walker) madAddr() mad.Addr {
	a := w.self
	if onRoCE {
		a.GID = orBad(w, "GID", a.GID, netip.Addr{})
	} else {
		a.LID = orBad(w, "LID", a.LID, 0)
	}
	a.GIDIndex, a.PKeyIndex = w.number("GIDIndex", mayBe(w, a.GIDIndex, 1, 200)), w.number("PKeyIndex", mayBe(w, 0, 999))
	a.ServiceLevel = orBad[uint8](w, "ServiceLevel", 0, 16)
	return a
}

func (w *walker) madMessage(version uint8, method mad.Method) *mad.Message {
	return &mad.Message{
		Header: mad.Header{Class: madClass, ClassVersion: version, Method: method, TID: w.Uint64()},
		Data:   orBad(w, "length", content(w.Uint64(), madDataSize), noise[:mad.Size]),
	}
}

func (w *walker) checkMAD(data []byte) {
	if len(data) != madDataSize || !bytes.Equal(data, content(binary.LittleEndian.Uint64(data), madDataSize)) {
		w.fail("a MAD arrived as %x", data)
	}
	w.counts.add("MADs checked", 1)
}

// listenOn returns a version of the class that no other port has, unless the walker misuses the call.
func (w *walker) listenOn(p *madPort) (version uint8) {
	version = uint8(1 + w.lastID.Add(1)%127)
	badClasses := []mad.Class{0}
	if onRoCE {
		badClasses = append(badClasses, mad.ClassSubnetDirected)
	}
	config := mad.ListenConfig{
		Class: orBad(w, "Class", madClass, badClasses...), ClassVersion: mayBe(w, version, 1, 255), OUI: orBad[uint32](w, "OUI", 0, 1),
		Methods: orBad(w, "Methods", []mad.Method{mad.MethodGet, mad.MethodSend}, []mad.Method{mad.MethodGetResp}),
	}
	w.did("mad.Port.Listen", p.v.Listen(config))
	return version
}

func (w *walker) sendToSelf() {
	p := w.port()
	version := w.listenOn(p)
	data, _ := w.madMessage(version, mad.MethodSend).MarshalBinary() // No data must be refused too.
	w.did("mad.Port.Send", w.port().v.Send(mad.Packet{Addr: w.madAddr(), Data: data, Timeout: orBad(w, "Timeout", 0, -time.Second, 1<<62)}))
	ctx := w.context(context.Background())
	w.inBackground(func(w *walker) {
		if packet, err := p.v.Receive(ctx); w.did("mad.Port.Receive", err) && packet.Err == nil {
			w.checkMAD(packet.Data[mad.Size-madDataSize:])
		}
	})
}

func (w *walker) newClient() *client {
	var transport mad.Transport
	if p := w.careful().openPort(); p != nil && !w.misuses() {
		transport = p.v // It stays in the pool too, where others may close it or take its packets.
	}
	c, err := mad.NewClient(transport, &mad.ClientConfig{
		Timeout: w.duration("Timeout", 10*w.callTime()), Retries: w.number("Retries", uverbs.None), MaxInFlight: orBad(w, "MaxInFlight", w.IntN(3), -1),
	})
	return keep(w, "mad.NewClient", &w.clients, &client{v: c}, err)
}

func (w *walker) ask() {
	p := w.careful().port()
	version := w.careful().listenOn(p)
	server := orBad(w, "Server", &mad.Server{Handler: func(_ context.Context, _ mad.Addr, req *mad.Message) (*mad.Message, error) {
		if req.Method != mad.MethodGet {
			return nil, nil
		}
		return req.Reply(req.Data), nil
	}}, nil, new(mad.Server))
	transport := orBad[mad.Transport](w, "Transport", p.v, nil, new(mad.Port))
	ctx, stop := context.WithCancel(context.Background())
	w.inBackground(func(w *walker) {
		err := server.Serve(ctx, transport)
		if errors.Is(err, context.Canceled) {
			err = nil
		}
		w.did("mad.Server.Serve", err)
	})
	c := w.clients.pick(w, nil, (*walker).newClient).v
	mustFail := w.mustFail
	_, err := c.Local()
	w.tried("mad.Client.Local", err)
	w.mustFail = mustFail
	w.did("mad.Client.Send", c.Send(w.madAddr(), orBad(w, "message", w.madMessage(version, mad.MethodSend), nil)))
	w.mustFail = mustFail
	asking, to, req := w.context(context.Background()), w.madAddr(), orBad(w, "message", w.madMessage(version, mad.MethodGet), nil)
	w.inBackground(func(w *walker) {
		defer stop()
		if resp, err := c.Do(asking, to, req); w.did("mad.Client.Do", err) {
			if w.checkMAD(resp.Data); !bytes.Equal(resp.Data, req.Data) {
				w.fail("a request got another's response")
			}
		}
	})
}
