package netlink

import (
	"errors"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/goverbs/goverbs/internal/abi"
	. "github.com/goverbs/goverbs/internal/testutil/errtest"
)

func TestRequest(t *testing.T) {
	c := Must(Dial(Route))
	defer c.Close()
	loopback := unix.IfInfomsg{Index: 1}
	replies := Must(c.Request(Message{Type: unix.RTM_GETLINK, Flags: FlagRequest, Data: abi.Bytes(&loopback)}))
	if len(replies) != 1 || Must(ParseAttrs(replies[0].Data, abi.Bytes(&loopback))).Text(unix.IFLA_IFNAME) != "lo" {
		t.Errorf("got %v", replies)
	}
	if _, err := c.Receive(); !errors.Is(err, unix.EAGAIN) {
		t.Errorf("an empty socket gave %v", err)
	}
}
