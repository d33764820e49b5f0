//go:build linux

package walk

import (
	"errors"
	"net"
	"reflect"
	"strings"
	"testing"

	. "github.com/goverbs/goverbs/internal/testutil/errtest"
	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
	"github.com/goverbs/goverbs/mad"
	"github.com/goverbs/goverbs/mad/cm"
	"github.com/goverbs/goverbs/mad/perf"
	"github.com/goverbs/goverbs/mad/sa"
	"github.com/goverbs/goverbs/mad/smp"
	"github.com/goverbs/goverbs/netlinkls"
	"github.com/goverbs/goverbs/rdmacm"
	"github.com/goverbs/goverbs/rdmacm/rsocket"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/work"
)

// These are cases that a walk meets only by chance.

func TestNilAndZeroObjectsRefuseEveryCall(t *testing.T) {
	for _, zero := range []any{
		new(uverbs.Device), new(uverbs.PD), new(uverbs.CQ), new(uverbs.QP), new(uverbs.SRQ), new(uverbs.MR), new(uverbs.MW), new(uverbs.AH),
		new(uverbs.PortInfo), new(rdmacm.Listener), new(rdmacm.Route), new(rdmacm.Request), new(rdmacm.Conn), new(rdmacm.Membership),
		new(rsocket.Listener), new(rsocket.Conn), new(mad.Port), new(mad.Client), new(mad.Server),
		new(sa.Client), new(smp.Client), new(perf.Client), new(netlinkls.Conn),
	} {
		for _, v := range []reflect.Value{reflect.ValueOf(zero), reflect.Zero(reflect.TypeOf(zero))} {
			for i := range v.NumMethod() {
				name, method := v.Type().Method(i).Name, v.Method(i)
				results := method.Call(plainArguments(t, method.Type()))
				last := results[len(results)-1]
				if last.Type() != reflect.TypeFor[error]() || name == "Close" {
					continue
				}
				if err, _ := last.Interface().(error); !errors.Is(err, uverbs.ErrInvalid) && !errors.Is(err, net.ErrClosed) {
					t.Errorf("%s of a %T (nil: %t) gave %v", name, zero, v.IsNil(), err)
				}
			}
		}
	}
}

func TestNilArgumentsAreRefused(t *testing.T) {
	var noServer *netlinkls.Server
	for call, err := range map[string]error{
		"Encode of nil":        ErrOf(cm.Encode(0, nil)),
		"Encode of a nil REJ":  ErrOf(cm.Encode(0, (*cm.REJ)(nil))),
		"Decode of nil":        ErrOf(cm.Decode(nil)),
		"Serve of nil":         new(netlinkls.Server).Serve(nil),
		"Serve of a zero Conn": new(netlinkls.Server).Serve(new(netlinkls.Conn)),
		"Serve by nil":         noServer.Serve(nil),
	} {
		if !errors.Is(err, uverbs.ErrInvalid) {
			t.Errorf("%s gave %v", call, err)
		}
	}
	if err := errors.Join(noServer.Shutdown(t.Context()), noServer.Close()); err != nil {
		t.Error(err)
	}
}

// plainArguments are zero, but for a context, and slices of one element.
func plainArguments(t *testing.T, f reflect.Type) (args []reflect.Value) {
	for in := range f.Ins() {
		switch {
		case in.String() == "context.Context":
			args = append(args, reflect.ValueOf(t.Context()))
		case in.Kind() == reflect.Slice:
			args = append(args, reflect.MakeSlice(in, 1, 1))
		default:
			args = append(args, reflect.Zero(in))
		}
	}
	return args
}

func TestAWindowIsBlamedAfterItsRebindingFails(t *testing.T) {
	dev := Must(uverbs.Open(rdmatest.NeedRC(t).Device))
	defer dev.Close()
	pd, cq := Must(dev.NewPD()), Must(dev.NewCQ(uverbs.CQConfig{}))
	mw := Must(pd.NewMW(uverbs.MWType2))
	bind := func() (*uverbs.QP, *uverbs.MR, error) {
		qp, mr := Must(pd.NewQP(uverbs.QPConfig{SendCQ: cq})), Must(pd.Alloc(64, uverbs.MRConfig{Access: uverbs.BindWindows}))
		if err := qp.Connect(Must(qp.Endpoint()), nil); err != nil {
			t.Fatal(err)
		}
		Must(qp.PostSend([]work.Send{{Op: work.Bind, Binding: Must(mw.Bind(mr, 0, 64, uverbs.RemoteRead))}}))
		c := make([]work.Completion, 1)
		Must(cq.Wait(t.Context(), c))
		return qp, mr, c[0].Err()
	}
	qp, mr, err := bind()
	if _, _, again := bind(); err != nil || again == nil {
		t.Fatalf("binding gave %v, and binding a window that is still bound gave %v", err, again)
	}
	refusals := []error{mr.Close()}
	if onSoftRoCE { // An adapter lets a QP go while it holds a window.
		refusals = append(refusals, qp.Close())
	}
	for _, err := range refusals {
		if !errors.Is(err, uverbs.ErrInUse) || !strings.Contains(err.Error(), mw.String()) {
			t.Errorf("got %v, want ErrInUse by %s", err, mw)
		}
	}
}
