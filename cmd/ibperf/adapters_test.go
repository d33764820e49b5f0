package main

import (
	"strings"
	"testing"

	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
)

// runCases runs each case's flags at both ends, and looks for its fields in the client's last record.
func runCases(t *testing.T, flags, host string, cases map[string]string) {
	t.Helper()
	for args, want := range cases {
		t.Run(args, func(t *testing.T) {
			args := args + " " + flags + " --json "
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

func TestSRD(t *testing.T) {
	rdmatest.NeedDevice(t, rdmatest.EFA)
	runCases(t, "-c SRD", "127.0.0.1", map[string]string{
		"send-lat -n 50 -e":              `"transport":"SRD" "inline":true`,
		"send-bw -n 300 -e -a -q 2 -l 4": `"size":8192 "cq_mod":1 "completions":600}`,
		"write-bw -n 300 -e -t 16":       `"size":65536 "completions":300}`,
		"read-lat -n 50":                 `"operation":"read"`,
		"read-bw -D 0.05 -e -s 100 -q 3": `"qps":3 "cq_mod":1`,
	})
}

// The EFAs sort before the mlx5, and the route leaves by the mlx5.
func TestPassesOverDeviceThatCannot(t *testing.T) {
	rdmatest.NeedDevice(t, rdmatest.EFA)
	cases := map[string]string{"send-bw": `"mlx5_0"`, "atomic-lat -x 1": `"mlx5_0"`, "read-bw -R": `"mlx5_0"`, "write-bw -c SRD": `"efa_0"`}
	runCases(t, "-e -n 5 -s 8", "127.0.0.1", cases)
	runCases(t, "-e -n 5 -s 8", "198.51.100.1", cases)

	server, client := both(t, "atomic-bw -c SRD", "atomic-bw -c SRD 127.0.0.1")
	server.Fails(1, "efa_0 cannot run atomic-bw")
	client.Fails(1, "efa_0 cannot run atomic-bw")
}

func TestMLX5(t *testing.T) {
	rdmatest.NeedDevice(t, rdmatest.MLX5, rdmatest.MLX5RoCE)
	// The route leaves by the second.
	_, second := rdmatest.NeedPair(t)
	runCases(t, "", second.Addr.String(), map[string]string{
		"send-lat -n 50 -e":       `"inline":true "device":"mlx5_1"`,
		"send-bw -n 300 -e -s 64": `"cq_mod":100 "completions":3}`,
		"atomic-bw -n 300 -q 2":   `"server_count":600`,
	})
}

func TestConnectionManagerOnOneMachine(t *testing.T) {
	end := rdmatest.NeedRC(t)
	for _, host := range []string{"127.0.0.1", "::1"} {
		runCases(t, "-R", host, map[string]string{"send-lat -n 5 -e": `"rdma_cm":true "device":"` + end.Device + `"`})
	}
}

func TestSoftIWARP(t *testing.T) {
	rdmatest.Slow(t)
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
	for args, want := range map[string]string{"send-bw -d siw0": "add -R at both ends", "atomic-lat -R": "it has no fetch-and-add"} {
		server, client := both(t, args, args+" "+end.Addr.String())
		server.Fails(1, want)
		client.Fails(1, want)
	}
}
