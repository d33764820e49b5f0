package rdmatest

import (
	"runtime/metrics"
	"strings"
	"testing"
	"unicode"
	"unicode/utf8"
)

// longestError has room for a few hundred bytes of input, with every one escaped.
const longestError = 1500

// CheckRefusal fails the test if an error that bad input caused is not one short line of printable
// text, fit for a terminal or a log. It accepts nil.
func CheckRefusal(t testing.TB, err error) {
	t.Helper()
	if err == nil {
		return
	}
	text := err.Error()
	if text == "" || len(text) > longestError || !utf8.ValidString(text) || strings.ContainsFunc(text, unicode.IsControl) {
		t.Errorf("the error, of %d bytes, is not one short line of printable text: %.300q", len(text), text)
	}
}

// LimitAllocation fails the test if the whole process allocates more than so many bytes before
// check is called. The count lags by what the runtime has cached, so limit must be at least 1 MiB.
func LimitAllocation(t testing.TB, limit uint64) (check func()) {
	before := allocated()
	return func() {
		t.Helper()
		if used := allocated() - before; used > limit {
			t.Errorf("allocated %d bytes, and the limit is %d", used, limit)
		}
	}
}

func allocated() uint64 {
	sample := []metrics.Sample{{Name: "/gc/heap/allocs:bytes"}}
	metrics.Read(sample)
	return sample[0].Value.Uint64()
}
