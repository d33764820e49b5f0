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

// watchedFiles change when a link flaps, or a manager sets the port up anew.
var watchedFiles = []string{"counters/link_downed", "rate", "sm_sl", "lid_mask_count"}

// A snapshot holds the last contents of a port's files in sysfs.
type snapshot struct {
	sysfs  fs.FS
	dir    string
	values map[string]string
	pkeys  []string // the files of the P_Key table
	unread []string // those still to be read in this round
}

func newSnapshot(sysfs fs.FS, id portID) *snapshot {
	s := &snapshot{sysfs: sysfs, dir: fmt.Sprintf("%s/ports/%d", id.device, id.number), values: map[string]string{}}
	entries, _ := fs.ReadDir(sysfs, path.Join(s.dir, "pkeys")) // A port need not have a table.
	for _, e := range entries {
		s.pkeys = append(s.pkeys, "pkeys/"+e.Name())
	}
	s.read(slices.Concat(watchedFiles, s.pkeys))
	return s
}

// changed returns the name of a file that has changed, or "".
func (s *snapshot) changed() string {
	if len(s.unread) == 0 {
		s.unread = s.pkeys
	}
	batch := s.unread[:min(len(s.unread), pkeysPerPoll)]
	s.unread = s.unread[len(batch):]
	return s.read(slices.Concat(watchedFiles, batch))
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

func (s *snapshot) read(files []string) (changed string) {
	for _, name := range files {
		value, err := readAttribute(s.sysfs, path.Join(s.dir, name))
		if err != nil {
			continue // Not every driver has counters, and a read that fails on a busy firmware is not a change.
		}
		if old, ok := s.values[name]; ok && old != value {
			changed = cmp.Or(changed, name)
		}
		s.values[name] = value
	}
	return changed
}
