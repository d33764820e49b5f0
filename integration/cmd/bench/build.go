package main

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"

	"github.com/goverbs/goverbs/integration/internal/rdmacore"
)

// recipes are shell commands that run at the module's root, and build a program as $OUT.
// $RDMA_CORE is the prefix of the rdma-core to compare with, and $PEER_CFLAGS builds against it.
var recipes = map[string]string{
	"bench":      `go build -o "$OUT" ./integration/cmd/bench`,
	"ibpingpong": `go build -o "$OUT" ./cmd/ibpingpong`,
	"micro":      `go build -o "$OUT" ./integration/bench/micro`,
	"rings":      `go test -c -o "$OUT" ./uverbs`,
	"micro-cgo":  `CGO_ENABLED=1 CGO_CFLAGS="-O2 -isystem $RDMA_CORE/include" CGO_LDFLAGS="$PEER_CFLAGS" go build -C integration/bench/cgo -o "$OUT"`,
	"micro-c":    `cc $PEER_CFLAGS -O2 -Wall -Werror -pthread -o "$OUT" integration/bench/peers/micro.c -libverbs -lrdmacm`,
	"rings-c":    `cc $PEER_CFLAGS -O2 -Wall -Werror -U_FORTIFY_SOURCE -rdynamic -o "$OUT" integration/bench/peers/rings.c -libverbs`,
}

// ringsSysfs is what libibverbs must find to take rings-c's stand-in for a Soft-RoCE device.
var ringsSysfs = map[string]string{
	"infiniband_verbs/abi_version":         "6",
	"infiniband_verbs/uverbs0/abi_version": "2",
	"infiniband_verbs/uverbs0/ibdev":       "rxe0",
	"infiniband_verbs/uverbs0/dev":         "231:192",
	"infiniband/rxe0/node_type":            "1: CA",
}

// build puts this program, and those that the measures need, in dir.
func build(ctx context.Context, dir, prefix string, chosen []measure) error {
	needed := map[string]bool{"bench": true}
	for _, m := range chosen {
		needed[m.ours.name], needed[m.peer.name], needed[m.also.name] = true, true, true
	}
	for name, recipe := range recipes {
		if !needed[name] {
			continue
		}
		cmd := exec.CommandContext(ctx, "sh", "-c", `cd "$(dirname "$(go env GOMOD)")" && `+recipe)
		cmd.Env = append(os.Environ(), "CGO_ENABLED=0", "GOFLAGS=-trimpath -buildvcs=false", "OUT="+filepath.Join(dir, name),
			"RDMA_CORE="+prefix, "PEER_CFLAGS="+strings.Join(rdmacore.CompilerFlags(prefix), " "))
		if out, err := cmd.CombinedOutput(); err != nil {
			return fmt.Errorf("build %s: %w\n%s", name, err, out)
		}
	}
	for name, content := range ringsSysfs {
		path := filepath.Join(dir, "sysfs", "class", name)
		if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
			return err
		}
		if err := os.WriteFile(path, []byte(content+"\n"), 0o644); err != nil {
			return err
		}
	}
	return nil
}
