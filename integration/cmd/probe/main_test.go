package main

import (
	"os"
	"strings"
	"testing"

	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
)

func wantDemo(t *testing.T, want string) {
	t.Helper()
	flags, err := probe()
	if flags != want || err != nil {
		t.Fatalf("probe = %q, %v; want %q", flags, err, want)
	}
	rdmatest.Run(t, rdmatest.Command(t, "ibpingpong"), strings.Fields("--loopback -c -e -n 2 "+flags)...)
}

func wantRefusal(t *testing.T, why string) {
	t.Helper()
	if flags, err := probe(); err == nil || !strings.Contains(err.Error(), why) {
		t.Errorf("probe = %q, %v; want an error with %q", flags, err, why)
	}
}

func removeRxe(t *testing.T) {
	rdmatest.Run(t, "rdma", "link", "delete", "rxe0")
	t.Cleanup(func() {
		rdmatest.Run(t, "rdma", "link", "add", "rxe0", "type", "rxe", "netdev", "rdma0")
		if err := os.Chmod("/dev/infiniband/uverbs0", 0o666); err != nil {
			t.Error(err)
		}
	})
}

// The guest with EFAs, which have no RC, has an mlx5 that sorts after them.
func TestAnMLX5IsChosen(t *testing.T) {
	rdmatest.NeedDevice(t, rdmatest.MLX5, rdmatest.MLX5RoCE, rdmatest.EFA)
	wantDemo(t, "-d mlx5_0")
}

func TestOnlyAUsableDeviceIsChosen(t *testing.T) {
	rdmatest.Slow(t)
	rdmatest.NeedSoftRoCE(t)
	wantDemo(t, "-d rxe0")
	removeRxe(t)
	wantRefusal(t, "there is no RDMA device")
	t.Run("no provider", func(t *testing.T) {
		rdmatest.LoadModule(t, "fakeib")
		wantRefusal(t, "no provider")
	})
	t.Run("down", func(t *testing.T) {
		rdmatest.Run(t, "sh", "-ec", "ip link add down0 type dummy; rdma link add rxe9 type rxe netdev down0")
		defer rdmatest.Run(t, "sh", "-ec", "rdma link delete rxe9; ip link delete down0")
		wantRefusal(t, "is down")
	})
	t.Run("iWARP", func(t *testing.T) {
		wantDemo(t, "-d "+rdmatest.NeedSIW(t).Device+" -R")
	})
}
