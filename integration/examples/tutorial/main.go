// Tutorial is a client and a server that use a send, a write and a read. docs/tutorial.md explains it.
package main

import (
	"bytes"
	"context"
	"encoding/binary"
	"fmt"
	"log"
	"os"
	"time"

	"github.com/goverbs/goverbs/rdmacm"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

func main() {
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	switch {
	case len(os.Args) == 3 && os.Args[1] == "server":
		ln := must(rdmacm.Listen(os.Args[2], nil))
		defer ln.Close()
		server(ctx, ln)
	case len(os.Args) == 3 && os.Args[1] == "client":
		client(ctx, os.Args[2])
	default:
		log.Fatal("usage: tutorial server|client HOST:PORT")
	}
}

func must[T any](v T, err error) T { check(err); return v }

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func newQP(dev *uverbs.Device, port int) (*uverbs.PD, *uverbs.CQ, *uverbs.QP) {
	pd := must(dev.NewPD())
	cq := must(dev.NewCQ(uverbs.CQConfig{}))
	qp := must(pd.NewQP(uverbs.QPConfig{
		SendCQ:         cq,
		Port:           port,
		MaxInline:      16, // the longest message for SendInline
		InitiatorDepth: 1,  // how many reads may be in flight
	}))
	return pd, cq, qp
}

func wait(ctx context.Context, cq *uverbs.CQ) work.Completion {
	var done [1]work.Completion
	must(cq.Wait(ctx, done[:]))
	check(done[0].Err())
	return done[0]
}

func server(ctx context.Context, ln *rdmacm.Listener) {
	req := must(ln.Next(ctx))
	dev := must(uverbs.Open(req.Device))
	defer dev.Close()
	pd, cq, qp := newQP(dev, req.Port)

	shared := must(pd.Alloc(256, uverbs.MRConfig{Access: uverbs.RemoteRead | uverbs.RemoteWrite}))
	inbox := must(pd.Alloc(16, uverbs.MRConfig{}))
	check(qp.RecvOne(1, inbox.Slice(0, 16)))

	location := must(binary.Append(nil, binary.BigEndian, shared.Remote(0)))
	conn := must(req.Accept(ctx, qp, &rdmacm.Params{PrivateData: location}))
	defer conn.Close()

	wait(ctx, cq) // for the client's message, which is the text's length
	text := shared.Bytes()[:inbox.Bytes()[0]]
	fmt.Printf("server: found %q\n", text)
	copy(text, bytes.ToUpper(text))
	check(qp.SendInline(2, []byte("ready"), work.Unsignaled))

	select { // The client still needs the shared region.
	case <-conn.Done():
	case <-ctx.Done():
	}
}

func client(ctx context.Context, address string) {
	route := must(rdmacm.Resolve(ctx, address, nil))
	defer route.Close()
	dev := must(uverbs.Open(route.Device))
	defer dev.Close()
	pd, cq, qp := newQP(dev, route.Port)

	buf := must(pd.Alloc(256, uverbs.MRConfig{}))
	inbox := must(pd.Alloc(16, uverbs.MRConfig{}))
	check(qp.RecvOne(1, inbox.Slice(0, 16)))

	conn := must(route.Connect(ctx, qp, nil))
	defer conn.Close()
	var shared work.Remote
	must(binary.Decode(conn.PrivateData, binary.BigEndian, &shared))

	n := copy(buf.Bytes(), "hello, world")
	check(qp.WriteOne(2, buf.Slice(0, n), shared, 0))
	wait(ctx, cq) // for the write

	check(qp.SendInline(3, []byte{byte(n)}, work.Unsignaled))
	reply := wait(ctx, cq) // for the server's message
	fmt.Printf("client: received %q\n", inbox.Bytes()[:reply.Length])

	check(qp.ReadOne(4, buf.Slice(0, n), shared, 0))
	wait(ctx, cq) // for the read
	fmt.Printf("client: read %q\n", buf.Bytes()[:n])

	check(conn.Disconnect(ctx))
}
