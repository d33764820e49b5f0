//go:build linux

package walk

import (
	"encoding"
	"math/rand"
	"net/netip"
	"reflect"
	"strings"
	"testing/quick"

	. "github.com/goverbs/goverbs/internal/testutil/errtest"
	"github.com/goverbs/goverbs/rdmacm"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

var (
	valueSteps = []step{
		{2, (*walker).values, "String Error Unwrap Add Network HasGRH Invalidated Completion.Err Endpoint.Address"},
		{4, (*walker).marshal, "Text Binary"},
	}
	machineSteps = []step{
		{2, (*walker).list, "Devices Counters PKeys"},
		{1, (*walker).openFor, "OpenFor"},
	}
)

// callGetters calls each method that takes nothing and cannot fail.
func (w *walker) callGetters(object any) {
	v := reflect.ValueOf(object)
	for i := range v.NumMethod() {
		name, method := v.Type().Method(i).Name, v.Method(i)
		last := method.Type().Out(method.Type().NumOut() - 1)
		if method.Type().NumIn() > 0 || last == reflect.TypeFor[error]() && name != "Err" && name != "Unwrap" {
			continue
		}
		call := strings.TrimPrefix(v.Type().String(), "*") + "." + name
		switch result := method.Call(nil)[0].Interface().(type) {
		case string:
			if name != "Device" && misprinted(result) {
				w.fail("%s gave %q", call, result)
			}
		case error:
			if name == "Err" && !is[*work.Error](result) && whyUnclear(call, result) != "" {
				w.fail("%s gave an error that %s: %v", call, whyUnclear(call, result), result)
			}
		}
		w.tried(call, nil)
	}
}

func (w *walker) values() {
	random := rand.New(rand.NewSource(w.Int64()))
	for _, zero := range []any{
		new(uverbs.Access), new(uverbs.Atomicity), new(uverbs.EventType), new(uverbs.GIDType), new(uverbs.GUID), new(uverbs.LinkLayer),
		new(uverbs.NodeType), new(uverbs.PhysicalState), new(uverbs.PortState), new(uverbs.QPAttrMask), new(uverbs.QPState), new(uverbs.Rate),
		new(uverbs.Transport), new(work.Kind), new(work.Op), new(work.Status), new(work.Error), new(rdmacm.EventType), new(rdmacm.RejectError),
	} {
		if value, ok := quick.Value(reflect.TypeOf(zero).Elem(), random); ok && w.chance(2) {
			reflect.ValueOf(zero).Elem().Set(value)
		}
		w.callGetters(zero)
	}
	ip := oneOf(w, netip.Addr{}, ownIPv4, ownIPv6)
	for _, value := range []any{
		uverbs.GID{Addr: ip, Index: -1}, uverbs.Event{QP: w.qps.pick(w, nil, nil).v, Port: w.IntN(2)}, w.endpoint(), &uverbs.LimitError{},
		&work.Completion{Status: work.Status(w.IntN(3)), Flags: work.CompletionFlags(w.Uint32())}, rdmacm.Addr{IP: ip}, rdmacm.Addr{GID: ip},
	} {
		w.callGetters(value)
	}
	if offset := w.Int(); (work.Remote{}).Add(offset).Add(-offset) != (work.Remote{}) {
		w.fail("Add(%d) is not undone by its negative", offset)
	}
	w.tried("work.Remote.Add", nil)
}

func (w *walker) endpoint() uverbs.Endpoint {
	return uverbs.Endpoint{
		Transport: orBad(w, "Transport", uverbs.UC, 99), QP: orBad(w, "QP", work.QPN(w.IntN(1<<24)), 1<<24), QKey: work.QKey(w.Uint32()),
		GID: oneOf(w, netip.Addr{}, ownIPv4, ownIPv6), MTU: orBad[uverbs.MTU](w, "MTU", 1024, -1, 1<<16+1024),
	}
}

func (w *walker) marshal() {
	e := w.endpoint()
	var back uverbs.Endpoint
	form, encode, decode := "Text", encoding.TextMarshaler(e).MarshalText, back.UnmarshalText
	if w.chance(2) {
		form, encode, decode = "Binary", e.MarshalBinary, back.UnmarshalBinary
	}
	b, err := encode()
	if !w.did("uverbs.Endpoint.Marshal"+form, err) {
		w.mustFail = "nothing to decode"
	}
	if w.did("uverbs.Endpoint.Unmarshal"+form, decode(orBad(w, "encoding", b, nil, noise[:37], noise))) && back != e {
		w.fail("%v came back as %v", e, back)
	}
}

func (w *walker) list() {
	// Listing reads a thousand files, so after the first few times it is done seldom.
	if w.counts.listings.Add(1) <= minOutcomes || w.chance(20) {
		if infos, err := uverbs.Devices(); !w.did("uverbs.Devices", err) || len(infos) == 0 {
			w.fail("the devices are %v: %v", infos, err)
		}
	}
	port := orBad(w, "port", &uverbs.PortInfo{Device: own.Device, Number: w.number("Number", 1)}, nil, new(uverbs.PortInfo))
	mustFail := w.mustFail
	w.did("uverbs.PortInfo.Counters", ErrOf(port.Counters()))
	w.mustFail = mustFail
	w.did("uverbs.PortInfo.PKeys", ErrOf(port.PKeys()))
}

func (w *walker) openFor() {
	dev, _, err := uverbs.OpenFor(orBad(w, "name", oneOf(w, w.devices...), "absent"), w.gidQuery())
	keep(w, "uverbs.OpenFor", &w.devs, &device{v: dev}, err)
}
