package abi_test

import (
	"debug/dwarf"
	"debug/elf"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/goverbs/goverbs/integration/guest"
	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
)

const kernelSeries = "6.12"

// includes is compiled as part of a kernel module, because many values that
// reach user space are defined only in the kernel's internal headers.
const includes = `
#include <linux/module.h>
#include <rdma/ib.h>
#include <rdma/ib_verbs.h>
#include <rdma/ib_cm.h>
#include <rdma/ib_mad.h>
#include <rdma/ib_pma.h>
#include <rdma/ib_sa.h>
#include <rdma/ib_smi.h>
#include <rdma/rdma_cm.h>
#include <rdma/rdma_cm_ib.h>
#include <uapi/rdma/efa-abi.h>
#include <uapi/rdma/ib_user_ioctl_cmds.h>
#include <uapi/rdma/ib_user_ioctl_verbs.h>
#include <uapi/rdma/ib_user_mad.h>
#include <uapi/rdma/ib_user_sa.h>
#include <uapi/rdma/ib_user_verbs.h>
#include <uapi/rdma/mlx5-abi.h>
#include <uapi/rdma/mlx5_user_ioctl_cmds.h>
#include <uapi/rdma/mlx5_user_ioctl_verbs.h>
#include <uapi/rdma/rdma_netlink.h>
#include <uapi/rdma/rdma_user_cm.h>
#include <uapi/rdma/rdma_user_ioctl.h>
#include <uapi/rdma/rdma_user_ioctl_cmds.h>
#include <uapi/rdma/rdma_user_rxe.h>
#include <uapi/rdma/siw-abi.h>
#include <linux/mlx5/cq.h>
#include <linux/mlx5/device.h>
#include <linux/mlx5/doorbell.h>
#include <linux/mlx5/qp.h>
`

// headers is the directory of a kernel's build system.
type headers string

func newHeaders(t *testing.T) headers {
	if os.Getenv(rdmatest.DownloadEnv) == "" {
		t.Skip("needs Debian's headers for kernel " + kernelSeries + ", which make test downloads")
	}
	rdmatest.NeedProgram(t, "make")
	rdmatest.NeedProgram(t, "gcc")
	t.Parallel()
	kernel, err := guest.FindKernel(t.Context(), kernelSeries)
	if err != nil {
		t.Fatal(err)
	}
	dir, err := kernel.Headers(t.Context())
	if err != nil {
		t.Fatal(err)
	}
	return headers(dir)
}

// compile returns the path of the object file and the compiler's messages.
func (h headers) compile(t *testing.T, code, flags string) (object, messages string, err error) {
	dir := t.TempDir()
	for name, text := range map[string]string{"Kbuild": "obj-m := abi.o\nccflags-y := " + flags + "\n", "abi.c": includes + code} {
		if err := os.WriteFile(filepath.Join(dir, name), []byte(text), 0o644); err != nil {
			t.Fatal(err)
		}
	}
	cmd := exec.CommandContext(t.Context(), "make", "-s", "-C", string(h), "M="+dir, "abi.o")
	cmd.Env = append(cmd.Environ(), "LC_ALL=C", "MAKEFLAGS=")
	out, err := cmd.CombinedOutput()
	return filepath.Join(dir, "abi.o"), string(out), err
}

// structs returns the compiler's layout of those named structs that exist.
func (h headers) structs(t *testing.T, names []string) map[string]*dwarf.StructType {
	object, messages, err := h.compile(t, "", "-g -fno-eliminate-unused-debug-types")
	if err != nil {
		t.Fatalf("compiling the headers: %v\n%s", err, messages)
	}
	file, err := elf.Open(object)
	if err != nil {
		t.Fatal(err)
	}
	defer file.Close()
	data, err := file.DWARF()
	if err != nil {
		t.Fatal(err)
	}
	found := map[string]*dwarf.StructType{}
	for entries := data.Reader(); ; {
		entry, err := entries.Next()
		if err != nil {
			t.Fatal(err)
		}
		if entry == nil {
			return found
		}
		if name, _ := entry.Val(dwarf.AttrName).(string); entry.Tag == dwarf.TagStructType && slices.Contains(names, name) {
			layout, err := data.Type(entry.Offset)
			if err != nil {
				t.Fatalf("struct %s: %v", name, err)
			}
			if s := layout.(*dwarf.StructType); !s.Incomplete {
				found[name] = s
			}
		}
	}
}

// A claim says that a C name has a value, written as a literal.
type claim struct {
	name, value string
	isString    bool
}

var claimError = regexp.MustCompile(`(?m)^claims:(\d+):(?:\d+:)? error: (.*)$`)

// refute returns a fault for each claim that the compiler does not accept.
func (h headers) refute(t *testing.T, claims []claim) []string {
	var code strings.Builder
	code.WriteString("#line 1 \"claims\"\n")
	for _, c := range claims {
		if c.isString {
			fmt.Fprintf(&code, "_Static_assert(!__builtin_strcmp(%s, %s), \"\");\n", c.name, c.value)
		} else {
			// 128 bits compare signed with unsigned values by what they are.
			fmt.Fprintf(&code, "_Static_assert((__int128)(%s) == %s, \"\");\n", c.name,
				regexp.MustCompile(`\d+`).ReplaceAllString(c.value, "(__int128)${0}ULL"))
		}
	}
	_, messages, err := h.compile(t, code.String(), "-g0 -ftrack-macro-expansion=0")
	if err == nil {
		return nil
	}
	var faults []string
	seen := map[int]bool{}
	for _, m := range claimError.FindAllStringSubmatch(messages, -1) {
		line, err := strconv.Atoi(m[1])
		if err != nil || seen[line] {
			continue
		}
		seen[line] = true
		switch c := claims[line-1]; {
		case strings.Contains(m[2], "undeclared"):
			faults = append(faults, c.name+": the headers do not define it")
		case strings.Contains(m[2], "static assertion failed"):
			faults = append(faults, c.name+": is "+c.value+", but not in C")
		default:
			faults = append(faults, c.name+": "+m[2])
		}
	}
	if len(faults) == 0 {
		t.Fatalf("compiling the constants: %v\n%s", err, messages)
	}
	return faults
}
