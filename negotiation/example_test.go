package negotiation_test

import (
	"fmt"

	"github.com/goverbs/goverbs/negotiation"
)

func Example() {
	client := negotiation.Local{InitiatorDepth: 16, DeviceInitiatorDepth: 128, DeviceResponderResources: 128}
	server := negotiation.Local{InitiatorDepth: 0, DeviceInitiatorDepth: 4, DeviceResponderResources: 4}

	request := client.Request()
	reply, passive := server.Reply(request)
	active, err := negotiation.Confirm(request, reply)
	fmt.Printf("client %v, server %v, error %v\n", active, passive, err)
	// Output: client issues 4 and serves 0, server issues 0 and serves 4, error <nil>
}
