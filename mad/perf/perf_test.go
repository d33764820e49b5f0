package perf_test

import (
	"testing"

	"github.com/goverbs/goverbs/mad/internal/wiretest"
	"github.com/goverbs/goverbs/mad/perf"
)

func FuzzPortCounters(f *testing.F)         { wiretest.Fuzz[perf.PortCounters](f, 44) }
func FuzzPortCountersExtended(f *testing.F) { wiretest.Fuzz[perf.PortCountersExtended](f, 184) }
