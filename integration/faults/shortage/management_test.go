//go:build linux

package shortage

import (
	"bytes"
	"context"
	"errors"

	. "github.com/goverbs/goverbs/internal/testutil/errtest"
	"github.com/goverbs/goverbs/mad"
	"github.com/goverbs/goverbs/netlinkls"
	"github.com/goverbs/goverbs/uverbs"
)

// madClass is a vendor's, with no header of its own. An mlx5's firmware takes the two below it.
const madClass mad.Class = 0x0b

func management(s *sweeper) {
	serving := create(s, "mad's Open", func() (*mad.Port, error) { return mad.Open(own.Device, 1) })
	asking := create(s, "mad's Open of any port", func() (*mad.Port, error) { return mad.Open("", 0) })
	to := s.ownAddress(asking)
	s.do("mad's Listen", func() error { return serving.Listen(mad.ListenConfig{Class: madClass, ClassVersion: 1}) })
	s.echo(serving, asking, to, s.do)
}

// ownAddress sweeps the queries that give a port's own address.
func (s *sweeper) ownAddress(p *mad.Port) mad.Addr {
	local := query(s, "Local", p.Local)
	if onRoCE {
		local.GID = own.Addr6
	}
	return mad.Addr{LID: local.LID, GID: local.GID, GIDIndex: query(s, "GIDIndex", func() (int, error) { return p.GIDIndex(local.GID) })}
}

// echo has one port answer a request from another.
func (s *sweeper) echo(serving, asking *mad.Port, to mad.Addr, do func(string, func() error)) {
	server := mad.Server{Handler: func(_ context.Context, _ mad.Addr, req *mad.Message) (*mad.Message, error) {
		return req.Reply(req.Data), nil
	}}
	go func() { _ = server.Serve(s.ctx, serving) }() // Closing the port ends it.
	client := keep(s, Must(mad.NewClient(asking, &mad.ClientConfig{Timeout: hangTimeout, Retries: uverbs.None})))
	do("Do", func() error {
		req := &mad.Message{Header: mad.Header{Class: madClass, ClassVersion: 1, Method: mad.MethodGet}, Data: s.randomBytes(mad.Size - 24)}
		resp, err := client.Do(s.ctx, to, req)
		if err == nil && !bytes.Equal(resp.Data, req.Data) {
			return errors.New("the response is wrong")
		}
		return err
	})
}

func localService(s *sweeper) {
	s.do("SetKernelTimeout", func() error { return netlinkls.SetKernelTimeout(netlinkls.DefaultKernelTimeout) })
	create(s, "netlinkls's Listen", netlinkls.Listen)
}
