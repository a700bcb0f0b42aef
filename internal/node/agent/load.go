package agent

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/node/firewall"
	"github.com/berth/berth/internal/node/replica"
)

// load puts the saved state in force. Without one of its own, it leaves the kernel's table alone.
func (a *agent) load() error {
	s, err := a.readDataDir()
	if err != nil {
		return err
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.kernel != nil {
		s = a.stateOfTable(s)
	}
	a.known, a.known.FreezesNoRanges = s.State, a.GivesUpRanges
	if s.View.Epoch == "" {
		a.known.Node = a.describe(api.Node{})
		return nil
	}
	a.clock.restore(s.Clock, a.identity.Process.Boot)
	a.lockout.resume(s, time.Now())
	if a.containers == nil && a.Containers != nil {
		a.containers = s.Containers
	}
	a.recordAll()
	a.install()
	a.Log.Info("applied the saved state", "ranges", len(s.View.Ranges), "claims", len(s.View.Claims), "revision", s.View.Revision)
	return nil
}

// readDataDir returns the state in the data directory, or a zero one.
func (a *agent) readDataDir() (state, error) {
	if a.DataDir == "" {
		return state{}, nil
	}
	if err := os.MkdirAll(a.DataDir, 0o700); err != nil {
		return state{}, fmt.Errorf("making the agent's data directory: %w; choose another with --data", err)
	}
	path := filepath.Join(a.DataDir, stateFile)
	s, err := readState(path)
	_, unreadable := errors.AsType[*os.PathError](err)
	switch {
	case errors.Is(err, os.ErrNotExist):
		return state{}, nil
	case unreadable || errors.Is(err, errNewerFormat):
		return state{}, fmt.Errorf("reading the agent's state: %w", err)
	case err == nil && s.Node.Name == a.Node:
		return s, nil
	case err == nil:
		err = fmt.Errorf("it is that of node %q", s.Node.Name)
	}
	a.Log.Warn("setting the saved state aside", "file", path+".old", "error", err)
	return state{}, os.Rename(path, path+".old")
}

// stateOfTable returns the state that goes with the table in the kernel, or saved if there
// is no table. The run directory's copy is written before the table, so it is never older.
func (a *agent) stateOfTable(saved state) state {
	ranges, installed, err := a.kernel.Table()
	a.warn("cannot read the firewall table that is in place", err)
	if !installed {
		return saved
	}
	// A number that is closed stays so, whatever listens there and whatever files are lost.
	var kept []api.KeptRange
	for _, r := range ranges {
		if r.Mode != firewall.ModeHeldBack {
			a.lockout.known, kept = union(a.lockout.known, r.Ports), append(kept, api.KeptRange{Name: r.Name, Ports: r.Ports})
			a.tableRanges = append(a.tableRanges, r.Range())
		}
	}
	running, err := readState(a.journal.runPath)
	inherited := replica.Closed(kept)
	switch {
	case saved.Forgotten:
		a.guarding()
		return saved
	case err == nil && running.Node.Name == a.Node && running.DataDir == a.DataDir:
		return running
	case saved.View.Epoch != "":
		return saved
	case err == nil:
		inherited = running.Policy().Freeze()
	}
	a.guarding()
	a.Log.Info("leaving the rules that are in the kernel alone until a server answers, since this agent has no record of them", "ranges", len(inherited.Ranges))
	return state{State: replica.State{Frozen: inherited, Inherited: len(inherited.Ranges) > 0}}
}

// guardTableRanges puts back the ranges of a table that the agent was leaving alone, if something
// has flushed it. Its claims are unknown, so their ports close. The caller holds a.mu.
func (a *agent) guardTableRanges() error {
	if left, _, err := a.kernel.Table(); err != nil || len(left) > 0 || len(a.tableRanges) == 0 {
		return err
	}
	a.Log.Warn("another program flushed the firewall table, of which this agent has no record; guarding its ranges without their claims")
	rules := firewall.NewRules(a.known.Node, a.tableRanges, nil)
	rules.UpdateAccess(firewall.Access{Bans: a.known.Policy().KernelBans()})
	err := cmp.Or(a.kernel.Install(rules), a.kernel.Repair()) // after the first time, Install sends only a difference
	a.note(err)
	return err
}
