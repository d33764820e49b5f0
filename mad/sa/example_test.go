package sa_test

import (
	"context"
	"fmt"
	"log"
	"net/netip"

	"github.com/goverbs/goverbs/mad"
	"github.com/goverbs/goverbs/mad/sa"
)

func ExampleClient_Path() {
	client, err := sa.Open("", 0, nil) // the first suitable port
	if err != nil {
		log.Fatal(err)
	}
	defer client.Close()
	local, err := client.Local()
	if err != nil {
		log.Fatal(err)
	}
	query := mad.PathRecord{SGID: local.GID, DGID: netip.MustParseAddr("fe80::2:c903:0:1491")}
	path, err := client.Path(context.Background(), query, sa.PathSGID|sa.PathDGID)
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(path.DLID, path.MTU, path.Rate)
}
