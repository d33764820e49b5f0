// Commands counts what the firmware of the guest's emulated adapters is asked during a step of
// setting up, and prints the figure. testdata/commands.c takes the same steps with libibverbs.
package main

import (
	"encoding/binary"
	"fmt"
	"log"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/goverbs/goverbs/uverbs"
)

const (
	// tries is how often the steps are taken. The least count stands, because the drivers have work of their own.
	tries = 5
	// counterOffset is where an emulated adapter has its count, in its PCI configuration space.
	counterOffset = 208
)

var steps = []string{"open", "ah", "connect", "activate", "register"}

func main() {
	if len(os.Args) != 2 || !slices.Contains(steps, os.Args[1]) {
		log.Fatalf("usage: commands STEP, which is one of %v", steps)
	}
	fmt.Println("figure", fewest(os.Args[1])[os.Args[1]])
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func must[T any](v T, err error) T {
	check(err)
	return v
}

// commands returns the count of all adapters together.
func commands() (total int) {
	for _, path := range must(filepath.Glob("/sys/class/infiniband/*/device/config")) {
		var count [4]byte
		config := must(os.Open(path))
		must(config.ReadAt(count[:], counterOffset))
		check(config.Close())
		total += int(binary.LittleEndian.Uint32(count[:]))
	}
	return total
}

// fewest returns the count for each step asked for. Each is the first of its kind on a newly opened device.
func fewest(wanted ...string) map[string]int {
	counts := map[string]int{}
	step := func(name string, f func()) {
		if name != "open" && !slices.Contains(wanted, name) {
			return
		}
		time.Sleep(20 * time.Millisecond) // What the library keeps only for a burst of calls must not help.
		before := commands()
		f()
		n := commands() - before
		if old, ok := counts[name]; !ok || n < old {
			counts[name] = n
		}
	}
	other := must(uverbs.Open(""))
	name, gid, port := other.Name(), must(other.SelectGID(uverbs.GIDQuery{})), must(other.Port(1))
	check(other.Close())
	for range tries {
		var dev *uverbs.Device
		step("open", func() { dev = must(uverbs.Open(name)) })
		pd, cq := must(dev.NewPD()), must(dev.NewCQ(uverbs.CQConfig{Depth: 64}))
		newQP := func(t uverbs.Transport) (*uverbs.QP, uverbs.Endpoint) {
			qp := must(pd.NewQP(uverbs.QPConfig{Transport: t, SendCQ: cq, SendDepth: 16, RecvDepth: 16}))
			return qp, must(qp.Endpoint())
		}
		step("ah", func() { must(pd.NewAH(uverbs.Address{GID: gid.Addr, LID: port.LID})) })
		if slices.Contains(dev.Transports(), uverbs.RC) {
			step("connect", func() { qp, e := newQP(uverbs.RC); check(qp.Connect(e, nil)) })
		}
		step("activate", func() { qp, _ := newQP(uverbs.UD); check(qp.Activate()) })
		step("register", func() { must(pd.Alloc(64<<10, uverbs.MRConfig{Access: uverbs.LocalWrite})) })
		check(dev.Close())
	}
	return counts
}
