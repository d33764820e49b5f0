package main

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"slices"
	"strconv"
	"time"
)

const guestAddress = "127.0.0.1"

// samples holds a measure's figures from one boot.
type samples struct{ Ours, Peer, Cgo []float64 }

func printSamples(ctx context.Context, chosen []measure, rounds int) (err error) {
	all := map[string]samples{}
	for _, m := range chosen {
		if all[m.name], err = m.sample(ctx, ".", rounds); err != nil {
			return err
		}
	}
	return json.NewEncoder(os.Stdout).Encode(all)
}

// sample runs the measure's programs in turn, in the folder where they were built.
func (m measure) sample(ctx context.Context, dir string, rounds int) (s samples, err error) {
	if m.slow {
		rounds = 1
	}
	for range rounds {
		for _, turn := range []struct {
			program
			figures *[]float64
		}{{m.peer, &s.Peer}, {m.ours, &s.Ours}, {m.cgo, &s.Cgo}} {
			if turn.name == "" {
				continue
			}
			figure, err := turn.sample(ctx, dir)
			if err != nil {
				return s, err
			}
			*turn.figures = append(*turn.figures, figure)
		}
	}
	return s, nil
}

// sample runs the program once.
func (p program) sample(ctx context.Context, dir string) (float64, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	name, args := p.name, p.args
	if recipes[name] != "" {
		name = "./" + name
	}
	served := make(chan error, 1)
	if p.tcpPort == 0 {
		served <- nil
	} else {
		go func() {
			_, err := output(ctx, dir, name, p.args)
			served <- err
		}()
		for !listening(p.tcpPort) {
			select {
			case err := <-served:
				return 0, cmp.Or(err, fmt.Errorf("%s ended before it listened", name))
			case <-time.After(5 * time.Millisecond):
			}
		}
		args = append(slices.Clone(args), guestAddress)
	}
	out, err := output(ctx, dir, name, args)
	if err == nil {
		err = <-served
	}
	if err != nil {
		return 0, err
	}
	match := p.figure.FindSubmatch(out)
	if match == nil {
		return 0, fmt.Errorf("%s printed nothing like %s:\n%s", name, p.figure, out)
	}
	return strconv.ParseFloat(string(match[1]), 64)
}

func output(ctx context.Context, dir, name string, args []string) ([]byte, error) {
	cmd := exec.CommandContext(ctx, name, args...)
	cmd.Dir = dir
	out, err := cmd.CombinedOutput()
	if err != nil {
		return nil, fmt.Errorf("%s: %w\n%s", cmd, err, bytes.TrimSpace(out))
	}
	return out, nil
}

// listening looks for a listener without connecting to it, since a server takes only one client.
func listening(port uint16) bool {
	listener := regexp.MustCompile(fmt.Sprintf(`:%04X 0+:0000 0A `, port))
	return slices.ContainsFunc([]string{"/proc/net/tcp", "/proc/net/tcp6"}, func(table string) bool {
		text, err := os.ReadFile(table)
		return err == nil && listener.Match(text)
	})
}
