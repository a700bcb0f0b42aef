package agent

import (
	"context"
	"encoding/json"
	"errors"
	"os"
	"path/filepath"
	"time"

	"github.com/berth/berth/internal/disk"
	"github.com/berth/berth/internal/wait"
)

// journal writes the state to two files. The one in the run directory is written
// before each change to the kernel: it is in memory, and lasts as long as the table.
// The one in the data directory is for reboots, and is written afterwards, since a
// disk can stall. The agent's mutex guards the journal.
type journal struct {
	runPath string
	run     *os.File // nil until the first whole state, and after an error
	// head and tail are the bytes of the whole state, and of the lines after it.
	head, tail int
	// unsaved is what the data directory's file lacks.
	unsaved unsaved
}

type unsaved struct {
	text []byte
	// whole is set if text starts with a whole state, and ranges if the ranges file is due.
	whole, ranges bool
}

const (
	cannotRecord = "cannot keep the state in the run directory; if the agent is killed, the next may start with older rules"
	cannotSave   = "cannot save the state; after a reboot while the servers are down, the rules would be older ones"
)

// recordAll starts both files anew, with the whole state. The caller holds a.mu, as for all that record.
func (a *agent) recordAll() {
	text := jsonLine(state{Format: stateFormat, DataDir: a.DataDir, State: a.known, hostState: a.hostState()})
	j := &a.journal
	j.head, j.tail, j.unsaved = len(text), 0, unsaved{text: text, whole: true, ranges: j.unsaved.ranges}
	wait.Wake(a.dirty)
	if a.kernel != nil {
		_ = j.run.Close() // nil at first
		err := os.MkdirAll(filepath.Dir(j.runPath), 0o755)
		if err == nil {
			j.run, err = startFile(j.runPath, text)
		}
		a.noteRunFile(err)
	}
}

// record adds a line for a change that the state has, and the kernel is about to get.
func (a *agent) record(l line) {
	j := &a.journal
	if j.head == 0 || j.tail > j.head+1<<20 {
		a.recordAll()
		return
	}
	text := jsonLine(l)
	j.tail, j.unsaved.text = j.tail+len(text), append(j.unsaved.text, text...)
	wait.Wake(a.dirty)
	if j.run != nil {
		_, err := j.run.Write(text)
		a.noteRunFile(err)
	}
}

func (a *agent) recordHost() { a.record(line{Host: new(a.hostState())}) }

// noteRunFile removes a file that has missed a change, so that the next agent does not prefer it.
func (a *agent) noteRunFile(err error) {
	if a.warn(cannotRecord, err); err != nil {
		_, _ = a.journal.run.Close(), os.Remove(a.journal.runPath)
		a.journal.run = nil
	}
}

func (a *agent) hostState() hostState {
	return hostState{
		Firewall: a.kernel != nil, Guarded: a.lockout.guarded(), HeldBack: a.lockout.rangesWith(a.lockout.heldPorts()), remembered: a.lockout.remembered,
		Containers: a.containers, Clock: a.clock.save(a.identity.Process.Boot),
	}
}

// save keeps the data directory current until ctx ends, and once more then. It syncs at
// most once a second: what a power cut loses are claims whose workloads it ends too.
func (a *agent) save(ctx context.Context) {
	var file *os.File
	var synced time.Time
	defer func() { _, _ = file.Sync(), file.Close() }()
	for failed, last := false, false; !last; {
		last = !wait.Until(ctx, a.dirty)
		due, ranges, unused := a.takeUnsaved(failed)
		if a.DataDir == "" {
			continue
		}
		for _, path := range unused {
			_ = os.Remove(path) // the next start finds it again
		}
		err := a.spool.flush()
		if err == nil && due.ranges {
			err = errors.Join(ranges.write(a.DataDir), linkForUnit(a.DataDir))
		}
		switch {
		case err != nil || len(due.text) == 0:
		case due.whole:
			_ = file.Close() // nil at first
			file, err = startFile(filepath.Join(a.DataDir, stateFile), due.text)
		default:
			if _, err = file.Write(due.text); err == nil && time.Since(synced) > time.Second {
				synced, err = time.Now(), file.Sync()
			}
		}
		a.complain(cannotSave, err)
		if failed = err != nil; failed {
			wait.For(ctx, time.Second)
			wait.Wake(a.dirty)
		}
	}
}

// takeUnsaved returns what is to be written, which after a failure is all. With a whole
// state it also returns the spool's files that are no longer needed.
func (a *agent) takeUnsaved(failed bool) (due unsaved, ranges savedRanges, unused []string) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.hasState && (failed || a.spool.wantsSweep()) {
		a.recordAll()
		a.journal.unsaved.ranges = true
	}
	due, a.journal.unsaved = a.journal.unsaved, unsaved{}
	if due.ranges {
		ranges = state{State: a.known, hostState: a.hostState()}.savedRanges()
	}
	if due.whole {
		unused = a.spool.unused(a.known.View.Claims)
	}
	return due, ranges, unused
}

// jsonLine encodes one of the agent's own types, whose text has come as JSON.
func jsonLine(value any) []byte {
	text, _ := json.Marshal(value)
	return append(text, '\n')
}

func writeJSON(path string, value any) error { return replaceFile(path, jsonLine(value)) }

func replaceFile(path string, text []byte) error {
	return disk.Replace(path, 0o600, text)
}

// startFile replaces a file, and returns it open for appending.
func startFile(path string, text []byte) (*os.File, error) {
	if err := replaceFile(path, text); err != nil {
		return nil, err
	}
	return os.OpenFile(path, os.O_WRONLY|os.O_APPEND, 0)
}
