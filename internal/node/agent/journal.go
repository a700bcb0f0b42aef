package agent

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/wait"
)

// The state file is lines of JSON: a whole state, then the events since.
// Appending keeps the cost of a claim apart from how many there are.
const (
	stateFile   = "agent-state.jsonl"
	stateFormat = 1
)

const cannotSave = "cannot save the state; after a reboot while the servers are down, the rules would be older ones"

// state is the first line of the state file.
type state struct {
	Format  int       `json:"format"`
	Node    api.Node  `json:"node"`
	Guarded api.Spans `json:"guardedPorts,omitempty"`
	// HeldBack is empty unless the ranges' other numbers were held back.
	HeldBack []string `json:"heldBack,omitempty"`
	remembered
	// Containers are the targets of the host's containers.
	Containers map[string]api.Claim `json:"containers,omitempty"`
	// Stamp is the kernel's for the rules that came of this state.
	Stamp uint64     `json:"stamp,omitzero"`
	Clock savedClock `json:"clock,omitzero"`
	// Forgotten is set by [Forget], in a state that has nothing else.
	Forgotten bool `json:"forgotten,omitzero"`
	memory
}

// line is a later line of the state file.
type line struct {
	api.Event
	Stamp uint64 `json:"stamp,omitzero"`
}

// unsaved is what the journal has yet to write.
type unsaved struct {
	all    bool
	events []line
}

// saveAll and saveEvent only queue. The caller holds a.mu.
func (a *agent) saveAll() {
	a.unsaved = unsaved{all: true}
	signal(a.dirty)
}

func (a *agent) saveEvent(e api.Event) {
	const limit = 4096 // a stalled disk must not take all memory
	if a.unsaved.all || len(a.unsaved.events) >= limit {
		a.saveAll()
		return
	}
	a.unsaved.events = append(a.unsaved.events, line{e, a.stamp()})
	signal(a.dirty)
}

func (a *agent) stamp() uint64 {
	if a.kernel == nil {
		return 0
	}
	return a.kernel.Stamp()
}

// load puts the saved state in force, unless the kernel has a newer table.
func (a *agent) load() error {
	s, saved, err := a.readState()
	if err != nil {
		return err
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	a.forgotten = s.Forgotten
	saved = saved && !s.Forgotten
	if saved {
		a.memory, a.node = s.memory, s.Node
		a.clock.restore(s.Clock, a.identity.Process.Boot)
	}
	if a.kernel != nil {
		found, ok := a.kernel.Found()
		a.learnFromKernel(found)
		if ok && (!saved || found.Stamp > s.Stamp) {
			a.table = &found
			a.guarding()
			a.saveFoundRanges()
			a.Log.Info("keeping the rules that are in the kernel until a server answers, since no saved state is as new", "ranges", len(found.Ranges))
			return nil
		}
		a.lockout.resume(s, time.Now())
		if a.containers == nil && a.Containers != nil {
			a.containers = s.Containers
		}
	}
	if saved {
		a.hasState = true
		a.install()
		a.Log.Info("applied the saved state", "ranges", len(s.View.Ranges), "claims", len(s.View.Claims), "revision", s.View.Revision)
	}
	return nil
}

// saveFoundRanges lets the ranges of a table that was found outlast a reboot. The caller holds a.mu.
func (a *agent) saveFoundRanges() {
	if a.DataDir != "" {
		a.warn(cannotSave, savedRanges{Node: a.node, Ranges: a.table.Ranges, HeldBack: a.table.HeldBack}.write(a.DataDir))
	}
}

// readState reads the state file, and reports whether there was a usable one.
func (a *agent) readState() (state, bool, error) {
	if a.DataDir == "" {
		return state{}, false, nil
	}
	if err := os.MkdirAll(a.DataDir, 0o700); err != nil {
		return state{}, false, fmt.Errorf("making the agent's data directory: %w; choose another with --data", err)
	}
	path := filepath.Join(a.DataDir, stateFile)
	text, err := os.ReadFile(path)
	if errors.Is(err, os.ErrNotExist) {
		return state{}, false, nil
	} else if err != nil {
		return state{}, false, fmt.Errorf("reading the agent's state: %w", err)
	}
	s, err := parseState(text)
	if s.Format > stateFormat {
		return state{}, false, fmt.Errorf("%s has format %d, and this Berth knows only %d; run a newer Berth, or remove the file", path, s.Format, stateFormat)
	}
	if err == nil && s.Node.Name != a.Node {
		err = fmt.Errorf("it is that of node %q", s.Node.Name)
	}
	if err != nil {
		a.Log.Warn("setting the saved state aside; the rules stay as they are until a server answers", "file", path+".old", "error", err)
		return state{}, false, os.Rename(path, path+".old")
	}
	return s, true, nil
}

// Forget makes a node's agent, which must be stopped, follow whichever cluster
// it reaches next, without reporting what it held in this one. The rules stay
// until then.
func Forget(node, dataDir string) error {
	if local, running := ReadLocal(); running && local.Node == node {
		return fmt.Errorf("the agent of node %s is running; stop it first", node)
	}
	if _, err := os.Stat(dataDir); err != nil {
		return fmt.Errorf("the agent's data directory: %w; give the agent's own --node and --data", err)
	}
	j := journal{path: filepath.Join(dataDir, stateFile)}
	defer j.close()
	return j.rewrite(&state{Format: stateFormat, Node: api.Node{Name: node}, Forgotten: true})
}

func parseState(text []byte) (state, error) {
	var s state
	head, rest, _ := bytes.Cut(text, []byte("\n"))
	if err := json.Unmarshal(head, &s); err != nil {
		return s, err
	}
	for text := range bytes.Lines(rest) {
		var l line
		if json.Unmarshal(text, &l) != nil {
			break // a crash tore the last write
		}
		s.apply(l.Event, s.Node.Name, nil)
		s.Stamp = l.Stamp
	}
	if node, ok := s.View.Nodes[s.Node.Name]; ok {
		s.Node = node
	}
	return s, nil
}

// save writes what is queued until ctx ends, and once more then.
func (a *agent) save(ctx context.Context) {
	j := journal{path: filepath.Join(a.DataDir, stateFile)}
	defer j.close()
	for last := false; !last; {
		select {
		case <-a.dirty:
		case <-ctx.Done():
			last = true
		}
		whole, events, unused := a.takeUnsaved(j.wantsRewrite() && a.DataDir != "" || a.spool.wantsSweep())
		for _, path := range unused {
			_ = os.Remove(path) // the next start finds it again
		}
		err := a.spool.flush()
		switch {
		case a.DataDir == "" || err != nil:
		case whole != nil:
			err = errors.Join(rangesOf(whole).write(a.DataDir), j.rewrite(whole), linkForUnit(a.DataDir))
		case len(events) > 0:
			err = j.append(events)
		}
		a.complain(cannotSave, err)
		if err != nil {
			j.close()
			wait.For(ctx, time.Second)
			signal(a.dirty)
		}
	}
}

// takeUnsaved returns either the whole state, with the spool's files that it
// does not need, or the events since the last call.
func (a *agent) takeUnsaved(whole bool) (s *state, events []line, unused []string) {
	a.mu.Lock()
	defer a.mu.Unlock()
	taken := a.unsaved
	a.unsaved = unsaved{}
	if !a.hasState || !whole && !taken.all {
		return nil, taken.events, nil
	}
	s = &state{Format: stateFormat, Node: a.node, Guarded: a.lockout.guarded(), Stamp: a.stamp(), memory: a.clone()}
	s.HeldBack, s.remembered, s.Containers = a.lockout.rangesWith(a.lockout.heldPorts()), a.lockout.remembered, a.containers
	s.Clock = a.clock.save(a.identity.Process.Boot)
	return s, nil, a.spool.unused(a.View.Claims)
}

// journal is the open state file.
type journal struct {
	path       string
	file       *os.File // nil until the first rewrite, and after an error
	head, tail int      // bytes of the state, and of the events after it
	synced     time.Time
}

func (j *journal) wantsRewrite() bool { return j.file == nil || j.tail > j.head+1<<20 }

func (j *journal) rewrite(s any) error {
	j.close()
	head, err := json.Marshal(s)
	if err != nil {
		return err
	}
	if j.file, err = os.OpenFile(j.path+".new", os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o600); err != nil {
		return err
	}
	j.head, j.tail, j.synced = len(head), 0, time.Now()
	if _, err := j.file.Write(append(head, '\n')); err != nil {
		return err
	}
	if err := j.file.Sync(); err != nil {
		return err
	}
	if err := os.Rename(j.file.Name(), j.path); err != nil {
		return err
	}
	if dir, err := os.Open(filepath.Dir(j.path)); err == nil {
		_ = dir.Sync() // not every system can
		_ = dir.Close()
	}
	return nil
}

// append writes at once, which is enough to outlast the agent, and syncs now
// and then: what a power cut loses are claims whose workloads it ends too.
func (j *journal) append(events []line) error {
	var lines bytes.Buffer
	encoder := json.NewEncoder(&lines)
	for _, e := range events {
		if err := encoder.Encode(e); err != nil {
			return err
		}
	}
	j.tail += lines.Len()
	if _, err := j.file.Write(lines.Bytes()); err != nil || time.Since(j.synced) < time.Second {
		return err
	}
	j.synced = time.Now()
	return j.file.Sync()
}

func (j *journal) close() {
	if j.file != nil {
		_ = j.file.Sync()
		_ = j.file.Close()
		j.file = nil
	}
}
