package uverbs

import "testing"

func TestHugePagesOnEachPageSize(t *testing.T) {
	const kib, mib = 1 << 10, 1 << 20
	for _, test := range []struct{ page, size, align int }{
		{4 * kib, 1, 2 * mib},
		{4 * kib, 1024 * mib, 2 * mib},
		{16 * kib, 31 * mib, 2 * mib},
		{16 * kib, 32 * mib, 32 * mib},
		{64 * kib, 1, 2 * mib},
		{64 * kib, 511 * mib, 2 * mib},
		{64 * kib, 513 * mib, 512 * mib},
	} {
		if unit, align := hugePages(test.size, test.page); unit != 2*mib || align != test.align {
			t.Errorf("%+v: got a unit of %d, aligned to %d", test, unit, align)
		}
	}
}
