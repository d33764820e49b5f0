package rdmacm_test

import (
	"context"
	"fmt"
	"log"

	"github.com/goverbs/goverbs/rdmacm"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

func must[T any](v T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return v
}

// A client sends one message to a server in the same process. 192.0.2.1 stands for an address of
// an interface that has an RDMA device; "rdma link add rxe0 type rxe netdev eth0" makes one.
func Example() {
	ctx := context.Background()
	ln := must(rdmacm.Listen("192.0.2.1:0", nil))
	defer ln.Close()

	go func() {
		route := must(rdmacm.Resolve(ctx, ln.Addr().String(), nil))
		defer route.Close()
		dev := must(uverbs.Open(route.Device))
		defer dev.Close()
		cq := must(dev.NewCQ(uverbs.CQConfig{}))
		qp := must(must(dev.NewPD()).NewQP(uverbs.QPConfig{SendCQ: cq, Port: route.Port, MaxInline: 64, InitiatorDepth: 8}))

		conn := must(route.Connect(ctx, qp, nil))
		defer conn.Close()
		must(qp.PostSend([]work.Send{{Inline: []byte("hello")}}))
		<-conn.Done()
	}()

	req := must(ln.Next(ctx))
	dev := must(uverbs.Open(req.Device))
	defer dev.Close()
	pd, cq := must(dev.NewPD()), must(dev.NewCQ(uverbs.CQConfig{}))
	mr := must(pd.Alloc(64, uverbs.MRConfig{}))
	qp := must(pd.NewQP(uverbs.QPConfig{SendCQ: cq, Port: req.Port}))
	must(qp.PostRecv([]work.Recv{{SGL: []work.SGE{mr.Slice(0, 64)}}}))

	conn := must(req.Accept(ctx, qp, nil))
	defer conn.Close()
	completions := make([]work.Completion, 1)
	must(cq.Wait(ctx, completions))
	if err := completions[0].Err(); err != nil {
		log.Fatal(err)
	}
	fmt.Printf("%s, from a peer that may have %d reads in flight\n", mr.Bytes()[:completions[0].Length], conn.Agreed.ResponderResources)
}

// A client asks which QP serves a port, and sends it a datagram.
func ExampleRoute_Lookup() {
	ctx := context.Background()
	ln := must(rdmacm.Listen("192.0.2.1:0", &rdmacm.ListenConfig{Transport: uverbs.UD}))
	defer ln.Close()
	route := must(rdmacm.Resolve(ctx, ln.Addr().String(), &rdmacm.RouteConfig{Transport: uverbs.UD}))
	defer route.Close()

	// Here one QP plays both parts.
	dev := must(uverbs.Open(route.Device))
	defer dev.Close()
	pd, cq := must(dev.NewPD()), must(dev.NewCQ(uverbs.CQConfig{}))
	mr := must(pd.Alloc(work.GRHSize+64, uverbs.MRConfig{}))
	qp := must(pd.NewQP(uverbs.QPConfig{
		Transport: uverbs.UD, SendCQ: cq, MaxInline: 64, Port: route.Port, PKeyIndex: route.PKeyIndex, QKey: rdmacm.DatagramQKey,
	}))
	must(qp.PostRecv([]work.Recv{{SGL: []work.SGE{mr.Slice(0, work.GRHSize+64)}}}))
	if err := qp.Activate(); err != nil {
		log.Fatal(err)
	}
	go func() {
		if err := must(ln.Next(ctx)).Answer(qp, nil); err != nil {
			log.Fatal(err)
		}
	}()

	service := must(route.Lookup(ctx, nil))
	to := must(pd.NewAH(service.Address)).Dest(service.QP, service.QKey)
	must(qp.PostSend([]work.Send{{Inline: []byte("hello"), To: to, Flags: work.Unsignaled}}))
	completions := make([]work.Completion, 1)
	must(cq.Wait(ctx, completions))
	if err := completions[0].Err(); err != nil {
		log.Fatal(err)
	}
	fmt.Printf("%s\n", mr.Bytes()[work.GRHSize:completions[0].Length])
}
