package rdmacm

import (
	"math"
	"testing"
	"testing/synctest"
	"time"

	"github.com/goverbs/goverbs/uverbs"
)

func TestWaitersShareALookAtTheirPort(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		port := portKey{math.MaxUint32, 1}
		want := func(port portKey, state error, wantWell bool, wantLooks int) {
			t.Helper()
			looks := 0
			for range 1000 {
				if well := recentlyActive(port, func() error { looks++; return state }); well != wantWell {
					t.Fatalf("with %v, the port is well: %v", state, well)
				}
			}
			if looks != wantLooks {
				t.Errorf("with %v, there were %d looks, want %d", state, looks, wantLooks)
			}
		}
		want(port, nil, true, 1)
		want(portKey{port.index, 2}, uverbs.ErrPortDown, false, 1000)
		time.Sleep(portCheckInterval)
		want(port, uverbs.ErrPortDown, false, 1000)
	})
}
