//go:build !linux

package ibsim

import "os/exec"

func dieWithParent(*exec.Cmd) {}
