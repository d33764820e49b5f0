//go:build linux

package provider_test

import (
	"encoding/binary"
	"errors"
	"math"
	"slices"
	"strings"
	"testing"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/sys"
	. "github.com/goverbs/goverbs/internal/testutil/errtest"
	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

type driver struct {
	name string
	id   sys.DriverID
	abi  uint64
	// keepsIDs means that the provider keeps the requests' IDs, so no entry can make it invent one.
	keepsIDs bool
	// completions is how many an honest kernel gives.
	completions int
}

var drivers = []driver{
	{"rxe", abi.RDMA_DRIVER_RXE, 2, false, 4},
	{"siw", abi.RDMA_DRIVER_SIW, abi.SIW_ABI_VERSION, false, 2},
	{"mlx5", abi.RDMA_DRIVER_MLX5, abi.MLX5_IB_UVERBS_ABI_VERSION, true, 4},
	{"efa", abi.RDMA_DRIVER_EFA, abi.EFA_UVERBS_ABI_VERSION, true, 4},
}

// A lie changes one word of one of the kernel's statements, which are numbered as they are made.
type lie struct {
	Statement, Word uint8
	How             uint8
	Value           uint32
}

const (
	replace = iota
	add
	power
	flip
	ways
)

func (l lie) bytes() []byte {
	b, _ := binary.Append(nil, binary.LittleEndian, l) // Its size is fixed.
	return b
}

func (l lie) apply(statement []byte) {
	word := statement[int(l.Word)%(len(statement)/4)*4:]
	truth := binary.NativeEndian.Uint32(word)
	binary.NativeEndian.PutUint32(word, [ways]uint32{
		replace: l.Value, add: truth + uint32(int8(l.Value)), power: 1 << (l.Value % 32), flip: truth ^ 1<<(l.Value%32),
	}[l.How%ways])
}

// A trial is one program's use of a kernel.
type trial struct {
	*testing.T
	driver
	kernel *kernel
	// names and words hold the name and the size of each statement so far.
	names     []string
	words     []int
	refusals  []error
	posted    map[uint64]bool
	completed int
}

// try uses all of a device that the kernel's lies leave usable. Nothing may panic, fault, hang,
// allocate much, give less than was asked for in silence, or be left behind.
func try(t *testing.T, d driver, lies []lie) *trial {
	defer rdmatest.LimitAllocation(t, 16<<20)()
	r := &trial{T: t, driver: d, posted: map[uint64]bool{}}
	r.kernel = &kernel{driver: d.id, heads: map[uint64]abi.RxeQueueBuf{}, tell: func(name string, statement []byte) {
		for _, l := range lies {
			if int(l.Statement) == len(r.words) && len(statement) >= 4 {
				l.apply(statement)
			}
		}
		r.names, r.words = append(r.names, name), append(r.words, len(statement)/4)
	}}
	defer sys.AddFake(d.name, sys.Fake{Driver: d.id, ABI: d.abi, Open: func() (sys.Kernel, error) { return r.kernel, nil }})()
	if dev, err := uverbs.Open(d.name); r.ok(err) {
		r.use(dev)
		if err := dev.Close(); err != nil {
			t.Error(err)
		}
	}
	if r.kernel.objects != 0 {
		t.Errorf("%d objects were left", r.kernel.objects)
	}
	return r
}

func (r *trial) ok(err error) bool {
	r.Helper()
	if rdmatest.CheckRefusal(r, err); err != nil && !errors.Is(err, errors.ErrUnsupported) {
		r.refusals = append(r.refusals, err)
	}
	return err == nil
}

func (r *trial) granted(what string, got, want int) {
	r.Helper()
	if got < want {
		r.Errorf("%s is %d, and %d was asked for", what, got, want)
	}
}

const (
	cqDepth = 16
	depth   = 4
	sges    = 2
	inline  = 16
	// batch is more than any honest queue takes.
	batch = 80
)

func (r *trial) use(dev *uverbs.Device) {
	r.ok(ErrOf(dev.Port(1)))
	r.ok(ErrOf(dev.GIDs(1)))
	r.ok(ErrOf(dev.GID(1, 0)))
	pd, pdErr := dev.NewPD()
	cq, cqErr := dev.NewCQ(uverbs.CQConfig{Depth: cqDepth})
	if !r.ok(pdErr) || !r.ok(cqErr) {
		return
	}
	r.granted("the CQ's depth", cq.Depth(), cqDepth)
	mr, err := pd.Alloc(64, uverbs.MRConfig{})
	if !r.ok(err) {
		return
	}
	sgl := []work.SGE{mr.Slice(0, 8), mr.Slice(8, 8)}
	configs := []uverbs.QPConfig{{Transport: uverbs.UD}, {Transport: uverbs.RC}}
	if r.id == abi.RDMA_DRIVER_EFA {
		configs[1].Transport = uverbs.SRD
	}
	// Whatever was mapped for a queue that was refused has been unmapped again.
	cqRing, rings := r.kernel.cq, r.kernel.rings
	made := func(err error) bool {
		if err == nil {
			rings = r.kernel.rings
		}
		r.kernel.cq, r.kernel.rings = cqRing, rings
		return r.ok(err)
	}
	if srq, err := pd.NewSRQ(uverbs.SRQConfig{Depth: depth, MaxSGE: sges}); made(err) {
		r.granted("the SRQ's depth", srq.Config().Depth, depth)
		r.granted("the SRQ's SGEs", srq.Config().MaxSGE, sges)
		r.ok(ErrOf(srq.Limit()))
		r.postRecvs(srq.PostRecv, sgl, srq.Config().Depth)
		configs[1].SRQ = srq
	}
	var qps []*uverbs.QP
	for _, config := range configs {
		config.SendCQ, config.SendDepth, config.MaxSendSGE, config.MaxInline, config.Tag = cq, depth, sges, inline, 1
		if config.SRQ == nil {
			config.RecvDepth, config.MaxRecvSGE = depth, sges
		}
		if qp, err := pd.NewQP(config); made(err) {
			qps = append(qps, qp)
			r.start(qp)
			r.post(qp, sgl)
		}
	}
	for i := range 2 * len(qps) {
		r.kernel.complete(i, uint32(i/2+1), 1, i%2 == 0)
	}
	for _, ring := range r.kernel.rings {
		r.kernel.tell("ring", ring[:min(len(ring), 1024)])
	}
	r.poll(cq)
	for _, qp := range qps {
		r.post(qp, sgl)
		r.ok(ErrOf(qp.Query()))
	}
	if r.id == abi.RDMA_DRIVER_RXE && r.ok(cq.Resize(2*cqDepth)) {
		r.granted("the CQ's new depth", cq.Depth(), 2*cqDepth)
	}
	r.poll(cq)
	r.events(dev)
}

func (r *trial) start(qp *uverbs.QP) {
	switch {
	case qp.Config().Transport != uverbs.RC:
		r.ok(qp.Activate())
	case r.id == abi.RDMA_DRIVER_SIW:
		r.ok(qp.Modify(uverbs.QPAttr{State: uverbs.StateRTS}, uverbs.AttrState))
	default:
		r.ok(qp.Connect(uverbs.Endpoint{QP: 9, LID: 2, GID: gid}, nil))
	}
	if n := qp.Number(); n >= 1<<24 {
		r.Errorf("the QP has the number %#x", n)
	}
}

func (r *trial) nextID() uint64 {
	id := uint64(len(r.posted) + 1)
	r.posted[id] = true
	return id
}

// took checks the outcome of posting a batch.
func (r *trial) took(n int, err error, room int) {
	r.Helper()
	if n > room || (n == batch) != (err == nil) {
		r.Errorf("a queue of %d took %d of %d requests: %v", room, n, batch, err)
	}
	if !errors.Is(err, uverbs.ErrQueueFull) {
		r.ok(err)
	}
}

func (r *trial) postRecvs(post func([]work.Recv) (int, error), sgl []work.SGE, room int) {
	recvs := make([]work.Recv, batch)
	for i := range recvs {
		recvs[i] = work.Recv{ID: r.nextID(), SGL: sgl[:1+i%sges]}
	}
	n, err := post(recvs)
	r.took(n, err, room)
}

// post fills a QP's queues, with requests as large as it says that it takes.
func (r *trial) post(qp *uverbs.QP, sgl []work.SGE) {
	config := qp.Config()
	if config.SRQ == nil {
		r.postRecvs(qp.PostRecv, sgl, config.RecvDepth)
	}
	var to work.Dest
	if config.Transport != uverbs.RC {
		ah, err := qp.PD().NewAH(uverbs.Address{LID: 2, GID: gid})
		if !r.ok(err) {
			return
		}
		to = ah.Dest(9, 0)
	}
	data, pieces := make([]byte, min(config.MaxInline, 1024)), slices.Repeat(sgl[:1], min(config.MaxSendSGE, 64))
	sends := make([]work.Send, batch)
	for i := range sends {
		if sends[i] = (work.Send{ID: r.nextID(), SGL: pieces, To: to}); i%2 == 1 {
			sends[i].SGL, sends[i].Inline = nil, data
		}
	}
	n, err := qp.PostSend(sends)
	r.took(n, err, config.SendDepth)
}

func (r *trial) poll(cq *uverbs.CQ) {
	var completions [3]work.Completion
	for range batch {
		n, err := cq.Poll(completions[:])
		if !r.ok(err) || n == 0 {
			return
		}
		for _, c := range completions[:n] {
			if r.keepsIDs && !r.posted[c.ID] {
				r.Errorf("%+v is for no outstanding request", c)
			}
			r.posted[c.ID] = false
			r.completed++
			r.ok(c.Err())
		}
	}
}

// events raises one event for each of the first objects, and then one that marks their end.
func (r *trial) events(dev *uverbs.Device) {
	const last = math.MaxUint32 - 0x1234
	for i, kind := range []uverbs.EventType{
		uverbs.EventPortActive, uverbs.EventCQError, uverbs.EventGIDChange, uverbs.EventSRQLimit, uverbs.EventQPFatal, uverbs.EventLastWQE, last,
	} {
		event := abi.AsyncEventDesc{Element: uint64(i + 1), EventType: uint32(kind)}
		if kind != last {
			r.kernel.tell("event", abi.Bytes(&event))
		}
		if err := r.kernel.raise(event); err != nil {
			r.Fatal(err)
		}
	}
	for {
		e, err := dev.NextEvent(r.Context())
		if !r.ok(err) || e.Type == last {
			return
		}
		rdmatest.CheckRefusal(r, errors.New(e.String()))
	}
}

// mostStatements is more than a kernel makes in a trial.
const mostStatements = 80

// FuzzKernel changes any words of what a kernel and its device tell a provider: the responses to
// commands, the heads of rings, completions, and events.
func FuzzKernel(f *testing.F) {
	for i := range drivers {
		for statement := uint8(0); statement < 60; statement += 10 {
			f.Add(uint8(i), slices.Concat(lie{statement, 1, add, 1}.bytes(), lie{statement + 5, 2, flip, 3}.bytes()))
		}
	}
	f.Fuzz(func(t *testing.T, d uint8, script []byte) {
		lies := make([]lie, min(len(script)/binary.Size(lie{}), 16))
		if _, err := binary.Decode(script, binary.LittleEndian, lies); err != nil {
			t.Fatal(err)
		}
		for i := range lies {
			lies[i].Statement %= mostStatements
		}
		try(t, drivers[int(d)%len(drivers)], lies)
	})
}

func TestSizeLimits(t *testing.T) {
	rxe, siw, mlx5 := drivers[0], drivers[1], drivers[2]
	at := func(d driver, name string) uint8 { return uint8(slices.Index(try(t, d, nil).names, name)) }
	srq := at(rxe, "RxeCreateSRQResp") // Its ring's head comes next.
	for _, c := range []struct {
		driver driver
		lies   []lie
		want   string
	}{
		{rxe, []lie{{srq, 2, replace, 1<<31 + 4096}, {srq + 1, 1, replace, 1<<24 - 1}}, "mask 0xffffff"},
		{siw, []lie{{at(siw, "SIWCreateCQResp"), 1, power, 24}}, "16777216 entries, and the limit is 8388608"},
		{siw, []lie{{at(siw, "SIWCreateQPResp"), 1, power, 16}}, "65536 entries, and the limit is 32768"},
		{mlx5, []lie{{at(mlx5, "uarLength"), 0, power, 30}}, "1073741824 bytes, and the limit is 65536"},
	} {
		if got := errors.Join(try(t, c.driver, c.lies).refusals...); got == nil || !strings.Contains(got.Error(), c.want) {
			t.Errorf("%s with %v gave %v, want %q", c.driver.name, c.lies, got, c.want)
		}
	}
}

// TestEachLie gives each word of each response the extreme values, one at a time.
func TestEachLie(t *testing.T) {
	rdmatest.Slow(t)
	for _, d := range drivers {
		t.Run(d.name, func(t *testing.T) {
			honest := try(t, d, nil)
			if len(honest.refusals) > 0 || honest.completed != d.completions || len(honest.words) > mostStatements {
				t.Fatalf("an honest kernel made %d statements, and gave %d completions and %v", len(honest.words), honest.completed, honest.refusals)
			}
			refused := 0
			for statement, words := range honest.words {
				for word := range min(words, 48) {
					for _, value := range []uint32{0, 1 << 28, math.MaxUint32} {
						l := lie{uint8(statement), uint8(word), replace, value}
						if len(try(t, d, []lie{l}).refusals) > 0 {
							refused++
						}
						if t.Failed() {
							t.Fatalf("the lie was %+v", l)
						}
					}
				}
			}
			t.Logf("%d lies were refused", refused)
		})
	}
}
