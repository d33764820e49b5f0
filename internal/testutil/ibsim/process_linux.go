package ibsim

import (
	"os/exec"
	"syscall"
)

// dieWithParent keeps a test that crashes from leaving cmd behind.
func dieWithParent(cmd *exec.Cmd) { cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL} }
