//go:build linux

package rdmacm

import (
	"errors"
	"net/netip"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/ucma"
	"github.com/goverbs/goverbs/mad"
	"github.com/goverbs/goverbs/uverbs"
)

func TestEventErrors(t *testing.T) {
	for _, c := range []struct {
		event ucma.Event
		want  error
		words string
	}{
		{ucma.Event{Type: abi.RDMA_CM_EVENT_UNREACHABLE, Status: -int32(syscall.ETIMEDOUT)}, syscall.ETIMEDOUT, "did not answer"},
		{ucma.Event{Type: abi.RDMA_CM_EVENT_UNREACHABLE, Status: 3}, syscall.ECONNREFUSED, "no QP available"},
		{ucma.Event{Type: abi.RDMA_CM_EVENT_UNREACHABLE, Status: 4}, syscall.ECONNREFUSED, "unsupported request"},
		{ucma.Event{Type: abi.RDMA_CM_EVENT_REJECTED, Status: 26}, syscall.ECONNREFUSED, "invalid path MTU"},
		{ucma.Event{Type: abi.RDMA_CM_EVENT_REJECTED, Status: 28, PrivateData: []byte("a\n\x00\x00")}, syscall.ECONNREFUSED, `application: "a\n"`},
		{ucma.Event{Type: abi.RDMA_CM_EVENT_REJECTED, Status: -int32(syscall.ECONNRESET)}, syscall.ECONNREFUSED, "by the application"},
		{ucma.Event{Type: abi.RDMA_CM_EVENT_REJECTED, Status: -int32(syscall.ECONNREFUSED)}, syscall.ECONNREFUSED, "nothing listens"},
		{ucma.Event{Type: abi.RDMA_CM_EVENT_MULTICAST_ERROR, Status: -int32(syscall.ENETRESET)}, syscall.ENETRESET, "reset"},
		{ucma.Event{Type: 99}, syscall.EPROTO, "event 99"},
	} {
		if err := eventError(&c.event); !errors.Is(err, c.want) || !strings.Contains(err.Error(), c.words) {
			t.Errorf("%+v gave %v, want %v and %q", c.event, err, c.want, c.words)
		}
	}
}

func FuzzEventError(f *testing.F) {
	f.Add(uint32(abi.RDMA_CM_EVENT_REJECTED), int32(28), []byte("no\n"))
	f.Add(uint32(abi.RDMA_CM_EVENT_ADDR_ERROR), int32(-1<<31), []byte{})
	f.Fuzz(func(t *testing.T, kind uint32, status int32, data []byte) {
		if text := eventError(&ucma.Event{Type: kind, Status: status, PrivateData: data}).Error(); text == "" || strings.ContainsAny(text, "\n\x00\x1b") {
			t.Errorf("the error is %q", text)
		}
	})
}

func FuzzAddr(f *testing.F) {
	for _, a := range []Addr{
		{IP: netip.MustParseAddr("192.0.2.1"), Port: 7471},
		{IP: netip.MustParseAddr("fe80::1%lo"), Port: 1},
		{GID: netip.MustParseAddr("fe80::2"), PKey: 0x8001, ServiceID: 0x0102030405060708},
	} {
		var raw abi.SockaddrStorage
		sockaddr, err := a.sockaddr()
		if copy(raw[:], sockaddr); err != nil || addrOf(&raw) != a {
			f.Errorf("%s came back as %s, %v", a, addrOf(&raw), err)
		}
		f.Add(sockaddr)
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		var raw, again abi.SockaddrStorage
		copy(raw[:], data)
		a := addrOf(&raw)
		if sockaddr, err := a.sockaddr(); err == nil {
			if copy(again[:], sockaddr); addrOf(&again).String() != a.String() {
				t.Errorf("%s came back as %s", a, addrOf(&again))
			}
		}
	})
}

// None of these gets as far as the kernel.
func TestBadArguments(t *testing.T) {
	ip, gid := netip.MustParseAddr("127.0.0.1"), netip.MustParseAddr("fe80::1")
	resolve := func(address string, config RouteConfig) error {
		_, err := Resolve(t.Context(), address, &config)
		return err
	}
	resolveAddr := func(a Addr) error {
		_, err := ResolveAddr(t.Context(), a, nil)
		return err
	}
	_, listenErr := Listen(":0", &ListenConfig{Backlog: -1})
	_, zeroErr := new(Route).Connect(t.Context(), nil, nil)
	for words, err := range map[string]error{
		"missing port":           resolve("127.0.0.1", RouteConfig{}),
		"invalid port":           resolve("127.0.0.1:65536", RouteConfig{}),
		"has 513 bytes":          resolve("127.0.0.1:"+strings.Repeat("0", 503), RouteConfig{}),
		"names no host":          resolveAddr(Addr{GID: netip.IPv6Unspecified()}),
		"needs an interface":     resolve("[fe80::1]:1", RouteConfig{}),
		"another address family": resolve("[::1]:1", RouteConfig{Source: Addr{IP: ip}}),
		"needs Transport UD":     resolve("239.1.2.3:0", RouteConfig{}),
		"Timeout is -1ns":        resolve("127.0.0.1:1", RouteConfig{Timeout: -1}),
		"no valid MTU":           resolve("127.0.0.1:1", RouteConfig{Path: &mad.PathRecord{}}),
		"neither IP nor GID":     resolveAddr(Addr{}),
		"either IP and Port":     resolveAddr(Addr{IP: ip, GID: gid}),
		"Backlog is -1":          listenErr,
		"must come from Resolve": zeroErr,
		"MinRNRTimer is 1s":      (&Params{MinRNRTimer: time.Second}).check(),
		"ACKTimeout is -1s":      (&Params{ACKTimeout: -time.Second}).check(),
		"PeerRNRRetries is -2":   (&Params{PeerRNRRetries: -2}).check(),
	} {
		if !errors.Is(err, uverbs.ErrInvalid) || !strings.Contains(err.Error(), words) {
			t.Errorf("got %v, want %q", err, words)
		}
	}
	if err := (&Params{Retries: 8}).check(); !errors.As(err, new(*uverbs.LimitError)) {
		t.Errorf("8 retries gave %v", err)
	}
	if err := resolve("127.0.0.1:1", RouteConfig{Transport: uverbs.UC}); !errors.Is(err, errors.ErrUnsupported) {
		t.Errorf("UC gave %v", err)
	}
}
