package work_test

import (
	"errors"
	"reflect"
	"testing"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/uverbs/work"
)

// Providers copy these types to and from the kernel's whole.
func TestKernelLayouts(t *testing.T) {
	for ours, kernels := range map[reflect.Type]reflect.Type{
		reflect.TypeFor[work.Completion](): reflect.TypeFor[abi.WC](),
		reflect.TypeFor[work.SGE]():        reflect.TypeFor[abi.SGE](),
	} {
		for i := range kernels.NumField() {
			if a, b := ours.Field(i), kernels.Field(i); a.Offset != b.Offset || a.Type.Kind() != b.Type.Kind() {
				t.Errorf("%s.%s does not lie over %s.%s", ours, a.Name, kernels, b.Name)
			}
		}
	}
}

func TestErr(t *testing.T) {
	c := work.Completion{ID: 5, QP: 17}
	if err := c.Err(); err != nil {
		t.Errorf("success is %v", err)
	}
	c.Status, c.VendorError = 99, 0x81
	if err := c.Err(); err.Error() != "request 5 on QP 17: status 99 (vendor code 0x81)" || !errors.Is(err, c.Status) || errors.Is(err, work.Flushed) {
		t.Errorf("an unknown status is %v", err)
	}
}
