//go:build linux

package rsocket_test

import (
	"testing"
	"time"

	"github.com/goverbs/goverbs/internal/rdmatest"
	"github.com/goverbs/goverbs/rdmacm"
	"github.com/goverbs/goverbs/rdmacm/rsocket"
	"github.com/goverbs/goverbs/uverbs"
)

func TestOnIWARP(t *testing.T) { behaves(t, rdmatest.NeedSIW(t)) }

func TestAgainstCOnIWARP(t *testing.T) { againstC(t, rdmatest.NeedSIW(t)) }

func TestLongStreamsOnIWARP(t *testing.T) { longStreams(t, rdmatest.NeedSIW(t), false) }

func TestVanishedPeerOnIWARP(t *testing.T) {
	siw := rdmatest.NeedSIW(t)
	noLeaks(t)
	ln := listen(t, siw, rsocket.ListenConfig{Config: rsocket.Config{KeepAlive: uverbs.None, Linger: time.Millisecond}})
	vanishes(t, rdmacm.Addr{}, ln, "lo")
}
