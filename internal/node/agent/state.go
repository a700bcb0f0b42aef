package agent

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/node/replica"
)

// A state file is lines of JSON: a whole state, then the changes since.
// Appending keeps the cost of a claim apart from how many there are.
const (
	stateFile   = "agent-state.jsonl"
	stateFormat = 2
)

// state is the first line of a state file.
type state struct {
	Format int `json:"format"`
	// DataDir is that of the agent which wrote it.
	DataDir string `json:"dataDir,omitempty"`
	replica.State
	hostState
}

// hostState is what the rules depend on besides the servers' data.
type hostState struct {
	Firewall bool      `json:"firewall,omitzero"`
	Guarded  api.Spans `json:"guardedPorts,omitempty"`
	// HeldBack is empty unless the ranges' other numbers were held back.
	HeldBack []string `json:"heldBack,omitempty"`
	remembered
	// Containers are the targets of the host's containers.
	Containers map[string]api.Claim `json:"containers,omitempty"`
	Clock      savedClock           `json:"clock,omitzero"`
}

// line is a later line of a state file: an event, or the host's state.
type line struct {
	*api.Event
	Host *hostState `json:"host,omitempty"`
}

// errNewerFormat is for a file that must be neither used nor set aside.
var errNewerFormat = errors.New("run a newer Berth, or remove the file")

// readState reads a state file of any format up to this one.
func readState(path string) (s state, err error) {
	text, err := os.ReadFile(path)
	if err != nil {
		return s, err
	}
	head, rest, _ := bytes.Cut(text, []byte("\n"))
	err = json.Unmarshal(head, &s)
	switch {
	case s.Format > stateFormat:
		return s, fmt.Errorf("%s has format %d, and this Berth knows only %d; %w", path, s.Format, stateFormat, errNewerFormat)
	case err == nil && s.Format < stateFormat:
		err = s.migrateFormat1(head)
	}
	if err != nil {
		return s, fmt.Errorf("%s: %w", path, err)
	}
	for text := range bytes.Lines(rest) {
		var l line
		if json.Unmarshal(text, &l) != nil {
			break // a crash tore the last write
		}
		if l.Host != nil {
			s.hostState = *l.Host
		} else if l.Event != nil {
			s.Apply(*l.Event)
		}
	}
	return s, nil
}

// migrateFormat1 fills in what format 1 had in other fields, or did not have.
func (s *state) migrateFormat1(head []byte) error {
	var old struct {
		Ranges map[string]api.Range `json:"keptRanges"`
		Bans   map[string]api.Ban   `json:"keptBans"`
		Stamp  uint64               `json:"stamp"`
	}
	err := json.Unmarshal(head, &old)
	s.Frozen = replica.Policy{Ranges: slices.Collect(maps.Values(old.Ranges)), Bans: old.Bans}.Freeze()
	s.Firewall = old.Stamp != 0 || len(s.Guarded) > 0
	if v := &s.View; len(v.History) == 0 && v.Epoch != "" { // an epoch's first timeline has the epoch's ID
		v.History = api.History{{ID: v.Epoch, Epoch: v.Epoch, Until: v.Revision}}
	}
	return err
}

// Forget makes a node's agent, which must be stopped, follow whichever cluster
// it reaches next, without reporting what it held in this one. The rules stay
// until then.
func Forget(node, dataDir string) error {
	if local, running := ReadLocal(); running && local.Node == node {
		return fmt.Errorf("the agent of node %s is running; stop it first", node)
	}
	if err := checkDataDir(dataDir); err != nil {
		return err
	}
	return writeJSON(filepath.Join(dataDir, stateFile), state{Format: stateFormat, State: replica.State{Node: api.Node{Name: node}, Forgotten: true}})
}

func checkDataDir(dataDir string) error {
	if _, err := os.Stat(dataDir); err != nil {
		return fmt.Errorf("the agent's data directory: %w; give the agent's own --node and --data", err)
	}
	return nil
}
