package nft

import (
	"maps"
	"math"

	"github.com/berth/berth/internal/node/firewall"
	"github.com/berth/berth/internal/node/firewall/flows"
	"github.com/berth/berth/internal/wait"
)

// update is a change that the plan has, and the table does not yet.
type update struct {
	// reshapes says that the layout may differ.
	reshapes bool
	entries  firewall.Change
	access   firewall.AccessEdits
	lists    listChange
}

// write sends a change that the rules' entries already have. The caller holds k.mu, as for all in this file.
func (k *Kernel) write(change firewall.Change) error {
	k.due.Note(change)
	return k.increment(update{reshapes: k.useEntries(change.Add), entries: change})
}

// increment sends an update in one transaction.
func (k *Kernel) increment(u update) error {
	if k.broken {
		return k.rebuild()
	}
	next, d := k.layout, difference{}
	if u.reshapes {
		next = k.build()
		d = k.layout.diff(next)
		u.access = k.withNewClasses(k.classes, u.access)
	}
	err := k.writer.transact(func(tx *transaction) {
		tx.removeEntries(u.entries.Remove)
		tx.removeAccess(k.classes, u.access)
		tx.removeNetworks(u.lists)
		tx.migrate(d)
		k.fillDockerSets(tx, d)
		tx.addNetworks(u.lists)
		tx.addEntries(u.entries.Add)
		tx.addAccess(&k.plan, u.access)
		tx.forgetStopped(&k.plan, u.entries.Remove)
	})
	if err == nil {
		err = k.writer.fillMasqueradeChain(d)
	}
	if err != nil {
		if !mayLack(err) || !u.reshapes {
			k.log.Warn("the kernel refused a change; building the table anew", "error", err)
		}
		return k.rebuild()
	}
	if u.reshapes {
		k.layout, k.classes = next, maps.Clone(k.access)
	}
	wait.Wake(k.wake)
	return nil
}

// withNewClasses adds to the edits all keys of the sets that the table does not have.
func (p *plan) withNewClasses(have map[firewall.AccessClass]bool, edits firewall.AccessEdits) firewall.AccessEdits {
	if edits == nil {
		edits = firewall.AccessEdits{}
	}
	for class := range p.access {
		if !have[class] {
			for key := range p.rules.KeysOf(class) {
				edits[key] = nil
			}
		}
	}
	return edits
}

// rebuild replaces the table. If the kernel refuses that for lack of an optional feature, it does without.
func (k *Kernel) rebuild() error {
	k.due.Note(k.backlog.Slice(k.rules, math.MaxInt))
	k.take(k.rules)
	k.early = false
	err := k.replaceTable()
	if err != nil && mayLack(err) {
		if k.lacks, err = k.writer.lacking(trials()); err == nil {
			err = k.replaceTable()
		}
		if k.lacks[featureFib] {
			k.log.Info(featureFib.lacked() + ", so the rules go by a list of the host's addresses")
		}
	}
	k.broken = err != nil
	k.due.NoteRebuild()
	wait.Wake(k.wake)
	return err
}

func (k *Kernel) replaceTable() error {
	k.layout, k.classes = k.build(), maps.Clone(k.access)
	// The sweeper puts back any further cuts, since a repair must not wait for them.
	cuts := k.cuts.BeginRestore(8 * flows.CutsPerSlice)
	opened, _ := k.writer.elements(setOpened) // no table, no such ports
	// Nor must the ranges wait for long lists, unless a whole table still guards them.
	const fewAccess = 2000
	access, lists := k.withNewClasses(nil, nil), diffLists(nil, k.rules.Sources)
	addLists := func(tx *transaction) {
		tx.addNetworks(lists)
		tx.addAccess(&k.plan, access)
	}
	apart := len(access)+lists.size > fewAccess && k.writer.checkIntact() != nil
	d := layout{}.diff(k.layout)
	err := k.writer.transact(func(tx *transaction) {
		tx.replaceTable(d, k.rules)
		k.fillDockerSets(tx, d)
		tx.cut(cuts)
		tx.reopen(opened)
		if !apart {
			addLists(tx)
		}
	})
	if err == nil {
		err = k.writer.fillMasqueradeChain(d)
	}
	if err == nil && apart {
		err = k.writer.transact(addLists)
	}
	return err
}

// replaceTable takes the difference from no layout at all.
func (tx *transaction) replaceTable(d difference, r *firewall.Rules) {
	tx.deleteTable()
	tx.conn.AddTable(table())
	tx.migrate(d)
	tx.addEntries(r.Entries())
}

// change makes a change of the Kernel's own to the rules in force, and takes k.mu for it.
func (k *Kernel) change(write func() error) {
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.rules != nil && !k.broken && write() != nil {
		wait.Wake(k.altered) // the caller's Repair gets the error
	}
}
