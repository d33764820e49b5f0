package uverbs_test

import (
	"context"
	"encoding/binary"
	"fmt"
	"log"

	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

// Each example connects QPs within one process. With no adapter, add a software device:
//
//	sudo rdma link add rxe0 type rxe netdev eth0

// try stands in for the handling of errors.
func try[T any](v T, err error) T {
	orExit(err)
	return v
}

func orExit(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

// await returns the next completion, which must be a success.
func await(cq *uverbs.CQ) work.Completion {
	var c [1]work.Completion
	try(cq.Wait(context.Background(), c[:]))
	orExit(c[0].Err())
	return c[0]
}

// join connects two QPs. Between machines, each side sends the other its marshalled Endpoint.
func join(a, b *uverbs.QP) {
	orExit(a.Connect(try(b.Endpoint()), nil))
	orExit(b.Connect(try(a.Endpoint()), nil))
}

func Example_sendReceive() {
	dev := try(uverbs.Open(""))
	defer dev.Close()
	pd, cq := try(dev.NewPD()), try(dev.NewCQ(uverbs.CQConfig{}))
	mr := try(pd.Alloc(4096, uverbs.MRConfig{}))
	sender := try(pd.NewQP(uverbs.QPConfig{SendCQ: try(dev.NewCQ(uverbs.CQConfig{})), MaxInline: 64}))
	receiver := try(pd.NewQP(uverbs.QPConfig{SendCQ: cq}))

	// Receives are posted before the peer can reach the QP.
	try(receiver.PostRecv([]work.Recv{{SGL: []work.SGE{mr.Slice(0, 4096)}}}))
	join(sender, receiver)

	try(sender.PostSend([]work.Send{{Inline: []byte("hello")}}))
	fmt.Printf("%s\n", mr.Bytes()[:await(cq).Length])
}

func Example_write() {
	dev := try(uverbs.Open(""))
	defer dev.Close()
	pd, cq := try(dev.NewPD()), try(dev.NewCQ(uverbs.CQConfig{}))
	source, target := try(pd.Alloc(4096, uverbs.MRConfig{})), try(pd.Alloc(4096, uverbs.MRConfig{Access: uverbs.RemoteWrite}))
	writer, owner := try(pd.NewQP(uverbs.QPConfig{SendCQ: try(dev.NewCQ(uverbs.CQConfig{}))})), try(pd.NewQP(uverbs.QPConfig{SendCQ: cq}))

	// A write with immediate data uses up a receive, which tells the owner that it has landed.
	try(owner.PostRecv([]work.Recv{{}}))
	join(writer, owner)

	n := copy(source.Bytes(), "block")
	try(writer.PostSend([]work.Send{{Op: work.WriteImm, Imm: 7, SGL: []work.SGE{source.Slice(0, n)}, Remote: target.Remote(0)}}))
	c := await(cq)
	fmt.Printf("%s %d\n", target.Bytes()[:c.Length], c.Imm)
}

func Example_read() {
	dev := try(uverbs.Open(""))
	defer dev.Close()
	pd, cq := try(dev.NewPD()), try(dev.NewCQ(uverbs.CQConfig{}))
	value, local := try(pd.Register([]byte("value"), uverbs.MRConfig{Access: uverbs.RemoteRead})), try(pd.Alloc(5, uverbs.MRConfig{}))

	// Only the reader says anything about reads. The owner reserves what it is asked for.
	reader, owner := try(pd.NewQP(uverbs.QPConfig{SendCQ: cq, InitiatorDepth: 8})), try(pd.NewQP(uverbs.QPConfig{SendCQ: cq}))
	join(reader, owner)

	try(reader.PostSend([]work.Send{{Op: work.Read, SGL: []work.SGE{local.Slice(0, 5)}, Remote: value.Remote(0)}}))
	await(cq)
	fmt.Printf("%s, with %d reads served at once\n", local.Bytes(), owner.ReadDepths().ResponderResources)
}

func Example_atomics() {
	dev := try(uverbs.Open(""))
	defer dev.Close()
	pd, cq := try(dev.NewPD()), try(dev.NewCQ(uverbs.CQConfig{}))
	counter, old := try(pd.Alloc(8, uverbs.MRConfig{Access: uverbs.RemoteAtomic})), try(pd.Alloc(8, uverbs.MRConfig{}))
	client := try(pd.NewQP(uverbs.QPConfig{SendCQ: cq, InitiatorDepth: 1}))
	join(client, try(pd.NewQP(uverbs.QPConfig{SendCQ: cq})))

	result := []work.SGE{old.Slice(0, 8)}
	try(client.PostSend([]work.Send{{Op: work.FetchAdd, Value: 5, SGL: result, Remote: counter.Remote(0)}}))
	await(cq)
	try(client.PostSend([]work.Send{{Op: work.CompareSwap, Compare: 5, Value: 9, SGL: result, Remote: counter.Remote(0)}}))
	await(cq)
	fmt.Println("was", binary.NativeEndian.Uint64(old.Bytes()), "and is", binary.NativeEndian.Uint64(counter.Bytes()))
}

func Example_datagrams() {
	dev := try(uverbs.Open(""))
	defer dev.Close()
	pd, cq := try(dev.NewPD()), try(dev.NewCQ(uverbs.CQConfig{}))
	mr := try(pd.Alloc(work.GRHSize+1024, uverbs.MRConfig{}))
	sender := try(pd.NewQP(uverbs.QPConfig{Transport: uverbs.UD, SendCQ: try(dev.NewCQ(uverbs.CQConfig{})), MaxInline: 64}))
	receiver := try(pd.NewQP(uverbs.QPConfig{Transport: uverbs.UD, SendCQ: cq, QKey: 0x1234}))

	try(receiver.PostRecv([]work.Recv{{SGL: []work.SGE{mr.Slice(0, work.GRHSize+1024)}}}))
	orExit(receiver.Activate())
	orExit(sender.Activate())

	peer := try(receiver.Endpoint())
	ah := try(pd.NewAH(peer.Address()))
	try(sender.PostSend([]work.Send{{Inline: []byte("probe"), To: ah.Dest(peer.QP, peer.QKey)}}))
	c := await(cq)
	message, from := mr.Bytes()[work.GRHSize:c.Length], try(receiver.ReplyAddress(&c, mr.Bytes()))
	if c.HasGRH() {
		fmt.Printf("%s from %s\n", message, from.GID)
	} else { // Within an InfiniBand subnet a LID is the whole address.
		fmt.Printf("%s from LID %d\n", message, from.LID)
	}
}

func Example_sharedReceiveQueue() {
	dev := try(uverbs.Open(""))
	defer dev.Close()
	pd, cq, clientCQ := try(dev.NewPD()), try(dev.NewCQ(uverbs.CQConfig{})), try(dev.NewCQ(uverbs.CQConfig{}))
	const slots, size = 8, 64
	mr, srq := try(pd.Alloc(slots*size, uverbs.MRConfig{})), try(pd.NewSRQ(uverbs.SRQConfig{Depth: slots}))
	offer := func(slot uint64) {
		try(srq.PostRecv([]work.Recv{{ID: slot, SGL: []work.SGE{mr.Slice(int(slot)*size, size)}}}))
	}
	for slot := range uint64(slots) {
		offer(slot)
	}

	for i, text := range []string{"one", "two"} {
		client := try(pd.NewQP(uverbs.QPConfig{SendCQ: clientCQ, MaxInline: size}))
		join(client, try(pd.NewQP(uverbs.QPConfig{SendCQ: cq, SRQ: srq, Tag: uint64(i + 1)})))
		try(client.PostSend([]work.Send{{Inline: []byte(text)}}))

		c := await(cq)
		fmt.Printf("client %d says %s\n", c.Tag, mr.Bytes()[c.ID*size:][:c.Length])
		offer(c.ID)
	}
}
