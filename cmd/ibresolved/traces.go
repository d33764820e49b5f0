package main

import (
	"cmp"
	"fmt"
	"io"
	"io/fs"
	"path"
	"slices"
)

// pkeysPerPoll spreads the reading of a P_Key table, which usually has 128
// entries, because each can be a command to the firmware.
const pkeysPerPoll = 16

// traceFiles change when a link flaps, or a manager sets the port up anew.
var traceFiles = []string{"counters/link_downed", "rate", "sm_sl", "lid_mask_count"}

// traces holds what a port's files in sysfs last said.
type traces struct {
	sysfs  fs.FS
	dir    string
	values map[string]string
	pkeys  []string // the files of the P_Key table
	unread []string // those still to be read in this round
}

func readTraces(sysfs fs.FS, id portID) *traces {
	t := &traces{sysfs: sysfs, dir: fmt.Sprintf("%s/ports/%d", id.device, id.number), values: map[string]string{}}
	entries, _ := fs.ReadDir(sysfs, path.Join(t.dir, "pkeys")) // A port need not have a table.
	for _, e := range entries {
		t.pkeys = append(t.pkeys, "pkeys/"+e.Name())
	}
	t.read(slices.Concat(traceFiles, t.pkeys))
	return t
}

// changed returns the name of a file that has changed, or "".
func (t *traces) changed() string {
	if len(t.unread) == 0 {
		t.unread = t.pkeys
	}
	batch := t.unread[:min(len(t.unread), pkeysPerPoll)]
	t.unread = t.unread[len(batch):]
	return t.read(slices.Concat(traceFiles, batch))
}

// maxAttribute is as much as sysfs puts in a file, where pages have their usual size.
const maxAttribute = 4096

// readAttribute returns up to maxAttribute bytes, which are only ever compared.
func readAttribute(sysfs fs.FS, name string) (string, error) {
	file, err := sysfs.Open(name)
	if err != nil {
		return "", err
	}
	defer file.Close()
	b, err := io.ReadAll(io.LimitReader(file, maxAttribute))
	return string(b), err
}

func (t *traces) read(files []string) (changed string) {
	for _, name := range files {
		value, err := readAttribute(t.sysfs, path.Join(t.dir, name))
		if err != nil {
			continue // Not every driver has counters, and a busy firmware is no change.
		}
		if old, ok := t.values[name]; ok && old != value {
			changed = cmp.Or(changed, name)
		}
		t.values[name] = value
	}
	return changed
}
