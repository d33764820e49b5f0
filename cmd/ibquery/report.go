package main

import (
	"bytes"
	"encoding/json"
	"fmt"
	"net/netip"
	"reflect"
	"slices"
	"strconv"
	"strings"

	"github.com/goverbs/goverbs/mad"
	"github.com/goverbs/goverbs/uverbs"
)

// A report is a query's result. It also marshals as JSON.
type report interface{ text() string }

func format(r report, asJSON bool) (string, error) {
	if !asJSON {
		return r.text(), nil
	}
	b, err := json.MarshalIndent(r, "", "  ")
	return string(b) + "\n", err
}

// A record is a JSON object that keeps its order.
type record []field

type field struct {
	name  string
	value any // a record, or a string, bool or number
}

// A hex is a number that reads best in hexadecimal.
type hex struct {
	value uint64
	bits  int
}

func (h hex) String() string { return fmt.Sprintf("0x%0*x", h.bits/4, h.value) }

// MarshalJSON writes a string where many JSON readers would round the number.
func (h hex) MarshalJSON() ([]byte, error) {
	if h.bits == 64 {
		return json.Marshal(h.String())
	}
	return json.Marshal(h.value)
}

var hexFields = []string{"CapabilityMask", "CapabilityMask2", "DeviceID", "DiagCode", "GIDPrefix", "PKey", "Revision", "ServiceID", "VendorID"}

// fields lists an attribute's fields under their own names.
func fields[T any](attribute T, omit ...string) record {
	return structFields(reflect.ValueOf(attribute), omit)
}

func structFields(v reflect.Value, omit []string) record {
	var r record
	for f, fv := range v.Fields() {
		if slices.Contains(omit, f.Name) {
			continue
		}
		value := fv.Interface()
		switch typed := value.(type) {
		case mad.MTUCode:
			value = typed.Bytes()
		case uverbs.GUID:
			value = guidText(typed)
		case uverbs.NodeType:
			value = nodeText(typed)
		case uverbs.PortState:
			value = stateText(typed)
		case uverbs.PhysicalState:
			value = physicalText(typed)
		case netip.Addr:
			value = netip.AddrFrom16(typed.As16()).String()
		case fmt.Stringer:
			value = typed.String()
		default:
			if fv.Kind() == reflect.Struct {
				value = structFields(fv, omit)
			} else if slices.Contains(hexFields, f.Name) {
				value = hex{fv.Uint(), f.Type.Bits()}
			}
		}
		r = append(r, field{f.Name, value})
	}
	return r
}

func (r record) MarshalJSON() ([]byte, error) {
	members := make([][]byte, len(r))
	for i, f := range r {
		value, err := json.Marshal(f.value)
		if err != nil {
			return nil, err
		}
		members[i] = fmt.Appendf(nil, "%q:%s", f.name, value)
	}
	return fmt.Appendf(nil, "{%s}", bytes.Join(members, []byte(","))), nil
}

func (r record) text() string {
	var width int
	for _, f := range r {
		width = max(width, len(f.name)+1)
	}
	var b strings.Builder
	for _, f := range r {
		inner, ok := f.value.(record)
		if !ok {
			fmt.Fprintf(&b, "%-*s %s\n", width, f.name+":", printable(fmt.Sprint(f.value)))
			continue
		}
		b.WriteString(f.name + ":\n")
		for line := range strings.Lines(inner.text()) {
			b.WriteString("  " + line)
		}
	}
	return b.String()
}

// printable escapes a node's own text, which could otherwise drive the terminal.
func printable(s string) string {
	quoted := strconv.Quote(s)
	return strings.ReplaceAll(quoted[1:len(quoted)-1], `\"`, `"`)
}

type records []record

func (rs records) text() string {
	texts := make([]string, len(rs))
	for i, r := range rs {
		texts[i] = r.text()
	}
	return strings.Join(texts, "\n")
}
