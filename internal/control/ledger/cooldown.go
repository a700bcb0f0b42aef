package ledger

import (
	"cmp"
	"slices"
	"time"

	"github.com/berth/berth/api"
)

// release is a claim that has ended, kept while its numbers cool down. It is
// stored as a packed claim, with Created as the moment of release and Expires
// as the end of its longest cooldown.
type release struct {
	name    string
	account *account
	data    string
	// entry is the claim's in the history. It counts toward no quota.
	entry     string
	node      *node
	at, until int64 // Unix nanoseconds
	revision  int64
	// sticky marks the record of a claim's sticky ports, which outlasts the cooldown.
	sticky bool
}

// ownedName is a claim's name together with its owner, and which of its two records is meant.
type ownedName struct {
	name, owner string
	sticky      bool
}

// lastRelease returns a record of a caller's last claim of a name, or nil. A host
// also gets back what berth up held there as the admin, before it was in a cluster.
func (n *node) lastRelease(caller api.Token, name string, sticky bool) *release {
	last := n.lastName[ownedName{name, caller.Name, sticky}]
	if last == nil && caller.Role == api.RoleHost {
		return n.lastName[ownedName{name, api.AdminToken, sticky}]
	}
	return last
}

func (r *release) ownedName() ownedName { return ownedName{r.name, r.account.owner, r.sticky} }

// charge adds the release to its owner's account, or with -1 takes it out. One
// that has no numbers is forgotten at once.
func (r *release) charge(sign int64) {
	switch {
	case r.sticky:
		r.account.sticky += sign * cost(r.data)
	case r.node.Name == allNodes:
		r.account.lost += sign * cost(r.data)
	case r.until != r.at:
		r.account.releases += sign * cost(r.data)
	}
}

func (r *release) ports() []api.Port {
	c, _ := unpack(r.data, nil) // Apply has checked it
	return c.Ports
}

// maxStickyBytes bounds the names for which one owner has numbers kept. Past
// it, a sticky port that is released only cools down.
const maxStickyBytes = 64 << 20

// stickySuffix follows the uid in the name of the record of a claim's sticky ports.
const stickySuffix = ".sticky"

// releaseOf returns the records that remember a claim's numbers. The second is nil if none is kept for good.
func (s *State) releaseOf(n *node, c api.Claim, at time.Time) (cooling, sticky []byte) {
	record := api.Claim{Name: c.Name, Node: c.Node, Owner: c.Owner, Created: at, Expires: at}
	kept := record
	for p := range numbered(c.Ports) {
		port := api.Port{Name: p.Name, Protocol: p.Protocol, Policy: p.Policy, HostPort: p.HostPort, Count: p.Count, HostAddress: p.HostAddress}
		cooldown, into := s.cooldown(n, *p), &record
		if p.Sticky && s.accounts[c.Owner].sticky < maxStickyBytes {
			port.Sticky, into = true, &kept
		} else if cooldown == 0 {
			continue
		}
		into.Ports = append(into.Ports, port)
		if end := at.Add(cooldown); end.After(into.Expires) {
			into.Expires = end
		}
	}
	if len(kept.Ports) > 0 {
		sticky = pack(kept)
	}
	return pack(record), sticky
}

// stillKeeps reports whether a sticky record has a number to give back. So a
// node remembers no more names than it has numbers.
func (s *State) stillKeeps(r *release) bool {
	if !r.sticky || !r.node.registered || r.node.lastName[r.ownedName()] != r {
		return false
	}
	return slices.ContainsFunc(r.ports(), func(p api.Port) bool {
		_, inRange := s.rangeAt(r.node, p)
		_, held := r.node.held.First(p.Protocol, p.Span())
		return inRange && !held && r.node.lastUsedBy(r, p)
	})
}

func (s *State) cooldown(n *node, p api.Port) time.Duration {
	if r, ok := s.rangeAt(n, p); ok && r.Cooldown != nil {
		return time.Duration(*r.Cooldown)
	}
	return 0
}

func (s *State) applyRelease(r Record) error {
	if old := s.releases[r.Name]; old != nil {
		old.node.forget(old)
		old.charge(-1)
		s.past.waiting -= int64(len(old.entry))
		delete(s.releases, r.Name)
	}
	if r.Deleted {
		return nil
	}
	data, entry := splitRelease(string(r.Value))
	c, err := unpack(data, s.scratch[:0])
	if err != nil {
		return err
	}
	c.Owner = cmp.Or(c.Owner, api.AdminToken) // format 1 could leave it out
	rel := &release{name: c.Name, account: s.account(c.Owner), data: data, entry: entry, node: s.nodeOrPlaceholder(c.Node), at: c.Created.UnixNano(), until: c.Expires.UnixNano(), revision: r.Revision}
	s.releases[r.Name] = rel
	rel.sticky = len(c.Ports) > 0 && c.Ports[0].Sticky
	rel.charge(+1)
	s.past.waiting += int64(len(entry))
	rel.node.remember(rel, c.Ports)
	return nil
}

// lastUse returns the record of one protocol, TCP or UDP.
func (n *node) lastUse(protocol api.Protocol) *lastUse {
	if protocol == api.UDP {
		return &n.lastUDPUse
	}
	return &n.lastTCPUse
}

func (n *node) remember(r *release, ports []api.Port) {
	if n.lastName == nil {
		n.lastName = map[ownedName]*release{}
	}
	n.latest = max(n.latest, r.at)
	if old := n.lastName[r.ownedName()]; old == nil || old.at < r.at {
		n.lastName[r.ownedName()] = r
	}
	for p := range numbered(ports) {
		n.cooling.Add(p.Protocol, p.Span())
		for _, protocol := range p.Protocol.Each() {
			n.lastUse(protocol).add(p.Span(), r)
		}
	}
}

func (n *node) forget(r *release) {
	if n.lastName[r.ownedName()] == r {
		delete(n.lastName, r.ownedName())
	}
	for p := range numbered(r.ports()) {
		for _, protocol := range p.Protocol.Each() {
			for _, span := range n.lastUse(protocol).remove(p.Span(), r) {
				n.cooling.Remove(protocol, span)
			}
		}
	}
}

// releaseTimes returns a function that says when a number was last released,
// or zero if it is not cooling. Sticky numbers count as later than all others. The numbers must be asked for in ascending order.
func (n *node) releaseTimes(protocol api.Protocol) func(api.HostPort) int64 {
	var tcp, udp walk
	if protocol != api.UDP {
		tcp.rest = n.lastTCPUse
	}
	if protocol != api.TCP {
		udp.rest = n.lastUDPUse
	}
	return func(p api.HostPort) int64 { return max(tcp.releasedAt(p), udp.releasedAt(p)) }
}

// lastUsedBy reports whether nobody has had any of the numbers since r.
func (n *node) lastUsedBy(r *release, p api.Port) bool {
	for _, protocol := range p.Protocol.Each() {
		if !n.lastUse(protocol).of(p.Span(), r).Covers(p.Span()) {
			return false
		}
	}
	return true
}

// Cooled returns a transaction that forgets up to limit releases whose cooldown
// has ended, and moves their entries to the history. A node that has yet to
// report keeps its releases, so that the report cannot undo them.
func (s *State) Cooled(now time.Time, limit int) Txn {
	var txn Txn
	var entries binder
	for uid, r := range s.releases {
		if r.until > now.UnixNano() || r.node.awaitsReport() || s.stillKeeps(r) || s.awaitsGrants(uid, r) {
			continue
		}
		if r.entry != "" {
			entries.add(shelfID{r.account.owner, api.HistoryClaim}, r.at, r.entry)
		}
		if txn.delete(Key{KindRelease, uid}); len(txn.Writes) == limit || entries.bytes > maxArchived {
			break
		}
	}
	s.archive(&txn, &entries, now)
	return txn
}
