// Ibinfo shows the RDMA devices of this machine, says what would keep them from working, and tests them.
package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"time"

	"github.com/goverbs/goverbs/cmd/internal/cli"
	"github.com/goverbs/goverbs/cmd/internal/selftest"
	"github.com/goverbs/goverbs/uverbs"
)

func main() { cli.Main("ibinfo", run) }

func run(ctx context.Context, args []string, stdout, _ io.Writer) error {
	var name string
	var verbose, asJSON, check, test bool
	timeout := 2 * time.Second
	flags := cli.NewFlags("ibinfo [OPTION]...", "Show the RDMA devices, their ports and their addresses.")
	flags.Var("d,ib-dev=DEVICE", cli.String(&name), "show or test only this device")
	flags.Bool("v,verbose", &verbose, "add the limits and the counters")
	flags.Bool("json", &asJSON, "write everything as JSON")
	flags.Bool("check", &check, "say what would keep RDMA from working here, and how to fix it")
	flags.Bool("selftest", &test, "run every operation that each device claims, in loopback with checked data")
	flags.Var("timeout=TIME", cli.Duration(&timeout, time.Millisecond, time.Hour), "how long --selftest waits for any one thing")
	operands, err := flags.Parse(args, stdout)
	if err != nil {
		return err
	}
	switch {
	case len(operands) > 0:
		return cli.Usagef("there are no operands; to name a device, use -d %s", operands[0])
	case test && (check || verbose):
		return cli.Usagef("--selftest has a report of its own; leave out --check and -v")
	case test:
		return selftest.Run(ctx, selftest.Config{Device: name, Timeout: timeout, JSON: asJSON}, stdout)
	case flags.Given("timeout"):
		return cli.Usagef("--timeout bounds the self-test's waits; add --selftest")
	}

	infos, err := uverbs.Devices()
	if check && errors.Is(err, uverbs.ErrNoDevice) {
		return writeFindings(stdout, []finding{noRDMA}, asJSON)
	}
	if err != nil {
		return err
	}
	if infos, err = only(name, infos); err != nil {
		return err
	}
	devices := make([]device, len(infos))
	for i := range infos {
		devices[i] = describe(&infos[i])
	}
	switch {
	case check:
		return writeFindings(stdout, diagnose(devices), asJSON)
	case len(devices) == 0 && (name != "" || !asJSON):
		return errors.New(noDevice.String())
	case asJSON:
		return writeJSON(stdout, devices)
	}
	return writeTable(stdout, devices, verbose)
}

func only(name string, infos []uverbs.DeviceInfo) ([]uverbs.DeviceInfo, error) {
	if name == "" || len(infos) == 0 {
		return infos, nil
	}
	var names []string
	for _, info := range infos {
		names = append(names, info.Name)
	}
	i := slices.Index(names, name)
	if i < 0 {
		return nil, fmt.Errorf("there is no device %s; name one of those present: %s", name, strings.Join(names, ", "))
	}
	return infos[i : i+1], nil
}

func writeJSON[T device | finding](w io.Writer, list []T) error {
	encoder := json.NewEncoder(w)
	encoder.SetIndent("", "  ")
	return encoder.Encode(append([]T{}, list...))
}
