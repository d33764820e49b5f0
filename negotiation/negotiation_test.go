package negotiation_test

import (
	"errors"
	"math"
	"math/bits"
	"reflect"
	"strings"
	"testing"

	"github.com/goverbs/goverbs/negotiation"
)

type (
	local     = negotiation.Local
	agreement = negotiation.Agreement
)

// offer takes its values in the order of the wire.
func offer(responderResources, initiatorDepth negotiation.Depth) negotiation.Offer {
	return negotiation.Offer{ResponderResources: responderResources, InitiatorDepth: initiatorDepth}
}

// received is what the kernel makes of an offer.
func received(o negotiation.Offer) negotiation.Event {
	return negotiation.Event{InitiatorDepth: o.ResponderResources, ResponderResources: o.InitiatorDepth}
}

func wants(depth, deviceServes int) local {
	return local{InitiatorDepth: depth, DeviceInitiatorDepth: 128, DeviceResponderResources: deviceServes}
}

func TestWorkedCases(t *testing.T) {
	for name, c := range map[string]struct {
		client, server     local
		request, reply     negotiation.Offer
		clientQP, serverQP [2]negotiation.Depth // max_rd_atomic and max_dest_rd_atomic
	}{
		"equal":              {wants(4, 128), wants(4, 128), offer(128, 4), offer(4, 4), [2]negotiation.Depth{4, 4}, [2]negotiation.Depth{4, 4}},
		"one way":            {wants(0, 128), wants(8, 128), offer(128, 0), offer(0, 8), [2]negotiation.Depth{0, 8}, [2]negotiation.Depth{8, 0}},
		"a small server":     {wants(16, 128), wants(0, 4), offer(128, 16), offer(4, 0), [2]negotiation.Depth{4, 0}, [2]negotiation.Depth{0, 4}},
		"beyond the device":  {wants(200, 128), wants(1, 128), offer(128, 128), offer(128, 1), [2]negotiation.Depth{128, 1}, [2]negotiation.Depth{1, 128}},
		"a small client":     {wants(2, 2), wants(16, 128), offer(2, 2), offer(2, 2), [2]negotiation.Depth{2, 2}, [2]negotiation.Depth{2, 2}},
		"odd, rounding down": {wants(3, 128), wants(5, 128), offer(128, 3), offer(3, 5), [2]negotiation.Depth{2, 5}, [2]negotiation.Depth{4, 3}},
	} {
		request := c.client.Request()
		reply, server := c.server.Reply(received(request).Offer())
		client, err := negotiation.Confirm(request, received(reply).Offer())
		if err != nil || request != c.request || reply != c.reply {
			t.Errorf("%s: request %+v, reply %+v, error %v", name, request, reply, err)
		}
		for a, want := range map[*agreement][2]negotiation.Depth{&client: c.clientQP, &server: c.serverQP} {
			if got := [2]negotiation.Depth{a.MaxRdAtomic(), a.MaxDestRdAtomic()}; got != want {
				t.Errorf("%s: a QP gets %v, want %v", name, got, want)
			}
		}
	}
}

func TestForeignReplies(t *testing.T) {
	if got, err := negotiation.Confirm(offer(128, 1), offer(16, 0)); err != nil || got != (agreement{InitiatorDepth: 1}) {
		t.Errorf("a generous reply gave %+v, %v", got, err)
	}
	_, err := negotiation.Confirm(offer(2, 3), offer(4, 16))
	if e, ok := errors.AsType[*negotiation.ReplyError](err); !ok || *e != (negotiation.ReplyError{Request: offer(2, 3), Reply: offer(4, 16)}) {
		t.Fatalf("a greedy reply gave %v", err)
	}
	if want := "request had initiator depth 3 and responder resources 2, the reply initiator depth 16 and responder resources 4"; !strings.Contains(err.Error(), want) {
		t.Errorf("%q lacks %q", err, want)
	}

	values := []negotiation.Depth{0, 1, 2, 3, 127, 128, 254, 255}
	for _, serves := range values {
		for _, issues := range values {
			for i := range 1 << 16 {
				request, reply := offer(serves, issues), offer(negotiation.Depth(i>>8), negotiation.Depth(i))
				got, err := negotiation.Confirm(request, reply)
				if (err != nil) != (reply.InitiatorDepth > serves) ||
					err == nil && (got.ResponderResources != reply.InitiatorDepth || got.InitiatorDepth > issues || got.InitiatorDepth > reply.ResponderResources) {
					t.Fatalf("request %+v and reply %+v gave %+v, %v", request, reply, got, err)
				}
			}
		}
	}
}

func everyLocal() (all []local) {
	limits := []int{0, 1, 3, 16, 255, 256}
	for _, issue := range []int{0, 1, 3, 16, 17, 255, 256, math.MaxInt} {
		for _, serve := range []int{negotiation.None, 0, 1, 3, 17, 256} {
			for _, deviceIssue := range limits {
				for _, deviceServe := range limits {
					all = append(all, local{InitiatorDepth: issue, ResponderResources: serve, DeviceInitiatorDepth: deviceIssue, DeviceResponderResources: deviceServe})
				}
			}
		}
	}
	return all
}

// roundedUp is what a driver makes of a depth.
func roundedUp(d negotiation.Depth) int {
	if d == 0 {
		return 0
	}
	return 1 << bits.Len8(uint8(d-1))
}

// fault checks the reads that go one way, and says what is wrong with them.
func fault(issuer, server *local, issues, serves agreement) string {
	n, inEffect := int(issues.InitiatorDepth), roundedUp(issues.MaxRdAtomic())
	capped := server.ResponderResources
	if capped == 0 {
		capped = math.MaxInt
	}
	capped = max(capped, 0)
	const reads = negotiation.RemoteRead | negotiation.RemoteAtomic
	switch reserved := int(serves.MaxDestRdAtomic()); {
	case inEffect > n || n > reserved:
		return "more is issued than is served"
	case n > issuer.DeviceInitiatorDepth || reserved > server.DeviceResponderResources:
		return "a device's limit is exceeded"
	case n > issuer.InitiatorDepth || reserved > capped:
		return "an application's limit is exceeded"
	case reserved > n:
		return "more is reserved than will be issued"
	case n != issuer.InitiatorDepth && n != issuer.DeviceInitiatorDepth && n != server.DeviceResponderResources && n != capped && n != 255:
		return "the depth is below every limit"
	case n > 0 && 2*inEffect <= n:
		return "the depth is rounded down too far"
	case serves.Access()&negotiation.RemoteWrite == 0, n > 0 && serves.Access()&reads != reads, n == 0 && serves.Access()&reads != 0:
		return "the access flags are wrong"
	}
	return ""
}

func TestEveryCombination(t *testing.T) {
	all := everyLocal()
	for _, client := range all {
		request := client.Request()
		for _, server := range all {
			reply, passive := server.Reply(received(request).Offer())
			active, err := negotiation.Confirm(request, received(reply).Offer())
			why := fault(&client, &server, active, passive) + fault(&server, &client, passive, active)
			if direct := negotiation.Exchange(request, server.Request()); direct != active {
				why += "swapping requests gives another result"
			}
			if err != nil || why != "" {
				t.Fatalf("client %+v agreed %+v, server %+v agreed %+v: %s %v", client, active, server, passive, why, err)
			}
		}
	}
	t.Logf("%d combinations", len(all)*len(all))
}

// On iWARP each driver takes the reply's numbers for its QP.
func TestIWARP(t *testing.T) {
	if got := offer(2, 4).SettleIWARP(agreement{InitiatorDepth: 128, ResponderResources: 16}); got != (agreement{InitiatorDepth: 4, ResponderResources: 16}) {
		t.Errorf("a driver that was more generous than the offer left %+v", got)
	}
	all := everyLocal()
	for _, client := range all {
		request := client.Request().ForIWARP()
		for _, server := range all {
			reply, _ := server.Reply(received(request).Offer())
			reply = reply.ForIWARP()
			_, err := negotiation.Confirm(request, reply)
			active := request.SettleIWARP(agreement{InitiatorDepth: reply.ResponderResources, ResponderResources: reply.InitiatorDepth})
			passive := reply.SettleIWARP(agreement{InitiatorDepth: reply.InitiatorDepth, ResponderResources: reply.ResponderResources})
			if err != nil || active.InitiatorDepth != passive.ResponderResources || active.ResponderResources != passive.InitiatorDepth ||
				roundedUp(passive.InitiatorDepth) > int(active.ResponderResources) || roundedUp(active.InitiatorDepth) > int(client.Request().InitiatorDepth) ||
				(active.InitiatorDepth == 0) != (min(client.Request().InitiatorDepth, server.Request().ResponderResources) == 0) {
				t.Fatalf("client %+v agreed %+v, server %+v agreed %+v: %v", client, active, server, passive, err)
			}
		}
	}
}

func TestViewsDoNotConvert(t *testing.T) {
	views := []reflect.Type{reflect.TypeFor[negotiation.Offer](), reflect.TypeFor[negotiation.Event](), reflect.TypeFor[agreement]()}
	for _, from := range views {
		for _, to := range views {
			if from.ConvertibleTo(to) != (from == to) {
				t.Errorf("%s converts to %s", from, to)
			}
		}
	}
}
