package ledger

import (
	"fmt"
	"slices"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/ports"
)

// merge brings a node's stored claims in line with a report, one transaction at a time.
type merge struct {
	*State
	Receipt
	node *node // nil if it is not registered
	// partial is set for an adapter's report, which lists only that adapter's claims.
	partial bool
}

// step returns the next transaction. Once there is none, it lists the claims that cannot come back.
func (m merge) step() Step {
	if step := m.changeNumbers(); m.dropEnded(&step) || m.adopt(&step) || !m.partial && m.dropEndedGrants(&step) {
		step.Again = true
		return step
	}
	return Step{Displaced: slices.DeleteFunc(slices.Clone(m.Claims), func(c api.Claim) bool {
		// A rival of the same name is the same workload's claim, made anew.
		other := slices.ContainsFunc(m.rivals(c), func(name string) bool { return name != c.Name })
		return c.Observed() || m.stored(c) != nil || m.releases[c.UID] != nil || !other
	})}
}

// changeNumbers starts a step that fails if the node has changed, and that makes others fail.
func (m merge) changeNumbers() (step Step) {
	m.requireNode(&step.Txn, m.NodeName)
	step.put(Key{KindNodeVersion, m.NodeName}, nil)
	return step
}

// saw reports whether the reporter has seen the write at a revision, and
// whatever became of it later in the history that was lost.
func (m merge) saw(revision int64) bool { return m.Report.History.Contains(m.writtenAt(revision)) }

// predates reports whether a write was made before the data was lost.
func (m merge) predates(revision int64) bool { return m.fromBackup(revision) || m.saw(revision) }

// onPage reports whether the report's page would list a claim of this name.
func (m merge) onPage(name string) bool {
	return name > m.After && (!m.More || len(m.Claims) > 0 && name <= m.Claims[len(m.Claims)-1].Name)
}

// stored returns the entry that has a reported claim's uid, or nil.
func (m merge) stored(c api.Claim) *entry {
	for _, name := range []string{c.Name, recoveredName(c)} {
		if e := m.entry(name); e != nil && e.claim().UID == c.UID {
			return e
		}
	}
	return nil
}

// rivals returns the names of the granted claims that have any of c's numbers.
func (m merge) rivals(c api.Claim) (names []string) {
	for p := range numbered(c.Ports) {
		for holder, held := range m.node.holders(p.Protocol, p.Span()) {
			if !holder.Observed() && ports.ShareNumber(*p, held) && holder.UID != c.UID {
				names = append(names, holder.Name)
			}
		}
	}
	return names
}

// dropEnded removes claims that the report shows to have ended, and reports
// whether there were any.
func (m merge) dropEnded(step *Step) bool {
	listed, displaced := map[*entry]bool{}, map[string]bool{}
	for _, c := range m.Claims {
		e := m.stored(c)
		listed[e] = true
		displaced[c.Name] = true
		if e == nil && !c.Observed() || m.partial {
			for _, name := range m.rivals(c) {
				displaced[name] = true
			}
		}
	}
	before := len(step.Writes)
	for e := range m.node.claims {
		ended := m.onPage(e.name) && m.saw(e.revision) || displaced[e.name] && m.predates(e.revision)
		if listed[e] || !ended {
			continue
		}
		step.require(Key{KindClaim, e.name}, e.revision)
		step.delete(Key{KindClaim, e.name})
		step.Ended = append(step.Ended, e.claim())
		if len(step.Writes) == maxPartOps {
			break
		}
	}
	return len(step.Writes) > before
}

// adopt stores reported claims that the State lacks or has in an older
// version, and reports whether there were any.
func (m merge) adopt(step *Step) bool {
	var granted []api.Port // by this transaction
	written := map[string]bool{}
	size := 0
	for _, reported := range m.Claims {
		c, ok := m.adopted(reported, &granted)
		if !ok || written[c.Name] {
			continue
		}
		written[c.Name] = true
		data := pack(c)
		step.require(Key{KindClaim, c.Name}, m.entry(c.Name).revisionOrZero())
		step.require(Key{KindRelease, c.UID}, 0)
		step.put(Key{KindClaim, c.Name}, data)
		if m.stored(c) == nil {
			step.Made = append(step.Made, c)
		}
		size += len(data)
		if len(step.Conditions) >= maxPartOps || size > maxBatchBytes {
			break
		}
	}
	return len(written) > 0
}

// adopted returns a reported claim as it is to be stored, or false if there is
// nothing to store. It adds a new claim's numbers to granted.
func (m merge) adopted(c api.Claim, granted *[]api.Port) (api.Claim, bool) {
	if have := m.stored(c); have != nil {
		next := have.claim()
		next.TargetAddress, next.TargetAddresses, next.Ready, next.Labels = c.TargetAddress, c.TargetAddresses, c.Ready, c.Labels
		return next, m.releases[c.UID] == nil && m.predates(have.revision) && string(pack(next)) != have.data
	}
	if m.releases[c.UID] != nil {
		return c, false
	}
	if !c.Observed() {
		if len(m.rivals(c)) > 0 || clashes(*granted, c) {
			return c, false
		}
		*granted = append(*granted, c.Ports...)
	}
	if c.TTL != 0 {
		c.Expires = m.Now.UTC().Add(time.Duration(c.TTL))
	}
	// It gets its own name unless a claim that may be live has that. Its numbers matter more.
	other := m.entry(c.Name)
	if other == nil || m.superseded(other, c) {
		return c, true
	}
	c.Name = recoveredName(c)
	return c, m.entry(c.Name) == nil
}

// superseded reports whether a stored claim had ended when c got its name.
func (m merge) superseded(e *entry, c api.Claim) bool {
	unreported := m.saw(e.revision) || m.fromBackup(e.revision) && e.node.Status.Recovering
	return unreported && e.claim().Created.Before(c.Created)
}

func recoveredName(c api.Claim) string { return fmt.Sprintf("%.200s.recovered-%.32s", c.Name, c.UID) }

func clashes(taken []api.Port, c api.Claim) bool {
	for p := range numbered(c.Ports) {
		if slices.ContainsFunc(taken, func(o api.Port) bool { return ports.ShareNumber(*p, o) }) {
			return true
		}
	}
	return false
}
