package runner

import (
	"fmt"
	"os"
	"os/exec"
	"syscall"
)

// guard is a process that kills a process group if this one dies without
// dismissing it. The claim names this process, so its ports are freed then,
// and nothing may be left listening on them.
type guard struct {
	process *os.Process
	// input is closed by this process's death, which is the guard's signal.
	input *os.File
}

// postGuard uses a shell, as the smallest program that every host has. Without
// one it returns nil, which guards nothing.
func postGuard() *guard {
	read, write, err := os.Pipe()
	if err != nil {
		return nil
	}
	defer func() { _ = read.Close() }()
	// Its name lacks Berth's, so that whoever kills Berth by name leaves it to do its work.
	cmd := exec.Command("/bin/sh", "-c", `read group || exit; read never; kill -s KILL -- "-$group"`, "port-guard")
	cmd.Stdin, cmd.Env, cmd.SysProcAttr = read, []string{}, &syscall.SysProcAttr{Setsid: true}
	if cmd.Start() != nil {
		_ = write.Close()
		return nil
	}
	return &guard{cmd.Process, write}
}

func (g *guard) watch(group int) {
	if g != nil {
		fmt.Fprintln(g.input, group)
	}
}

func (g *guard) dismiss() {
	if g != nil {
		_ = g.process.Kill()
		_, _ = g.process.Wait() // it says that the guard was killed
		_ = g.input.Close()
	}
}
