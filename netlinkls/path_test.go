package netlinkls

import (
	"maps"
	"slices"
	"strings"
	"testing"

	"github.com/goverbs/goverbs/mad"
	"github.com/goverbs/goverbs/uverbs"
)

func record(dlid uverbs.LID) *mad.PathRecord {
	return &mad.PathRecord{SGID: localGID, DGID: peerGID, SLID: 2, DLID: dlid, PKey: 0xffff, Reversible: true, MTU: mad.MTU2048, Rate: mad.Rate10Gbps}
}

func sixPaths() PathSet {
	return PathSet{Paths{record(11), record(12), record(13)}, Paths{record(14), record(15), record(16)}}
}

func TestPathSetFor(t *testing.T) {
	oneWay := record(12)
	oneWay.Reversible = false
	type picked struct {
		flags PathFlags
		dlid  uverbs.LID
	}
	for name, test := range map[string]struct {
		set  PathSet
		use  PathUse
		want []picked // nil for an error
	}{
		"all of six":             {sixPaths(), UseAll, []picked{{0x2b, 11}, {0x0a, 12}, {0x12, 13}, {0x2d, 14}, {0x0c, 15}, {0x14, 16}}},
		"one way of six":         {sixPaths(), UseUnidirectional, []picked{{0x0a, 12}}},
		"management of six":      {sixPaths(), UseManagement, []picked{{0x2b, 11}, {0x2d, 14}}},
		"all of one":             {PathSet{Primary: Paths{Management: record(11)}}, UseAll, []picked{{0x2b, 11}}},
		"one way by management":  {PathSet{Primary: Paths{Management: record(11)}}, UseUnidirectional, []picked{{0x0a, 11}}},
		"management by outbound": {PathSet{Primary: Paths{Outbound: record(12)}}, UseManagement, []picked{{0x2b, 12}}},
		"one way, irreversible":  {PathSet{Primary: Paths{Outbound: oneWay}}, UseUnidirectional, []picked{{0x0a, 12}}},
		"all, irreversible":      {PathSet{Primary: Paths{Outbound: oneWay}}, UseAll, nil},
		"inbound alone":          {PathSet{Primary: Paths{Inbound: record(13)}}, UseUnidirectional, nil},
		"alternate alone":        {PathSet{Alternate: sixPaths().Alternate}, UseAll, nil},
		"incomplete alternate":   {PathSet{sixPaths().Primary, Paths{Inbound: record(16)}}, UseAll, nil},
		"unknown use":            {sixPaths(), 3, nil},
	} {
		paths, err := test.set.For(test.use)
		var got []picked
		for _, p := range paths {
			got = append(got, picked{p.Flags, p.Record.DLID})
		}
		if !slices.Equal(got, test.want) || (err != nil) != (test.want == nil) {
			t.Errorf("%s: got %x, %v; want %x", name, got, err, test.want)
		}
		if err == nil {
			if err := checkUsable(paths, test.use); err != nil {
				t.Errorf("%s: the server would refuse it: %v", name, err)
			}
		}
	}
}

func TestUnusableAnswers(t *testing.T) {
	flagged := func(flags ...PathFlags) (paths []Path) {
		for _, f := range flags {
			paths = append(paths, Path{f, *record(3)})
		}
		return paths
	}
	badSL := flagged(0x2b)
	badSL[0].Record.SL = 16
	tests := map[string]struct {
		paths []Path
		use   PathUse
		want  string
	}{
		"empty":                    {nil, UseAll, "would take no path"},
		"no management":            {flagged(0x0a, 0x12), UseAll, "would take no path"},
		"management comes fourth":  {flagged(0x0a, 0x12, 0x0a, 0x2b), UseAll, "would take no path"},
		"only an alternate":        {flagged(0x2d), UseAll, "would take no path"},
		"inbound for a datagram":   {flagged(0x12), UseUnidirectional, "would take no path"},
		"one way for management":   {flagged(0x0b), UseManagement, "would take no path"},
		"a path with no direction": {flagged(0x2b, 0x22), UseAll, "path 1, flagged 0x22"},
		"a zero record":            {[]Path{{Flags: 0x2b}}, UseAll, "no DLID"},
		"a field out of range":     {badSL, UseAll, "SL"},
		"too many":                 {slices.Repeat(flagged(0x2b), 65), UseAll, "the limit is 64"},
	}
	for _, name := range slices.Sorted(maps.Keys(tests)) {
		test := tests[name]
		if _, err := encodePaths(test.paths, test.use); err == nil || !strings.Contains(err.Error(), test.want) {
			t.Errorf("%s: got %v, want an error with %q", name, err, test.want)
		}
	}
}
