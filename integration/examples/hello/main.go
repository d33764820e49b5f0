// Hello sends a message from a QP to itself. The README shows this program.
package main

import (
	"context"
	"fmt"
	"log"

	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

func main() {
	dev := must(uverbs.Open("")) // the first active device
	defer dev.Close()
	pd, cq := must(dev.NewPD()), must(dev.NewCQ(uverbs.CQConfig{}))
	mr := must(pd.Alloc(4096, uverbs.MRConfig{}))
	qp := must(pd.NewQP(uverbs.QPConfig{SendCQ: cq, MaxInline: 64}))

	check(qp.RecvOne(1, mr.Slice(0, 4096))) // where the message will land
	peer := must(qp.Endpoint())             // a real peer would send you its endpoint
	check(qp.Connect(peer, nil))
	check(qp.SendInline(2, []byte("hello"), work.Unsignaled))

	var done [1]work.Completion
	must(cq.Wait(context.Background(), done[:])) // the receive has completed
	check(done[0].Err())
	fmt.Printf("%s\n", mr.Bytes()[:done[0].Length])
}

func must[T any](v T, err error) T { check(err); return v }

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
