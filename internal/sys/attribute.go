package sys

import (
	"fmt"
	"io"
	"io/fs"
	"strings"
)

// MaxAttribute is as much as sysfs puts in a file, where pages have their usual size. Those that
// the library reads have one short line.
const MaxAttribute = 4096

// ReadAttribute takes the results of opening a file in sysfs, closes it, and returns its text with
// no space around it. It refuses more than MaxAttribute bytes.
func ReadAttribute(file fs.File, err error) (string, error) {
	if err != nil {
		return "", err
	}
	defer file.Close()
	b, err := io.ReadAll(io.LimitReader(file, MaxAttribute+1))
	switch {
	case err != nil:
		return "", err
	case len(b) > MaxAttribute:
		return "", fmt.Errorf("a file in sysfs that begins %.20q has more than %d bytes", b, MaxAttribute)
	}
	return strings.TrimSpace(string(b)), nil
}
