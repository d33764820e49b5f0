package main

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"
)

const guestAddress = "127.0.0.1"

// samples holds a measure's figures from one boot.
type samples struct{ Ours, Peer, Also []float64 }

func printSamples(ctx context.Context, chosen []measure, prefix string, rounds int) error {
	lib := prefix + "/lib/"
	warmPageCache("./*", prefix+"/bin/ibv_*_pingpong", prefix+"/bin/rstream", "/usr/bin/ib_write_bw", "/usr/lib/*/libc.so.6",
		lib+"libibverbs.so", lib+"librdmacm.so", lib+"libmlx5.so", lib+"libefa.so", lib+"libibverbs/librxe*", lib+"libnl*-3.so")
	all, err := sampleAll(ctx, chosen, ".", prefix, rounds)
	if err != nil {
		return err
	}
	return json.NewEncoder(os.Stdout).Encode(all)
}

// warmPageCache reads files that the programs will run. Otherwise the first round would wait for
// the host at each page that it touches, and the guest's clock leaps while it waits.
func warmPageCache(patterns ...string) {
	for _, pattern := range patterns {
		paths, _ := filepath.Glob(pattern)
		for _, path := range paths {
			_, _ = os.ReadFile(path) // Some are directories.
		}
	}
}

// sampleAll takes the measures, with the programs and libraries of the rdma-core in prefix. The
// dynamic loader logs what each program loads, and it is an error if any used another rdma-core.
func sampleAll(ctx context.Context, chosen []measure, dir, prefix string, rounds int) (map[string]samples, error) {
	logs, err := os.MkdirTemp("", "loaded")
	if err != nil {
		return nil, err
	}
	defer func() { _ = os.RemoveAll(logs) }()
	env := append(os.Environ(), "LD_LIBRARY_PATH="+filepath.Join(prefix, "lib"), "LD_DEBUG=libs", "LD_DEBUG_OUTPUT="+filepath.Join(logs, "log"),
		"PATH="+filepath.Join(prefix, "bin")+":"+os.Getenv("PATH"))
	all, r := map[string]samples{}, runner{dir, prefix, env, map[sharedRun][]byte{}}
	for _, m := range chosen {
		if all[m.name], err = m.sample(ctx, r, rounds); err != nil {
			return nil, err
		}
	}
	return all, checkLoaded(logs, prefix)
}

var rdmaLibrary = regexp.MustCompile(`calling init: (.*/lib(?:ibverbs|rdmacm|mlx5|efa|rxe)[^/\n]*)\n`)

// checkLoaded reads the dynamic loader's logs in dir.
func checkLoaded(dir, prefix string) error {
	logs, err := os.ReadDir(dir)
	if err != nil {
		return err
	}
	for _, log := range logs {
		text, err := os.ReadFile(filepath.Join(dir, log.Name()))
		if err != nil {
			return err
		}
		for _, match := range rdmaLibrary.FindAllStringSubmatch(string(text), -1) {
			if !strings.HasPrefix(match[1], prefix+"/") {
				return fmt.Errorf("a peer loaded %s, which is not under %s", match[1], prefix)
			}
		}
	}
	return nil
}

// sample runs the measure's programs in turn.
func (m measure) sample(ctx context.Context, r runner, rounds int) (s samples, err error) {
	for round := range cmp.Or(m.rounds, rounds) {
		for _, turn := range []struct {
			program
			figures *[]float64
		}{{m.peer, &s.Peer}, {m.ours, &s.Ours}, {m.also, &s.Also}} {
			if turn.name == "" {
				continue
			}
			figures, err := turn.sample(ctx, r, round)
			if err != nil {
				return s, err
			}
			if *turn.figures = append(*turn.figures, figures[0]); len(figures) == 3 {
				s.Peer, s.Also = append(s.Peer, figures[1]), append(s.Also, figures[2])
			}
		}
	}
	return s, nil
}

// sample runs the program once.
func (p program) sample(ctx context.Context, r runner, round int) ([]float64, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	name, args := p.name, p.args
	served := make(chan error, 1)
	if p.tcpPort == 0 {
		served <- nil
	} else {
		go func() {
			_, err := r.output(ctx, name, p.args)
			served <- err
		}()
		for !listening(p.tcpPort) {
			select {
			case err := <-served:
				return nil, cmp.Or(err, fmt.Errorf("%s ended before it listened", name))
			case <-time.After(5 * time.Millisecond):
			}
		}
		args = append(slices.Clone(args), guestAddress)
	}
	var err error
	out := r.outputs[sharedRun{name, round}]
	if !p.shared || out == nil {
		out, err = r.output(ctx, name, args)
		r.outputs[sharedRun{name, round}] = out
	}
	if err == nil {
		err = <-served
	}
	if err != nil {
		return nil, err
	}
	match := p.figure.FindSubmatch(out)
	if match == nil {
		return nil, fmt.Errorf("%s printed nothing like %s:\n%s", name, p.figure, out)
	}
	figures := make([]float64, len(match)-1)
	for i := 0; i < len(figures) && err == nil; i++ {
		figures[i], err = strconv.ParseFloat(string(match[1+i]), 64)
	}
	return figures, err
}

// A runner runs programs in the directory where they were built.
type runner struct {
	dir, prefix string
	env         []string
	outputs     map[sharedRun][]byte
}

type sharedRun struct {
	program string
	round   int
}

func (r runner) output(ctx context.Context, name string, args []string) ([]byte, error) {
	if recipes[name] != "" {
		name = "./" + name
	} else if path, err := exec.LookPath(filepath.Join(r.prefix, "bin", name)); err == nil {
		name = path
	}
	cmd := exec.CommandContext(ctx, name, args...)
	cmd.Dir, cmd.Env = r.dir, r.env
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
