// Probe finds out whether this machine has a device that make demo can use. It
// prints the flags that make ibpingpong use it, or else says why not and fails.
package main

import (
	"fmt"
	"os"
	"slices"

	"github.com/goverbs/goverbs/uverbs"
)

func main() {
	flags, err := probe()
	if err != nil {
		fmt.Fprintln(os.Stderr, "No RDMA device here can run the demo:", err)
		os.Exit(1)
	}
	fmt.Println(flags)
}

// probe takes the default device, or if that will not do the first other that will.
func probe() (flags string, err error) {
	if flags, err = flagsFor(""); err == nil {
		return flags, nil
	}
	infos, _ := uverbs.Devices() // If that fails, there is no other.
	for _, info := range infos {
		if flags, err := flagsFor(info.Name); err == nil {
			return flags, nil
		}
	}
	return "", err
}

func flagsFor(device string) (flags string, err error) {
	dev, _, err := uverbs.OpenFor(device, uverbs.GIDQuery{})
	if err != nil {
		return "", err
	}
	defer dev.Close()
	if offered := dev.Transports(); !slices.Contains(offered, uverbs.RC) {
		return "", fmt.Errorf("it needs RC, and %s offers only %v", dev, offered)
	}
	if flags = "-d " + dev.Name(); dev.Attr().IWARP {
		flags += " -R"
	}
	return flags, nil
}
