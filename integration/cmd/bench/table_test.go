package main

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func TestTable(t *testing.T) {
	var out strings.Builder
	err := printTable(&out, []row{
		{measure{name: "time", unit: "µs"}, "6.1", samples{Ours: []float64{60, 50, 55}, Peer: []float64{50}}},
		{measure{name: "rate", unit: "MB/s", alsoName: "cgo"}, "6.12", samples{Ours: []float64{12, 8}, Peer: []float64{8}, Also: []float64{7}}},
		{measure{name: "ah", unit: "commands"}, "6.12", samples{Ours: []float64{0}, Peer: []float64{0}}},
		{measure{name: "ah", unit: "commands"}, "6.12", samples{Ours: []float64{5}, Peer: []float64{0}}},
		{measure{name: "paired", unit: "ns"}, "6.12", samples{Ours: []float64{10, 20}, Peer: []float64{10, 30}}},
	})
	if err != nil {
		t.Fatal(err)
	}
	lines := strings.Split(out.String(), "\n")
	for i, want := range []string{
		"time 6.1 µs 55.00 18.2% 50.00 0.0% 1.100 - -",
		"rate 6.12 MB/s 10.00 40.0% 8.00 0.0% 1.250 - cgo: 7.00",
		"ah 6.12 commands 0.00 0.0% 0.00 0.0% 1.000 - -",
		"ah 6.12 commands 5.00 0.0% 0.00 0.0% +Inf - -",
		"paired 6.12 ns 15.00 66.7% 20.00 100.0% 0.750 40.0% -",
	} {
		if got := strings.Join(strings.Fields(lines[i+1]), " "); got != want {
			t.Errorf("row %d is %q, want %q", i, got, want)
		}
	}
}

func TestAPeerOnAnotherRDMACoreIsAnError(t *testing.T) {
	for library, ok := range map[string]bool{
		"/new/lib/libibverbs/libmlx5-rdmav65.so": true, "/usr/lib/libc.so.6": true,
		"/usr/lib/libibverbs/librxe-rdmav34.so": false, "/newer/lib/libibverbs.so.1": false,
	} {
		dir := t.TempDir()
		if err := os.WriteFile(filepath.Join(dir, "log.7"), []byte("   7:\tcalling init: "+library+"\n"), 0o644); err != nil {
			t.Fatal(err)
		}
		if err := checkLoaded(dir, "/new"); (err == nil) != ok {
			t.Errorf("with %s loaded, got %v", library, err)
		}
	}
}
