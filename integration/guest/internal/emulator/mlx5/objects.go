package mlx5

import "github.com/goverbs/goverbs/integration/guest/internal/emulator/pci"

// object is one that has nothing to it but a number.
type object struct {
	kind   string
	number uint32
}

// numbering gives the ranges that differ from the default.
var numbering = map[string][2]uint32{
	"EQ": {1, 0xff}, "UAR": {firstUAR, uarPages - 1}, "Q_COUNTER": {1, 0xff},
	"QP":   {0x100, 1<<logObjects - 1},
	"MKEY": {0x10, 1<<logObjects - 1}, // key 0x100 ends a scatter list
}

func init() {
	handle(succeed,
		"ENABLE_HCA", "DISABLE_HCA", "SET_ISSI", "INIT_HCA", "TEARDOWN_HCA", "NOP",
		"QUERY_Q_COUNTER", "QUERY_VPORT_COUNTER")
	for _, kind := range []string{"UAR", "PD", "XRCD", "TRANSPORT_DOMAIN", "Q_COUNTER"} {
		handlePlain(kind, "ALLOC_"+kind, "DEALLOC_"+kind)
	}
	// The driver makes one of these for itself, and files both kinds of SRQ under one set of numbers.
	handlePlain("RMP", "CREATE_XRC_SRQ", "DESTROY_XRC_SRQ")
}

func handlePlain(kind, create, destroy string) {
	handle(func(a *adapter, _, out record) status {
		n, result := a.allocate(kind)
		setNumber(out, n)
		return result
	}, create)
	handle(func(a *adapter, in, _ record) status { return a.release(kind, number(in)) }, destroy)
}

func (a *adapter) allocate(kind string) (uint32, status) {
	if a.Is(pci.Exhausted) {
		return 0, noResources
	}
	limits, special := numbering[kind]
	if !special {
		limits = [2]uint32{1, 1<<logObjects - 1}
	}
	for range limits[1] {
		n := max(a.last[kind]+1, limits[0])
		if n > limits[1] {
			n = limits[0]
		}
		a.last[kind] = n
		if !a.exists(kind, n) {
			a.plain[object{kind, n}] = true
			return n, ok
		}
	}
	return 0, noResources
}

func (a *adapter) exists(kind string, n uint32) bool { return a.plain[object{kind, n}] }

func (a *adapter) release(kind string, n uint32) status {
	if !a.exists(kind, n) {
		return badResource
	}
	delete(a.plain, object{kind, n})
	return ok
}

// enter numbers an object, files it, and puts the number in the answer.
func enter[T any](a *adapter, kind string, table map[uint32]*T, v *T, out record) (uint32, status) {
	n, result := a.allocate(kind)
	if result == ok {
		table[n] = v
		setNumber(out, n)
	}
	return n, result
}

// remove undoes enter for the object that a command names.
func remove[T any](a *adapter, kind string, table map[uint32]*T, in record) status {
	delete(table, number(in))
	return a.release(kind, number(in))
}
