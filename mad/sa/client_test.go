package sa_test

import (
	"errors"
	"slices"
	"strings"
	"testing"
	"testing/synctest"

	"github.com/goverbs/goverbs/mad"
	"github.com/goverbs/goverbs/mad/internal/wiretest"
	"github.com/goverbs/goverbs/mad/sa"
	"github.com/goverbs/goverbs/uverbs"
)

func FuzzHeader(f *testing.F)         { wiretest.Fuzz[sa.Header](f, 20) }
func FuzzNodeRecord(f *testing.F)     { wiretest.Fuzz[sa.NodeRecord](f, 108) }
func FuzzMCMemberRecord(f *testing.F) { wiretest.Fuzz[sa.MCMemberRecord](f, 52) }

// tableServer answers every query with these bytes, in an RMPP message.
func tableServer(t *testing.T, words uint16, records []byte) *sa.Client {
	c, _ := wiretest.NewClient(t, nil, func(_ mad.Addr, req *mad.Message) *mad.Message {
		header, err := sa.Header{AttributeOffset: words}.MarshalBinary()
		if err != nil {
			t.Error(err)
		}
		resp := req.Reply(append(header, records...))
		resp.RMPP.Active = true
		return resp
	})
	return sa.NewClient(c)
}

func TestTableLengths(t *testing.T) {
	for _, c := range []struct {
		words         uint16
		length, count int
		err           string
	}{
		{0, 0, 0, ""},
		{14, 0, 0, ""},
		{14, 3 * 112, 3, ""},
		{14, 2*112 + 108, 3, ""},
		{20, 2 * 160, 2, ""},
		{14, 2*112 + 107, 0, "cut short"},
		{13, 2 * 104, 0, "want at least 108"},
		{0, 112, 0, "want at least 108"},
	} {
		records := make([]byte, c.length)
		for i := range c.count {
			records[i*8*int(c.words)+1] = byte(i + 1)
		}
		got, err := tableServer(t, c.words, records).Nodes(t.Context(), sa.NodeRecord{}, 0)
		if len(got) != c.count || (err == nil) != (c.err == "") || err != nil && !strings.Contains(err.Error(), c.err) {
			t.Errorf("%+v: got %d records, %v", c, len(got), err)
		}
		for i, n := range got {
			if n.LID != uverbs.LID(i+1) {
				t.Errorf("%+v: record %d has LID %d", c, i, n.LID)
			}
		}
	}
}

func FuzzResponse(f *testing.F) {
	for _, n := range []int{0, 63, 64, 200, 640} {
		f.Add(uint16(8), wiretest.Bytes(1, n))
	}
	f.Fuzz(func(t *testing.T, words uint16, records []byte) {
		c := tableServer(t, words, records)
		if _, err := c.Path(t.Context(), mad.PathRecord{}, 0); (err == nil) != (len(records) >= mad.PathRecordSize) {
			t.Errorf("one path from %d bytes: %v", len(records), err)
		}
		if paths, _ := c.Paths(t.Context(), mad.PathRecord{}, 0); len(paths)*mad.PathRecordSize > len(records) {
			t.Errorf("%d paths from %d bytes", len(paths), len(records))
		}
	})
}

func TestClientFollowsTheManager(t *testing.T) {
	for _, formerManager := range []func(*mad.Message) *mad.Message{
		func(*mad.Message) *mad.Message { return nil },
		func(req *mad.Message) *mad.Message {
			resp := req.Reply(req.Data)
			resp.Status = mad.StatusUnsupportedAttribute
			return resp
		},
	} {
		synctest.Test(t, func(t *testing.T) {
			var manager uverbs.LID
			var asked []uverbs.LID
			mc, tr := wiretest.NewClient(t, &mad.ClientConfig{Retries: uverbs.None}, func(to mad.Addr, req *mad.Message) *mad.Message {
				if asked = append(asked, to.LID); to.LID != manager {
					return formerManager(req)
				}
				return req.Reply(req.Data)
			})
			c := sa.NewClient(mc)
			for _, manager = range []uverbs.LID{1, 5, 5, 0, 0, 7} {
				tr.SetManager(manager)
				if _, err := c.ClassPortInfo(t.Context()); manager != 0 && err != nil || manager == 0 && !errors.Is(err, mad.ErrNoSubnetManager) {
					t.Errorf("with the manager at %d: %v", manager, err)
				}
			}
			if want := []uverbs.LID{1, 1, 5, 5, 5, 7}; !slices.Equal(asked, want) {
				t.Errorf("asked %v, want %v", asked, want)
			}
		})
	}
}

func TestCloseLeavesASharedClientOpen(t *testing.T) {
	shared, _ := wiretest.NewClient(t, nil, func(_ mad.Addr, req *mad.Message) *mad.Message { return req.Reply(nil) })
	if err := sa.NewClient(shared).Close(); err != nil {
		t.Fatal(err)
	}
	if _, err := sa.NewClient(shared).ClassPortInfo(t.Context()); err != nil {
		t.Error(err)
	}
}
