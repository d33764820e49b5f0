//go:build linux

package main

import (
	"fmt"
	"net"
	"strings"
	"testing"

	"github.com/goverbs/goverbs/internal/fakedev"
	"github.com/goverbs/goverbs/internal/provider/efa/efatest"
	"github.com/goverbs/goverbs/internal/provider/mlx5/mlx5test"
	"github.com/goverbs/goverbs/internal/rdmatest"
)

// runCases runs each case's flags at both ends, and looks for its fields in the client's last record.
func runCases(t *testing.T, flags, host string, cases map[string]string) {
	t.Helper()
	for args, want := range cases {
		t.Run(args, func(t *testing.T) {
			args := fmt.Sprintf("%s %s --json -p %d ", args, flags, freePort(t))
			_, client := bothHere(t, args, args+host)
			for _, r := range records(t, client) {
				checkFigures(t, parse(t, args), r)
			}
			lines := strings.Split(strings.TrimSpace(client), "\n")
			for field := range strings.FieldsSeq(want) {
				if !strings.Contains(lines[len(lines)-1], field) {
					t.Errorf("want %s in %s", field, client)
				}
			}
		})
	}
}

func freePort(t *testing.T) int {
	t.Helper()
	listener, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	must(t, err)
	defer listener.Close()
	return listener.Addr().(*net.TCPAddr).Port
}

func TestSRD(t *testing.T) {
	adapter := efatest.New(efatest.Full, 1)
	defer adapter.Install("efa_9")()
	runCases(t, "-d efa_9 -c SRD", "127.0.0.1", map[string]string{
		"send-lat -n 50 -e":              `"transport":"SRD" "inline":true`,
		"send-bw -n 300 -e -a -q 2 -l 4": `"size":8192 "cq_mod":1 "completions":600}`,
		"write-bw -n 300 -e -t 16":       `"size":65536 "completions":300}`,
		"read-lat -n 50":                 `"operation":"read"`,
		"read-bw -D 0.05 -e -s 100 -q 3": `"qps":3 "cq_mod":1`,
	})
	must(t, adapter.Check())
}

func TestMLX5(t *testing.T) {
	mlx5test.Install(t, "mlx5_9", fakedev.MLX5{})
	runCases(t, "-d mlx5_9", "127.0.0.1", map[string]string{
		"send-lat -n 50 -e":       `"inline":true`,
		"send-bw -n 300 -e -s 64": `"cq_mod":100 "completions":3}`,
		"atomic-bw -n 300 -q 2":   `"server_count":600`,
	})
}

func TestSoftIWARP(t *testing.T) {
	end := rdmatest.NeedSIW(t)
	runCases(t, "-R", end.Addr.String(), map[string]string{
		"send-lat -n 50 -e -r 1":                            `"device":"siw0" "gid":"198.18.0.1"`,
		"send-bw -n 3000 -e -s 64":                          `"server_count":3000`,
		"send-bw -n 200 -e -s 1K -r 3 -t 10 -l 8 -Q 4 -q 2": `"server_count":400`,
		"send-bw -D 0.2 -e -s 64 -r 1":                      `"rdma_cm":true`,
		"write-lat -n 10":                                   `"inline":true`,
		"write-bw -n 50 -e":                                 `"completions":50}`,
		"read-lat -n 50 -e":                                 `"outstanding_reads":1,`,
		"read-bw -n 50 -e -q 2":                             `"completions":100}`,
	})
	for args, want := range map[string]string{"send-bw": "add -R at both ends", "atomic-lat -R": "it has no fetch-and-add"} {
		server, client := both(t, args, args+" "+end.Addr.String())
		server.Fails(1, want)
		client.Fails(1, want)
	}
}
