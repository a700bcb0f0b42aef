package runner

import (
	"errors"
	"fmt"
	"io/fs"
	"os/exec"
	"runtime"
	"sync"
	"syscall"
	"time"
)

// StartError says that a program could not be started.
type StartError struct{ error }

// Status returns the exit status that a shell would give.
func (e StartError) Status() int {
	if errors.Is(e.error, exec.ErrNotFound) || errors.Is(e.error, fs.ErrNotExist) {
		return 127
	}
	return 126
}

// child is a program and whatever it starts. They get a session of their own,
// so that Ctrl-C reaches only the runner, which withdraws the endpoints before
// it passes the signal on. They can still read and write the terminal.
type child struct {
	pid   int
	guard *guard
	// exited is closed when the program itself has ended, and status is set.
	exited chan struct{}
	status int
	// reaping is held while the status is taken from the kernel, which tells it only once.
	reaping sync.Mutex
}

// startChild runs the program as this process's user if user is nil. One that
// is to outlast an exec is left to its guard, if it has one: an exec ends this
// process's threads, and so would bring the parent-death signal.
func startChild(cmd *exec.Cmd, user *User, outlastsExec bool) (*child, error) {
	c := &child{guard: postGuard(), exited: make(chan struct{})}
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true, Credential: user.credential()}
	if !outlastsExec || c.guard == nil {
		dieWithThread(cmd.SysProcAttr)
	}
	started := make(chan error)
	go func() {
		// The thread stays locked, so that it lasts as long as the program, and
		// no other work gets a thread with fewer rights.
		runtime.LockOSThread()
		var err error
		if user != nil {
			err = withholdCapabilities()
		}
		if err == nil {
			err = cmd.Start()
		}
		if err == nil {
			c.pid = cmd.Process.Pid
			c.guard.watch(c.pid)
			_ = cmd.Process.Release() // reap waits for it
		}
		if started <- err; err == nil {
			c.reap()
		}
	}()
	if err := <-started; err != nil {
		c.guard.dismiss()
		return nil, StartError{fmt.Errorf("cannot start %s: %w", cmd.Args[0], err)}
	}
	return c, nil
}

// reap waits for the program's end, and notes its status as a shell would.
func (c *child) reap() {
	awaitEnd(c.pid)
	c.reaping.Lock()
	defer c.reaping.Unlock()
	var status syscall.WaitStatus
	for err := error(syscall.EINTR); errors.Is(err, syscall.EINTR); {
		_, err = syscall.Wait4(c.pid, &status, 0, nil)
	}
	if c.status = status.ExitStatus(); status.Signaled() {
		c.status = 128 + int(status.Signal())
	}
	close(c.exited)
}

func (c *child) hasExited() bool {
	select {
	case <-c.exited:
		return true
	default:
		return false
	}
}

// signal reaches the program alone.
func (c *child) signal(sig syscall.Signal) {
	if !c.hasExited() {
		_ = syscall.Kill(c.pid, sig)
	}
}

// signalAll reaches what it started too, and reports whether anybody was there.
func (c *child) signalAll(sig syscall.Signal) bool { return syscall.Kill(-c.pid, sig) == nil }

// finish ends whatever is left of the child, and returns the program's exit
// status. Told says that they have been asked to stop already.
func (c *child) finish(told bool, timeout time.Duration) int {
	if !told {
		c.signalAll(syscall.SIGTERM)
	}
	for deadline := time.Now().Add(timeout); c.signalAll(0) && groupLives(c.pid); time.Sleep(20 * time.Millisecond) {
		if time.Now().After(deadline) {
			c.signalAll(syscall.SIGKILL)
			break
		}
	}
	<-c.exited
	c.guard.dismiss()
	return c.status
}
