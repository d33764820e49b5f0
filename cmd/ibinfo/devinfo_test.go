package main

import (
	"encoding/json"
	"fmt"
	"maps"
	"net/netip"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/goverbs/goverbs/cmd/internal/cmdtest"
	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
)

// An object is JSON as a user's script sees it, apart from the types that wrote it.
type object map[string]json.RawMessage

func decode[T any](t *testing.T, text []byte) (v T) {
	t.Helper()
	if err := json.Unmarshal(text, &v); err != nil {
		t.Fatalf("%v in %s", err, text)
	}
	return v
}

func (o object) text(key string) string { return strings.Trim(string(o[key]), `"`) }

func ibinfoJSON(t *testing.T, args ...string) []object {
	t.Helper()
	out := cmdtest.Run(t, rdmatest.Command(t, "ibinfo"), append(args, "--json")...).Succeeds()
	return decode[[]object](t, []byte(out))
}

// devinfoFields returns the "name: value" lines of a part of ibv_devinfo's output.
func devinfoFields(part string) map[string]string {
	fields := map[string]string{}
	for _, m := range regexp.MustCompile(`(?m)^\t*(\w+):\t+(.+)$`).FindAllStringSubmatch(part, -1) {
		fields[m[1]] = m[2]
	}
	return fields
}

// canonical drops the code that ibv_devinfo puts after a value, and writes numbers and names one way.
func canonical(value string) string {
	value, _, _ = strings.Cut(value, " (")
	if n, err := strconv.ParseUint(strings.TrimSuffix(value, "X"), 0, 64); err == nil {
		return strconv.FormatUint(n, 10)
	}
	names := map[string]string{
		"PORT_ACTIVE": "active", "PORT_DOWN": "down", "LINK_UP": "link up", "DISABLED": "disabled", "POLLING": "polling",
		"ATOMIC_HCA": "device", "ATOMIC_NONE": "none", "Unspecified": "unspecified", "invalid value": "0",
	}
	if name, ok := names[value]; ok {
		return name
	}
	return value
}

// agree compares every field of ours but those that ibv_devinfo does not have.
func agree(t *testing.T, ours object, theirs map[string]string, onlyOurs ...string) {
	t.Helper()
	compared := 0
	for _, key := range slices.Sorted(maps.Keys(ours)) {
		if slices.Contains(onlyOurs, key) {
			continue
		}
		compared++
		if want, ok := theirs[key]; !ok || canonical(ours.text(key)) != canonical(want) {
			t.Errorf("%s is %s, and ibv_devinfo says %q", key, ours[key], want)
		}
	}
	t.Logf("compared %d fields", compared)
	if compared < 20 {
		t.Errorf("only %d fields were compared", compared)
	}
}

// downDevice returns a device other than the first whose port is down until clean-up.
func downDevice(t *testing.T) string {
	t.Helper()
	if rdmatest.On(rdmatest.SoftRoCE) {
		cmdtest.AddDevice(t, "rxe9") // It has another MTU too.
		return "rxe9"
	}
	_, second := rdmatest.NeedPair(t, rdmatest.MLX5, rdmatest.MLX5RoCE)
	rdmatest.Control(t, second).Down()
	return second.Device
}

func TestAgreesWithDevinfo(t *testing.T) {
	rdmatest.Slow(t)
	rdmatest.NeedDevice(t)
	devinfo := rdmatest.NeedProgram(t, "ibv_devinfo")
	count, down := 2, ""
	if rdmatest.On(rdmatest.EFA) {
		count = 3
	} else {
		down = downDevice(t)
	}
	devices := ibinfoJSON(t)
	if len(devices) != count {
		t.Fatalf("found %d devices, want %d", len(devices), count)
	}
	for _, d := range devices {
		t.Run(d.text("name"), func(t *testing.T) {
			devicePart, portPart, _ := strings.Cut(rdmatest.Run(t, devinfo, "-v", "-d", d.text("name")), "\t\tport:")
			theirs := devinfoFields(devicePart)
			theirs["name"] = theirs["hca_id"]
			// For rxe and EFA the kernel gives an empty name for the firmware, and libibverbs spells out the number zero.
			if strings.Trim(theirs["fw_ver"], "0.") == "" {
				theirs["fw_ver"] = ""
			}
			if theirs["max_srq"] == "0" { // It then leaves these out.
				theirs["max_srq_wr"], theirs["max_srq_sge"] = "0", "0"
			}
			agree(t, d, theirs, "driver", "node_type", "device_path", "pci_address", "numa_node", "has_provider", "transports", "max_inline_data", "ports")

			p := decode[[]object](t, d["ports"])[0]
			theirs = devinfoFields("port:" + portPart)
			var lanes, gbps float64
			if _, err := fmt.Sscanf(canonical(theirs["active_width"])+" "+theirs["active_speed"], "%g %g", &lanes, &gbps); err != nil {
				t.Fatal(err)
			}
			theirs["rate_bits_per_sec"] = fmt.Sprintf("%.0f", lanes*gbps*1e9)
			onlyOurs := []string{"interface", "gids", "pkeys", "counters"}
			if d.text("driver") == "efa" {
				onlyOurs = append(onlyOurs, "phys_state")
			}
			agree(t, p, theirs, onlyOurs...)

			var got, want []string
			for _, g := range decode[[]gid](t, p["gids"]) {
				got = append(got, fmt.Sprintf("%d %s, %s", g.Index, netip.AddrFrom16(g.Addr.As16()), g.Type))
			}
			for _, m := range regexp.MustCompile(`GID\[ *(\d+)\]:\t+(.+)`).FindAllStringSubmatch(portPart, -1) {
				addr, kind, _ := strings.Cut(m[2], ", ")
				if kind == "" { // It names the type only on Ethernet.
					kind = "InfiniBand"
				}
				want = append(want, fmt.Sprintf("%s %s, %s", m[1], netip.MustParseAddr(addr), kind))
			}
			least := 1
			if p.text("link_layer") == "Ethernet" {
				least = 3
			}
			if diff := cmp.Diff(want, got); diff != "" || d.text("name") != down && len(got) < least {
				t.Errorf("GIDs %q differ from ibv_devinfo's (-theirs +ours):\n%s", got, diff)
			}
		})
	}
}
