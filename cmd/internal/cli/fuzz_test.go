package cli

import (
	"io"
	"math"
	"regexp"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
)

func TestSizeLimits(t *testing.T) {
	for size, want := range map[int]string{maxArgument: "unknown flag", maxArgument + 1: "has 4097 bytes, and the limit is 4096"} {
		_, err := declare(new(options)).Parse([]string{"--" + strings.Repeat("\x1b", size-2)}, io.Discard)
		if rdmatest.CheckRefusal(t, err); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%d bytes gave %v, want %q", size, err, want)
		}
	}
	for size, ok := range map[int]bool{64: true, 65: false} {
		if _, err := ParseInt(strings.Repeat("0", size), 0, 1); (err == nil) != ok {
			t.Errorf("%d zeros gave %v", size, err)
		}
	}
}

var cInteger = regexp.MustCompile(`\A[-+]?(0[xX][[:xdigit:]]+|0[0-7]*|[1-9][0-9]*)\z`)

// FuzzParse checks that no value is set outside its range, and that integers are read as C reads them.
func FuzzParse(f *testing.F) {
	f.Add("-n -5 --size=0x10 --sl 017 -evv --mode UD --wait 1.5s --tag a -- -b")
	f.Add("--s=0b1 --events=1_0 -h")
	f.Fuzz(func(t *testing.T, line string) {
		o, args := defaults(), strings.Split(line, " ")
		_, err := declare(&o).Parse(args, io.Discard)
		rdmatest.CheckRefusal(t, err)
		if o.Iters < -5 || o.Iters > 1000 || o.Size < 1 || o.Size > 1<<20 || o.SL > 15 || o.Mode != "rc" && o.Mode != "ud" ||
			o.Wait != 0 && (o.Wait < time.Millisecond || o.Wait > time.Minute) {
			t.Errorf("got %+v", o)
		}
		for _, arg := range args {
			got, err := ParseInt[int64](arg, math.MinInt64, math.MaxInt64)
			want, wantErr := strconv.ParseInt(arg, 0, 64)
			if valid := wantErr == nil && len(arg) <= 64 && cInteger.MatchString(arg); valid != (err == nil) || valid && got != want {
				t.Errorf("%q gave %d and %v", arg, got, err)
			}
		}
	})
}
