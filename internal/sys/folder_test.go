package sys

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"testing"
)

func TestReadTable(t *testing.T) {
	dir := t.TempDir()
	for name, text := range map[string]string{"0": "abc", "1": "", "3": "too long"} {
		if err := os.WriteFile(filepath.Join(dir, name), []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	for folder, want := range map[string][]string{
		dir:              {"0=abc", "1=", "2 is missing", "3=too l"},
		dir + "/missing": {"0 is missing", "1 is missing", "2 is missing", "3 is missing"},
	} {
		var got []string
		ReadTable(folder, []string{"0", "1", "2", "3"}, make([]byte, 5), func(name string, text []byte, err error) {
			switch {
			case errors.Is(err, fs.ErrNotExist):
				got = append(got, name+" is missing")
			case err != nil:
				t.Error(err)
			default:
				got = append(got, fmt.Sprintf("%s=%s", name, text))
			}
		})
		if !slices.Equal(got, want) {
			t.Errorf("%s: got %q, want %q", folder, got, want)
		}
	}
}
