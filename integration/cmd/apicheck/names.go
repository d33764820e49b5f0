package main

import (
	"bytes"
	"compress/gzip"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
)

const (
	apidiff   = "golang.org/x/exp/cmd/apidiff@v0.0.0-20261121134650-e1094eeca1b5"
	namesFile = "integration/api/names.export.gz"
)

// goTool runs the go command as for a static build, so that the record holds no cgo and no paths.
func goTool(root string, args ...string) (string, error) {
	cmd := exec.Command("go", args...)
	cmd.Dir = root
	cmd.Env = append(cmd.Environ(), "CGO_ENABLED=0", "GOFLAGS="+os.Getenv("GOFLAGS")+" -trimpath -buildvcs=false")
	var stderr bytes.Buffer
	cmd.Stderr = &stderr
	out, err := cmd.Output()
	if err != nil {
		return "", fmt.Errorf("go %s: %w\n%s", strings.Join(args, " "), err, &stderr)
	}
	return strings.TrimSpace(string(out)), nil
}

// runAPIDiff gives apidiff the flags, a file that holds export, and the module. It returns what
// apidiff printed and what the file then holds.
func runAPIDiff(root string, export []byte, flags ...string) (string, []byte, error) {
	module, err := goTool(root, "list", "-m")
	if err != nil {
		return "", nil, err
	}
	dir, err := os.MkdirTemp("", "apicheck")
	if err != nil {
		return "", nil, err
	}
	defer func() { _ = os.RemoveAll(dir) }()
	file := filepath.Join(dir, "export")
	if err := os.WriteFile(file, export, 0o600); err != nil {
		return "", nil, err
	}
	out, err := goTool(root, append(append([]string{"run", apidiff, "-m"}, flags...), file, module)...)
	if err != nil {
		return "", nil, err
	}
	export, err = os.ReadFile(file)
	return out, export, err
}

func diffNames(root string) (difference, error) {
	packed, err := os.ReadFile(filepath.Join(root, namesFile))
	if errors.Is(err, fs.ErrNotExist) {
		return difference{added: []string{"every exported name, for there is no " + namesFile}}, nil
	} else if err != nil {
		return difference{}, err
	}
	export, err := unpack(packed)
	if err != nil {
		return difference{}, fmt.Errorf("%s: %w", namesFile, err)
	}
	report, _, err := runAPIDiff(root, export)
	if err != nil {
		return difference{}, err
	}
	return parseReport(report), nil
}

func unpack(packed []byte) ([]byte, error) {
	r, err := gzip.NewReader(bytes.NewReader(packed))
	if err != nil {
		return nil, err
	}
	return io.ReadAll(r)
}

// parseReport takes any line that it does not know for a break.
func parseReport(report string) (d difference) {
	list := &d.broken
	for line := range strings.Lines(report) {
		switch line = strings.TrimSpace(line); line {
		case "Incompatible changes:":
			list = &d.broken
		case "Compatible changes:":
			list = &d.added
		default:
			*list = append(*list, strings.TrimPrefix(line, "- "))
		}
	}
	return d
}

func recordNames(root string) error {
	_, export, err := runAPIDiff(root, nil, "-w")
	if err != nil {
		return err
	}
	var packed bytes.Buffer
	w := gzip.NewWriter(&packed)
	if _, err := w.Write(export); err != nil {
		return err
	}
	return errors.Join(w.Close(), os.WriteFile(filepath.Join(root, namesFile), packed.Bytes(), 0o644))
}
