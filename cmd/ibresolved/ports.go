package main

import (
	"os"
	"path/filepath"
	"strings"

	"github.com/goverbs/goverbs/mad"
	"github.com/goverbs/goverbs/uverbs"
)

const sysfsDevices = "/sys/class/infiniband"

// listPorts describes this host's InfiniBand ports.
func listPorts() ([]mad.Local, error) {
	devices, err := uverbs.Devices()
	if err != nil {
		return nil, err
	}
	var ports []mad.Local
	for _, d := range devices {
		for _, p := range d.Ports {
			if p.LinkLayer != uverbs.InfiniBand || len(p.GIDs) == 0 {
				continue
			}
			ports = append(ports, mad.Local{
				Device: d.Name, Port: p.Number, Active: p.State == uverbs.PortActive,
				LID: p.LID, SMLID: p.SMLID, GID: p.GIDs[0].Addr,
			})
		}
	}
	return ports, nil
}

// portLister returns a listPorts that is cheap enough to poll. The full listing
// reads every GID and P_Key, each of which can be a command to the firmware, so
// it is repeated only when a port's state has changed.
func portLister() func() ([]mad.Local, error) {
	var ports []mad.Local
	var lastState string
	return func() ([]mad.Local, error) {
		state := portStates()
		if state == lastState && state != "" {
			return ports, nil
		}
		var err error
		if ports, err = listPorts(); err != nil {
			state = ""
		}
		lastState = state
		return ports, err
	}
}

// portStates returns a text that changes whenever listPorts' result does.
func portStates() string {
	var text strings.Builder
	dirs, _ := filepath.Glob(sysfsDevices + "/*/ports/*") // The pattern is well formed.
	for _, dir := range dirs {
		text.WriteString(dir)
		for _, name := range []string{"state", "lid", "sm_lid", "gids/0"} {
			value, _ := readAttribute(os.DirFS(dir), name) // A failed read compares as "".
			text.WriteString(value)
		}
	}
	return text.String()
}
