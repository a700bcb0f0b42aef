package up

import (
	"fmt"
	"io"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"sync"
	"syscall"
	"time"

	"github.com/berth/berth/internal/node/runner"
)

// runningProgram leads to this process's program, also once its file is replaced.
const runningProgram = "/proc/self/exe"

// takeOverWithin is how long a new program may take until it has the workloads.
const takeOverWithin = 45 * time.Second

// Self is the process of berth up, which outlasts the program that it runs.
type Self struct {
	// path is where the program is installed.
	path string
	// stops gets the signals to stop that come while the workloads are on their way out.
	stops chan os.Signal

	mu sync.Mutex // held from the decision to run another program until that runs
	// transit is set while no group has the workloads: from the start of a
	// program that took over, and before the end of one that hands over.
	transit *transit
}

// transit is a handover with its files open.
type transit struct {
	handover
	workloads *runner.Detached
	// socket is where berth up listens, and caller waits for the outcome.
	socket, caller *os.File
	// former is the program to go back to. It is nil once that has been done.
	former *os.File
	// next has the arguments of the program that is to take over, if this one hands over.
	next []string
}

// Live calls serve, which is to set up and run a [Host], and to close all that
// it has opened. If the host was told to upgrade, Live then runs the new program
// in this process. If this is the new program, and serve fails before the host
// has the workloads, it runs the old one again. Their output goes to out meanwhile.
func Live(out io.Writer, serve func(*Self) error) (err error) {
	s := &Self{path: startedFrom(), stops: make(chan os.Signal, 1)}
	if s.transit, err = receive(out); err != nil {
		return fmt.Errorf("taking over from the last program: %w", err)
	}
	if s.transit != nil {
		s.path = s.transit.Upgrade.Program
		overdue := time.AfterFunc(takeOverWithin, func() { s.goBack(fmt.Errorf("it was not ready within %s", takeOverWithin)) })
		defer overdue.Stop()
		defer func() {
			if fault := recover(); fault != nil {
				s.goBack(fmt.Errorf("panic: %v", fault))
				panic(fault)
			}
		}()
	}
	if err = serve(s); err != nil {
		s.goBack(err)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	t := s.transit
	if t == nil {
		return err
	}
	if t.next != nil && len(s.stops) == 0 {
		return t.fail(t.exec(true))
	}
	signal.Stop(s.stops)
	t.workloads.Stop(t.StopTimeout)
	return t.fail(err)
}

// TakesOver reports whether the last program has handed its workloads to this
// one. The host then needs no [Plan]: the file is read at the next reload.
func (s *Self) TakesOver() bool { return s.arrived() != nil }

func (s *Self) arrived() *transit {
	if s == nil {
		return nil
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.transit
}

// commit ends the way back.
func (s *Self) commit() {
	s.mu.Lock()
	defer s.mu.Unlock()
	_ = s.transit.former.Close() // nil in a program that was gone back to
	s.transit = nil
}

// goBack runs the old program again. It returns if there is none to go back to.
func (s *Self) goBack(cause error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if t := s.transit; t != nil && t.next == nil && t.former != nil {
		t.Failure = cause.Error()
		// The workloads are packed, so this program cannot have them any more.
		fmt.Fprintln(os.Stderr, "berth:", t.fail(t.exec(false)))
		os.Exit(1)
	}
}

// leave notes what to hand over once the host has ended.
func (s *Self) leave(t *transit) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.transit = t
}

// noticeStops keeps a signal to stop from being lost in a handover.
func (s *Self) noticeStops() {
	signal.Notify(s.stops, syscall.SIGINT, syscall.SIGTERM)
	if !signal.Ignored(syscall.SIGHUP) {
		signal.Notify(s.stops, syscall.SIGHUP)
	}
}

// startedFrom returns the path by which the program was run. A link stays in it,
// since an upgrade may point that elsewhere.
func startedFrom() string {
	path, err := exec.LookPath(os.Args[0])
	if err == nil {
		path, err = filepath.Abs(path)
	}
	if err != nil || isReplaced(path) {
		path, _ = os.Executable() // without it, an upgrade finds no program
	}
	return path
}

// isReplaced reports whether the file at path is known not to be the running program.
func isReplaced(path string) bool {
	running, err := os.Stat(runningProgram)
	if err != nil {
		return false
	}
	installed, err := os.Stat(path)
	return err != nil || !os.SameFile(running, installed)
}
