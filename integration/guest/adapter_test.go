package guest

import (
	"bytes"
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
)

func TestAdaptersComeUpAndObey(t *testing.T) {
	const script = `
		echo $(ls /sys/class/infiniband /sys/class/net | grep -v /)
		[ ! -e /sys/module/rdma_rxe ]
		echo vectors $(ibv_devinfo -v | awk '/num_comp_vectors/ {print $2}')
		for link in ib0 eth0 eth1; do echo $link $(ip -o addr show $link scope global | awk '{print $4}'); done
		reach() { busybox ping -I eth0 -c 1 -W "$1" 198.51.100.2 >/dev/null && echo reached || echo lost; }
		state() { cat /sys/class/infiniband/mlx5_2/ports/1/state 2>/dev/null || echo gone; }
		reach 30
		rdmaadapter mlx5_2 drop; state; reach 1
		rdmaadapter mlx5_2 down; state
		rdmaadapter mlx5_2 remove; state
		rdmaadapter mlx5_2 restore; state; reach 30
		ip netns add far; ip link set eth1 netns far; ip -n far addr add 198.51.100.2/24 dev eth1; ip -n far link set eth1 up
		ip netns exec far busybox nc -l -p 7 -e sh -c 'cat >/scratch/copy' &
		until busybox nc 198.51.100.2 7 </.guest/busybox 2>/dev/null; do sleep 0.1; done
		wait; cmp /.guest/busybox /scratch/copy
		for bad in 'mlx5_9 up' 'efa_0 down' 'efa_0 delay 1ms' 'efa_0 explode'; do rdmaadapter $bad || :; done`
	const want = `efa_0 mlx5_0 mlx5_1 mlx5_2 eth0 eth1 ib0 lo
vectors 2 2 2 2
ib0 203.0.113.1/24 2001:db8:113::1/64
eth0 198.51.100.1/24 2001:db8:100::1/64
eth1 198.51.100.2/24 2001:db8:100::2/64
reached
4: ACTIVE
lost
1: DOWN
gone
4: ACTIVE
reached
rdmaadapter: there is no emulated adapter named mlx5_9
rdmaadapter: efa_0 cannot do that, since the efa driver would take no notice
rdmaadapter: the delay is '1ms', but must be a number of microseconds, of at most nine digits
rdmaadapter: there is no action named explode
`
	var out strings.Builder
	config := Config{Kernel: debianKernel(t, "6.1"), Adapters: []Adapter{EFA, MLX5, MLX5RoCE, MLX5RoCE}, CPUs: 2, Stdout: &out}
	if status, err := Run(t.Context(), config, "sh", "-ec", "exec 2>&1"+script); status != 0 || err != nil || out.String() != want {
		t.Errorf("Run = %d, %v, with output\n%swant\n%s", status, err, &out, want)
	}
}

// The program rings doorbells that belong to no queue. The kernel allows that only while no driver has the adapter.
func TestABrokenRuleFailsASuccessfulProgram(t *testing.T) {
	const script = `ring() {
			cd -P /sys/class/infiniband/$1/device; basename $PWD >driver/unbind
			busybox devmem $(($(sed -n "$(($2 + 1))s/ .*//p" resource) + 0x7f040)) 32 1
		}
		ring efa_0 4; ring mlx5_0 0`
	var trace strings.Builder
	status, err := Run(t.Context(), Config{Kernel: debianKernel(t, "6.12"), Adapters: []Adapter{EFA, MLX5}, Trace: &trace}, "sh", "-ec", script)
	if status != 0 || !errors.Is(err, ErrAdapter) || !strings.Contains(err.Error(), "efa_0: no doorbell") || !strings.Contains(err.Error(), "mlx5_0: ") {
		t.Errorf("Run = %d, %v; want 0, and ErrAdapter naming both adapters", status, err)
	}
	if !strings.Contains(trace.String(), "CREATE_EQ") {
		t.Errorf("the trace lacks the driver's commands:\n%s", &trace)
	}
}

func TestEmulatorsLayoutsAreTheKernels(t *testing.T) {
	tree, err := debianKernel(t, "6.12").source(t.Context())
	if err != nil {
		t.Fatal(err)
	}
	const emulator = "internal/emulator"
	dir := t.TempDir()
	err = errors.Join(os.CopyFS(dir, os.DirFS(emulator)),
		os.WriteFile(filepath.Join(dir, "go.mod"), []byte("module github.com/goverbs/goverbs/integration/guest/"+emulator+"\ngo 1.26\n"), 0o600))
	if err != nil {
		t.Fatal(err)
	}
	generate := exec.Command("go", "generate", "./mlx5", "./efa")
	generate.Dir, generate.Env = dir, append(os.Environ(), "KERNEL_TREE="+tree)
	if out, err := generate.CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, out)
	}
	for _, file := range []string{"mlx5/layout_gen.go", "efa/layout_gen.go"} {
		fresh, freshErr := os.ReadFile(filepath.Join(dir, file))
		kept, keptErr := os.ReadFile(filepath.Join(emulator, file))
		if err := errors.Join(freshErr, keptErr); err != nil || !bytes.Equal(fresh, kept) {
			t.Errorf("%s is not current (%v): run KERNEL_TREE=%s go generate ./integration/guest/...", file, err, tree)
		}
	}
}
