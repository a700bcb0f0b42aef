package up

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"os"
	"os/signal"
	"path/filepath"
	"strconv"
	"syscall"
	"time"

	"github.com/berth/berth/internal/node/runner"
	"github.com/berth/berth/internal/node/runner/execfd"
)

// handoverFormat is raised when a release could misread the handover of another.
const handoverFormat = 1

// handoverVariable has the descriptor of a handover.
const handoverVariable = "BERTH_HANDOVER"

// handover is what one program of berth up tells the next.
type handover struct {
	Upgrade Upgrade `json:"upgrade"`
	// Args are those of the old program.
	Args []string `json:"args"`
	// Failure says why the new program has gone back to the old one.
	Failure     string        `json:"failure,omitempty"`
	Wait        time.Duration `json:"wait,omitzero"`
	StopTimeout time.Duration `json:"stopTimeout"`
	// Address is the node's, as the workloads know it.
	Address netip.Addr `json:"address"`
	Kept    []Kept     `json:"kept,omitempty"`

	Workloads runner.Packed `json:"workloads"`
	SocketFD  int           `json:"socketFD"`
	CallerFD  int           `json:"callerFD"`
	FormerFD  int           `json:"formerFD"`
}

// exec runs the new program if onwards is set, and else or failing that the old one.
// It returns only if neither can be run.
func (t *transit) exec(onwards bool) (err error) {
	var failed [4]error
	t.SocketFD, failed[0] = execfd.Pass(t.socket)
	t.CallerFD, failed[1] = execfd.Pass(t.caller)
	t.FormerFD, failed[2] = execfd.Pass(t.former)
	t.Workloads, failed[3] = t.workloads.Pack()
	if err := errors.Join(failed[:]...); err != nil {
		return fmt.Errorf("handing over: %w", err)
	}
	if onwards {
		t.Failure = t.run(t.Upgrade.Program, t.next).Error()
	}
	err = t.run(fmt.Sprintf("/proc/self/fd/%d", t.FormerFD), t.Args)
	return fmt.Errorf("the new program could not start (%s), and neither could the old one: %w", t.Failure, err)
}

// run replaces this process's program, or returns why not.
func (h handover) run(program string, args []string) error {
	file, err := memoryFile()
	if err != nil {
		return err
	}
	defer func() { _ = file.Close() }()
	if err := json.NewEncoder(file).Encode(h); err != nil {
		return err
	}
	fd, err := execfd.Pass(file)
	if err != nil {
		return err
	}
	defer func() { _ = syscall.Close(fd) }()
	return syscall.Exec(program, args, append(os.Environ(), fmt.Sprintf("%s=%d", handoverVariable, fd)))
}

// receive returns what the last program of this process has handed over, or nil.
func receive(out io.Writer) (*transit, error) {
	fd, err := strconv.Atoi(os.Getenv(handoverVariable))
	if err != nil {
		return nil, nil
	}
	_ = os.Unsetenv(handoverVariable) // on Unix that never fails
	file := execfd.Take(fd, "handover")
	defer func() { _ = file.Close() }()
	t := &transit{}
	if err := json.NewDecoder(io.NewSectionReader(file, 0, 1<<40)).Decode(&t.handover); err != nil {
		return nil, err
	}
	signal.Notify(make(chan os.Signal, 1), syscall.SIGPIPE) // out may be a closed pipe
	t.workloads = t.Workloads.Unpack(out)
	t.socket, t.caller, t.former = execfd.Take(t.SocketFD, "socket"), execfd.Take(t.CallerFD, "caller"), execfd.Take(t.FormerFD, "program")
	if t.Failure != "" {
		_ = t.former.Close()
		t.former = nil
		// The kernel has named the process after the descriptor, and ps and pkill go by that.
		_ = os.WriteFile("/proc/self/comm", []byte(filepath.Base(t.Upgrade.Program)), 0)
	}
	return t, nil
}

// answer gives the caller the outcome, as the reply to its request.
func (t *transit) answer(done Reloaded) {
	fmt.Fprint(t.caller, "HTTP/1.1 200 OK\r\nConnection: close\r\n\r\n")
	_ = json.NewEncoder(t.caller).Encode(done) // the log has it too
	_ = t.caller.Close()
}

// fail tells the caller that berth up ends, with this error if any, and returns that.
func (t *transit) fail(err error) error {
	why := cmp.Or(err, errors.New("it was told to stop"))
	t.answer(Reloaded{Steps: []runner.Step{}, Error: fmt.Sprintf("berth up has ended during the upgrade, and so have its workloads: %v", why)})
	return err
}
