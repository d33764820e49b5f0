package main

import (
	"fmt"
	"io"
	"maps"
	"reflect"
	"slices"
	"strconv"
	"strings"
	"text/tabwriter"

	"github.com/goverbs/goverbs/uverbs"
)

// A table is rows of a label and a value, under headings.
type table struct {
	lines   []string
	indent  string
	verbose bool
}

func writeTable(w io.Writer, devices []device, verbose bool) error {
	t := &table{verbose: verbose}
	for i := range devices {
		if i > 0 {
			t.lines = append(t.lines, "")
		}
		t.device(&devices[i])
	}
	columns := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	if _, err := fmt.Fprintln(columns, strings.Join(t.lines, "\n")); err != nil {
		return err
	}
	return columns.Flush()
}

// row leaves out an empty value.
func (t *table) row(label, value string) {
	if value != "" {
		t.lines = append(t.lines, t.indent+label+"\t"+value)
	}
}

func (t *table) device(d *device) {
	t.lines, t.indent = append(t.lines, d.Name), "  "
	driver := d.Driver
	if !d.HasProvider {
		driver += ", no provider"
	}
	t.row("driver", driver)
	t.row("type", d.Type)
	t.row("firmware", d.Firmware)
	t.row("node GUID", d.NodeGUID)
	t.row("system image GUID", d.SystemGUID)
	t.row("PCI address", d.PCIAddress)
	t.row("NUMA node", optional(d.NUMANode))
	t.row("device node", d.Node)
	t.row("error", d.Error)
	if d.limits != nil {
		t.row("transports", strings.Join(d.Transports, " "))
		t.row("max inline data", optional(d.MaxInline))
		t.details(reflect.ValueOf(*d.limits))
	}
	for i := range d.Ports {
		t.port(&d.Ports[i])
	}
}

func (t *table) port(p *port) {
	t.indent = "  "
	t.row(fmt.Sprintf("port %d", p.Number), fmt.Sprintf("%s (%s), %s", p.State, p.PhysicalState, p.LinkLayer))
	t.indent = "    "
	if p.Rate != 0 {
		t.row("rate", p.Rate.String())
	}
	t.row("interface", p.Interface)
	if p.info.LinkLayer == uverbs.InfiniBand {
		t.row("LID", fmt.Sprintf("%d, with the subnet manager at %d", p.LID, p.SMLID))
	}
	if p.portLimits != nil {
		t.row("MTU", fmt.Sprintf("%d of %d", p.ActiveMTU, p.MaxMTU))
		t.details(reflect.ValueOf(*p.portLimits))
	}
	for _, g := range p.GIDs {
		t.row(fmt.Sprintf("GID %d", g.Index), strings.TrimSuffix(fmt.Sprintf("%s, %s, %s", g.Addr, g.Type, g.Interface), ", "))
	}
	var keys []string
	for _, key := range p.PKeys {
		keys = append(keys, fmt.Sprintf("0x%04x", uint16(key)))
	}
	t.row("P_Keys", strings.Join(keys, " "))
	if t.verbose {
		for _, name := range slices.Sorted(maps.Keys(p.Counters)) {
			t.row("counter "+name, strconv.FormatUint(p.Counters[name], 10))
		}
	}
}

// details adds, for -v, a struct's plain fields under their JSON names.
func (t *table) details(v reflect.Value) {
	if !t.verbose {
		return
	}
	for i := range v.NumField() {
		if field := v.Field(i); field.Kind() != reflect.Slice && field.Kind() != reflect.Pointer {
			t.row(v.Type().Field(i).Tag.Get("json"), fmt.Sprint(field))
		}
	}
}

func optional(n *int) string {
	if n == nil {
		return ""
	}
	return strconv.Itoa(*n)
}
