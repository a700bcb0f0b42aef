package ledger

import (
	"fmt"
	"slices"
	"strings"

	"github.com/berth/berth/api"
)

// recoveryState says where a node stands after the servers have lost data.
type recoveryState string

const (
	// live: nothing is known to be lost.
	live recoveryState = ""
	// awaiting: a backup was restored, and nobody has reported what the node holds.
	awaiting recoveryState = "awaiting"
	// unchecked: the data may be an older copy, which only the node's agent can tell.
	unchecked recoveryState = "unchecked"
	// unreported: the node takes claims without its agent's report, which is still believed if it comes.
	unreported recoveryState = "unreported"
	// refused: the agent has a report that an admin must let in.
	refused recoveryState = "refused"
	// receiving: the last page of a report is still to come.
	receiving recoveryState = "receiving"
	// frozen: the agent enforces ranges that the servers lack, or have in a looser form.
	frozen recoveryState = "frozen"
)

// recoveryEvent is something that moves a node to another recoveryState.
type recoveryEvent int

const (
	backupRestored recoveryEvent = iota
	dataCopied
	agentChecked // the data has all that the agent has seen
	reportRefused
	reportBegan
	reportEnded
	adapterReported
	adminRecovered
	rangesFrozen
	rangesThawed
)

// transition is a row of the table. Without from, it holds in every state.
type transition struct {
	event recoveryEvent
	from  []recoveryState
	to    recoveryState
}

// transitions is the whole state machine. An event that has no row for a state changes nothing.
var transitions = []transition{
	{backupRestored, nil, awaiting},
	{dataCopied, []recoveryState{live, unreported, frozen}, unchecked},
	{agentChecked, []recoveryState{unchecked}, live},
	{reportRefused, []recoveryState{live, receiving, frozen}, refused},
	{reportBegan, nil, receiving},
	{reportEnded, []recoveryState{receiving}, live},
	{adapterReported, []recoveryState{awaiting}, unreported},
	{adminRecovered, []recoveryState{awaiting, unchecked, receiving}, unreported},
	{adminRecovered, []recoveryState{refused}, awaiting},
	{rangesFrozen, []recoveryState{live, unreported}, frozen},
	{rangesThawed, []recoveryState{frozen}, live},
}

func (s recoveryState) after(event recoveryEvent) recoveryState {
	for _, t := range transitions {
		if t.event == event && (t.from == nil || slices.Contains(t.from, s)) {
			return t.to
		}
	}
	return s
}

func (s recoveryState) takesClaims() bool { return s == live || s == unreported }

// mayLackClaims reports whether claims may be live on the node that the data does not have.
func (s recoveryState) mayLackClaims() bool { return !s.takesClaims() && s != frozen }

// recoveryRecord is the part of a node's record that serves recovery.
type recoveryRecord struct {
	Recovery recoveryState `json:"recovery,omitempty"`
	// Receiving is the ID of the report that is coming in. Behind is set if the data
	// had, at its first page, all that its sender has seen.
	Receiving string `json:"receiving,omitempty"`
	Behind    bool   `json:"behind,omitzero"`
	// ReportedIn is the timeline in which a report last brought lost data.
	ReportedIn string `json:"reportedIn,omitempty"`
}

// move is the only function that changes a node's recoveryState. After the
// events it freezes or thaws the node, by its KeptRanges.
func (n *nodeRecord) move(events ...recoveryEvent) {
	last := rangesThawed
	if len(n.Status.KeptRanges) > 0 {
		last = rangesFrozen
	}
	for _, event := range append(events, last) {
		n.Recovery = n.Recovery.after(event)
	}
	if n.Recovery != receiving {
		n.Receiving, n.Behind = "", false
	}
	n.Status.Recovering = !n.Recovery.takesClaims()
}

// recoveryError says why a recovering node takes no claims.
func (n *nodeRecord) recoveryError() error {
	switch n.Recovery {
	case refused:
		return api.Errorf(api.CodeUnavailable, "the agent of node %s holds data that this cluster lacks, and it is too late to take its word alone; to accept its claims: berth nodes recover %[1]s", n.Name)
	case frozen:
		return api.Errorf(api.CodeUnavailable, "%s", n.frozenReason())
	}
	return api.Errorf(api.CodeUnavailable, "the data was restored or copied, and node %s has not yet reported what it holds; wait for its agent or adapter, or if it has none: berth nodes recover %[1]s", n.Name)
}

func (n *nodeRecord) frozenReason() string {
	return fmt.Sprintf("node %s keeps its own definition of ranges that the servers have lost or loosened: %s; define them as they were with berth apply, or give them up: berth nodes recover %[1]s --force", n.Name, n.keptRanges())
}

func (n *nodeRecord) keptRanges() string {
	var kept []string
	for _, r := range n.Status.KeptRanges {
		kept = append(kept, fmt.Sprintf("%s (%s)", r.Name, r.Ports))
	}
	return fmt.Sprintf("%.300s", strings.Join(kept, ", "))
}

// wouldOpenKept refuses to make a node give up the ranges that it keeps.
func (n *nodeRecord) wouldOpenKept(doing, command string) error {
	return api.Errorf(api.CodeRangeInUse, "%s node %s would open the ranges that only its agent still knows: %s; define them again with berth apply, or give them up: %s %[2]s --force",
		doing, n.Name, n.keptRanges(), command)
}

// Restored returns a record of a backup as a restore must store it, or false
// if it must be left out. Nodes await a report, since the backup may have missed
// claims that are live on them.
func Restored(r Record) (Record, bool, error) {
	switch r.Kind {
	case KindMeta:
		return r, false, nil
	case KindToken: // an invite may have been used since
		t, err := decodeOrZero[token](r)
		return r, t.Role != api.RoleInvite, err
	case KindNode:
		n, err := decodeNode(r)
		if err != nil {
			return r, false, fmt.Errorf("record %s: %w", r.Key, err)
		}
		n.ReportedIn, n.Status.KeptRanges = "", nil
		n.move(backupRestored)
		r.Value = encode(n)
	}
	return r, true, nil
}

// AwaitAgents returns a transaction that makes some of the nodes that have an
// agent wait for it, for data that may be an older copy. It is empty once all wait,
// and may be committed only if nothing else has been since the State.
func (s *State) AwaitAgents() (txn Txn) {
	const perCommit = 200
	size := 0
	for _, n := range s.nodes {
		if !n.registered || !n.Status.Agent || n.Recovery.after(dataCopied) == n.Recovery {
			continue
		}
		next := n.nodeRecord
		next.move(dataCopied)
		data := encode(next)
		txn.put(Key{KindNode, n.Name}, data)
		if size += len(data); len(txn.Writes) == perCommit || size > maxBatchBytes {
			break
		}
	}
	if len(txn.Writes) > 0 {
		txn.put(Key{KindNodeVersion, allNodes}, nil) // there is no room for the version key of each
	}
	return txn
}

// RecoverNode decides an admin's request to stop waiting for what was lost, or to
// let in a report that was refused. Force also gives up the ranges and bans that the node keeps.
func (b *Batch) RecoverNode(name string, force bool) Decision {
	return b.changeNode(name, func(n *node) (*nodeRecord, error) {
		if n == nil {
			return nil, UnknownNode(name)
		}
		next := n.nodeRecord
		switch {
		case force:
			next.Status.KeptRanges, next.Status.GivenUp = nil, b.now
		case n.Recovery == frozen:
			return nil, n.wouldOpenKept("recovering", "berth nodes recover")
		case n.Recovery.takesClaims() && n.Status.KeptBans != "":
			return nil, api.Errorf(api.CodeRangeInUse, "recovering node %s would lift the bans that only its agent still knows: %s; make them again with berth ban, or give them up: berth nodes recover %[1]s --force", name, n.Status.KeptBans)
		}
		next.move(adminRecovered)
		return &next, nil
	})
}
