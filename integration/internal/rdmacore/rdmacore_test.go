package rdmacore

import (
	"errors"
	"os/exec"
	"strings"
	"testing"
)

func TestMissingMicromambaIsNamed(t *testing.T) {
	for _, name := range []string{"XDG_CACHE_HOME", "HOME", "PATH"} {
		t.Setenv(name, t.TempDir())
	}
	_, err := Prefix(t.Context())
	if !errors.Is(err, exec.ErrNotFound) || !strings.Contains(err.Error(), "install micromamba") {
		t.Errorf("got %v, want advice to install micromamba", err)
	}
}
