package nldev_test

import (
	"fmt"
	"os/exec"
	"slices"
	"strings"
	"testing"

	"github.com/goverbs/goverbs/internal/nldev"
	"github.com/goverbs/goverbs/internal/testutil/rdmatest"
)

// The devices go oldest first, so those that are left are always the newest.
func TestRemovalHidesNoOtherDevice(t *testing.T) {
	rdmatest.NeedSoftRoCE(t)
	var names []string
	var links, add, remove string
	for i := range 24 {
		name := fmt.Sprint("listed", i)
		names = append(names, name)
		links += "link add " + name + " type dummy\n"
		add += "link add " + name + " type rxe netdev " + name + "\n"
		remove += "link delete " + name + "\n"
	}
	batch := func(program, commands string) error {
		cmd := exec.Command(program, "-b", "-")
		cmd.Stdin = strings.NewReader(commands)
		if out, err := cmd.CombinedOutput(); err != nil {
			return fmt.Errorf("%s: %w\n%s", program, err, out)
		}
		return nil
	}
	check := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	conn, err := nldev.Dial()
	check(err)
	defer conn.Close()
	check(batch("ip", links))
	defer func() { check(batch("ip", remove)) }()
	check(batch("rdma", add))

	removed := make(chan error, 1)
	go func() { removed <- batch("rdma", remove) }()
	for len(removed) == 0 && !t.Failed() {
		devices, err := conn.Devices()
		var got []string
		for _, d := range devices {
			if slices.Contains(names, d.Name) {
				got = append(got, d.Name)
			}
		}
		if err != nil || !slices.Equal(got, names[len(names)-len(got):]) {
			t.Errorf("got %v, %v", got, err)
		}
	}
	check(<-removed)
}
