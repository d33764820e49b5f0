//go:build !linux

package sys

import (
	"os"
	"path/filepath"
)

// ReadTable calls each for every name in turn, with as much of the folder's file as buf holds, or
// else with the reason why it could not be read.
func ReadTable(folder string, names []string, buf []byte, each func(name string, text []byte, err error)) {
	for _, name := range names {
		text, err := os.ReadFile(filepath.Join(folder, name))
		each(name, buf[:copy(buf, text)], err)
	}
}
