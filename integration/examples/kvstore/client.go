package main

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/goverbs/goverbs/rdmacm"
	"github.com/goverbs/goverbs/uverbs"
)

// A client is one connection to a server, for one goroutine at a time. If a call fails midway, as
// when its context ends, the connection is closed and later calls fail too.
type client struct {
	dev     *uverbs.Device
	qp      *uverbs.QP
	conn    *rdmacm.Conn
	replies *uverbs.CQ
	// A request and its reply lie in messages, one after the other. Only value is open to the server.
	messages, value *uverbs.MR
}

func dial(ctx context.Context, address string) (*client, error) {
	route, err := rdmacm.Resolve(ctx, address, nil)
	if err != nil {
		return nil, err
	}
	defer route.Close()
	dev, err := uverbs.Open(route.Device)
	if err != nil {
		return nil, err
	}
	c := &client{dev: dev}
	if err := c.connect(ctx, route); err != nil {
		return nil, errors.Join(err, c.close())
	}
	return c, nil
}

func (c *client) connect(ctx context.Context, route *rdmacm.Route) error {
	pd, err := c.dev.NewPD()
	if err != nil {
		return err
	}
	if c.messages, err = pd.Alloc(maxRequest+headerSize, uverbs.MRConfig{}); err != nil {
		return err
	}
	if c.value, err = pd.Alloc(maxValue, uverbs.MRConfig{Access: uverbs.LocalWrite | uverbs.RemoteRead}); err != nil {
		return err
	}
	if c.replies, err = c.dev.NewCQ(uverbs.CQConfig{Depth: 1}); err != nil {
		return err
	}
	sends, err := c.dev.NewCQ(uverbs.CQConfig{Depth: 1})
	if err != nil {
		return err
	}
	c.qp, err = pd.NewQP(uverbs.QPConfig{
		Port: route.Port, SendCQ: sends, RecvCQ: c.replies, SendDepth: 1, RecvDepth: 1,
		InitiatorDepth: 1, // one READ at a time
	})
	if err != nil {
		return err
	}
	// The server sends only when asked, so each call posts the receive for its own reply.
	c.conn, err = route.Connect(ctx, c.qp, nil)
	return err
}

// close may be called twice. Closing the device closes all that was made on it.
func (c *client) close() error {
	var err error
	if c.conn != nil {
		err = c.conn.Close()
	}
	return errors.Join(err, c.dev.Close())
}

func (c *client) get(ctx context.Context, key string) ([]byte, error) {
	reply, err := c.call(ctx, header{Code: codeGet}, key)
	if err != nil {
		return nil, err
	}
	if err := read(ctx, c.qp, c.value.Slice(0, int(reply.Length)), reply.Value); err != nil {
		return nil, c.fail(err)
	}
	return bytes.Clone(c.value.Bytes()[:reply.Length]), nil
}

func (c *client) put(ctx context.Context, key string, value []byte) error {
	if len(value) > maxValue {
		return fmt.Errorf("the value is longer than %d bytes", maxValue)
	}
	copy(c.value.Bytes(), value)
	_, err := c.call(ctx, header{Code: codePut, Length: uint32(len(value)), Value: c.value.Remote(0)}, key)
	return err
}

func (c *client) delete(ctx context.Context, key string) error {
	_, err := c.call(ctx, header{Code: codeDelete}, key)
	return err
}

// call makes a request, and makes any reply but codeOK an error.
func (c *client) call(ctx context.Context, request header, key string) (header, error) {
	if len(key) > maxKey {
		return header{}, fmt.Errorf("the key is longer than %d bytes", maxKey)
	}
	reply, err := c.exchange(ctx, encode(request, key))
	switch {
	case err != nil:
		return reply, c.fail(err)
	case reply.Code == codeOK:
		return reply, nil
	case reply.Code == codeNotFound:
		return reply, errNotFound
	case reply.Code == codeFull:
		return reply, errFull
	}
	return reply, c.fail(fmt.Errorf("%w: a reply with code %d", errProtocol, reply.Code))
}

func (c *client) exchange(ctx context.Context, request []byte) (header, error) {
	if err := c.qp.RecvOne(0, c.messages.Slice(maxRequest, headerSize)); err != nil {
		return header{}, err
	}
	n := copy(c.messages.Bytes(), request)
	if err := await(ctx, c.qp, c.qp.SendOne(0, c.messages.Slice(0, n), 0)); err != nil {
		return header{}, err
	}
	received, err := next(ctx, c.replies)
	if err != nil {
		return header{}, err
	}
	reply, _, err := decode(c.messages.Bytes()[maxRequest:][:received.Length])
	return reply, err
}

// fail gives up the connection. Otherwise a late reply could pass for the next call's, or the
// server could read the next call's value for this one's key.
func (c *client) fail(cause error) error {
	cause = cmp.Or(c.conn.Err(), cause) // That says more than "flushed" does.
	return errors.Join(fmt.Errorf("lost the connection: %w", cause), c.close())
}
