package main

import (
	"testing"

	"github.com/goverbs/goverbs/cmd/internal/cmdtest"
	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
)

// wantDevice checks which device each report names.
func wantDevice(t *testing.T, args, want string, reports ...string) {
	t.Helper()
	for _, out := range reports {
		if r := decodeReport(t, out); r.Device != want {
			t.Errorf("with %q, the %s used %s, want %s", args, r.Role, r.Device, want)
		}
	}
}

// isAt reports whether an address is that of an end: by its LID on InfiniBand, and else by its GID.
func isAt(t *testing.T, a address, end rdmatest.End) bool {
	t.Helper()
	if rdmatest.On(rdmatest.MLX5) {
		return a.LID == cmdtest.LID(t, end.Device)
	}
	return a.GID == end.Addr
}

func TestChoosesDeviceByRoute(t *testing.T) {
	rdmatest.Slow(t)
	rdmatest.NeedRC(t)
	a, b := rdmatest.NeedPair(t)
	for _, flags := range []string{"", "-R"} {
		// b is not the server's first device, so it must move to the one that faces the client.
		server, client := pairHere(t, flags, flags+" "+b.Addr.String())
		wantDevice(t, flags, b.Device, server, client)
		if !isAt(t, decodeReport(t, server).Local[0], b) || !isAt(t, decodeReport(t, client).Local[0], b) {
			t.Errorf("with %q, want the address of %s in:\n%s\n%s", flags, b.Device, server, client)
		}

		server, client = pairHere(t, flags+" -d "+a.Device, flags+" -d "+b.Device+" "+a.Addr.String())
		if !isAt(t, decodeReport(t, server).Remote[0], b) || !isAt(t, decodeReport(t, client).Remote[0], a) {
			t.Errorf("across the link with %q, want %s and %s as peers in:\n%s\n%s", flags, b.Device, a.Device, server, client)
		}
	}
}

// So it is with a two-port adapter that has two cables and one address.
func TestPassesOverDeviceWithNoAddress(t *testing.T) {
	rdmatest.Slow(t)
	rdmatest.NeedSoftRoCE(t)
	cmdtest.Activate(t, "idle0", cmdtest.AddDevice(t, "idle0")) // It sorts before rxe0.
	server, client := pairHere(t, "", here())
	wantDevice(t, "", "rxe0", server, client, loopback(t, "--json -e -n 2"))
	ours(t).run(t, "-d idle0").Fails(1, "routable address", "use -g")
}

// On InfiniBand only the connection manager needs an IP address.
func TestInfiniBandPortWithNoAddress(t *testing.T) {
	rdmatest.Slow(t)
	a, b := rdmatest.NeedPair(t, rdmatest.MLX5)
	cmdtest.RemoveAddresses(t, a)
	wantDevice(t, "", a.Device, loopback(t, "--json -e -n 2"))
	wantDevice(t, "-R", b.Device, loopback(t, "--json -e -n 2 -R"))
	wantRefusal(t, "-R -d "+a.Device, a.Device+" port 1 has no IP address; load ib_ipoib")
}

// The EFAs sort before the mlx5, and the route leaves by the mlx5.
func TestPassesOverDeviceThatCannot(t *testing.T) {
	efa := rdmatest.NeedDevice(t, rdmatest.EFA).Device
	const mlx5, routed = "mlx5_0", "198.51.100.1"
	for _, c := range []struct{ args, host, want string }{
		{"", "127.0.0.1", mlx5}, {"-R", routed, mlx5}, {"-R", "127.0.0.1", mlx5}, {"--srq -q 2 -g 1", routed, mlx5},
		{"--transport srd", routed, efa}, {"--transport srd", "127.0.0.1", efa},
	} {
		server, client := pairHere(t, c.args, c.args+" "+c.host)
		wantDevice(t, c.args+" "+c.host, c.want, server, client)
	}
	for args, want := range map[string]string{"": mlx5, "-R": mlx5, "--transport ud -t": mlx5, "--transport srd": efa} {
		wantDevice(t, args, want, loopback(t, "--json -e -n 2 "+args))
	}
	// If none can, the error is about the first.
	wantRefusal(t, "--transport srd -t", efa+" does not stamp")
	wantRefusal(t, "-R -d "+efa, efa+" has no RC QPs")
}
