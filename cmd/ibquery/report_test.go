package main

import (
	"encoding/json"
	"fmt"
	"maps"
	"math"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/goverbs/goverbs/internal/testutil/ibsim"
	"github.com/goverbs/goverbs/mad"
	"github.com/goverbs/goverbs/mad/perf"
)

// The keys come from the library's structs by reflection, and a type that gains a String method
// would turn from a number to a string. So lines may be added to the record, but never changed.
func TestJSONKeepsItsKeysAndKinds(t *testing.T) {
	s := ibsim.Start(t)
	found := map[string]bool{}
	for _, line := range []string{"node", "node 0,1", "port", "counters", "path 1", "topology"} {
		noteKinds(found, strings.Fields(line)[0], decode[any](t, mustQuery(t, s, "-j %s", line)))
	}
	noteKinds(found, "counters[]", decode[any](t, everyCounter(t, s)))
	record, err := os.ReadFile("testdata/json.txt")
	if err != nil {
		t.Fatal(err)
	}
	if diff := cmp.Diff(strings.Split(strings.TrimSpace(string(record)), "\n"), slices.Sorted(maps.Keys(found))); diff != "" {
		t.Errorf("the JSON differs from testdata/json.txt:\n%s", diff)
	}
}

// everyCounter is the report of an agent that claims all of them, which the simulator's does not.
func everyCounter(t *testing.T, subnet *ibsim.Subnet) string {
	t.Helper()
	client, err := mad.NewClient(subnet.Transport(t, home), &mad.ClientConfig{Timeout: time.Minute})
	if err != nil {
		t.Fatal(err)
	}
	defer client.Close()
	local, err := client.Local()
	if err != nil {
		t.Fatal(err)
	}
	s := session{perf: perf.NewClient(client)}
	class := mad.ClassPortInfo{CapabilityMask: math.MaxUint16, CapabilityMask2: perf.Cap2ExtendedErrors}
	r, err := s.portCounters(t.Context(), mad.Addr{LID: local.LID}, class, 1)
	if err != nil {
		t.Fatal(err)
	}
	text, err := format(r, true)
	if err != nil {
		t.Fatal(err)
	}
	return text
}

func noteKinds(found map[string]bool, path string, value any) {
	switch v := value.(type) {
	case object:
		for key, member := range v {
			noteKinds(found, path+"."+key, member)
		}
	case []any:
		for _, element := range v {
			noteKinds(found, path+"[]", element)
		}
	case json.Number:
		found[path+" number"] = true
	default:
		found[fmt.Sprintf("%s %T", path, v)] = true
	}
}
