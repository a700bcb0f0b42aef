package ledger

import (
	"cmp"
	"slices"
	"time"

	"github.com/berth/berth/api"
)

// Entries may add this much to a transaction, as far as that stays below etcd's limit of 1.5 MiB.
const (
	maxChronicled = 512 << 10
	maxTxnBytes   = 1280 << 10
)

// Chronicle adds to a transaction the entries of the grants, bans and claims that
// it ends, and of the ranges that it changes. It reads the writes, so whatever
// decided them need know nothing of the history. By names the caller, if there is one.
func (s *State) Chronicle(txn *Txn, by string, now time.Time) {
	room := maxTxnBytes
	for _, r := range txn.Writes {
		room -= len(r.Name) + len(r.Value)
	}
	room, now = min(room, maxChronicled), now.UTC()
	var b binder
	for _, r := range txn.Writes {
		if live := r.Kind == KindClaim && r.Deleted && s.entry(r.Name) != nil; live {
			c := s.entry(r.Name).claim()
			if entry := entryOf(c, now, by, "it had ended in data that was lost"); b.bytes+len(entry) <= room {
				b.add(shelfID{c.Owner, api.HistoryClaim}, now.UnixNano(), string(entry))
			}
		}
		e, ends := s.endedBy(r, by, now)
		if !ends {
			continue
		}
		data := encode(e)
		if b.bytes+len(data) > room*3/4 { // the rest is for short entries
			data = encode(shortened(e, nil))
		}
		// A change never fails for the sake of its entries.
		if b.bytes+len(data) <= room {
			b.add(shelfID{e.By, e.Kind}, e.Ended.UnixNano(), string(data))
		}
	}
	b.bind(txn)
}

// endedBy returns the entry of the grant, ban or definition of a range that a write ends.
func (s *State) endedBy(r Record, by string, now time.Time) (e api.HistoryEntry, ends bool) {
	switch r.Kind {
	case KindGrant:
		g := s.access.grants[r.Name]
		if g == nil {
			return e, false
		}
		e = s.grantEntry(g, now)
	case KindBan:
		b, exists := s.access.bans[r.Name]
		if !exists {
			return e, false
		}
		e = banEntry(b.value, now)
	case KindRange:
		// A new range gets an entry without a definition, which says when the first began.
		e = api.HistoryEntry{Kind: api.HistoryRange, Name: r.Name}
		if was, exists := s.ranges[r.Name]; exists {
			e.Range = &was
		}
	default:
		return e, false
	}
	if e.Ended.IsZero() {
		e.Ended, e.EndedBy, e.How = now, by, "replaced"
		if r.Deleted {
			e.How = "removed"
		}
	}
	return e, true
}

const ranOut = "its time ran out"

// grantEntry has an end if the grant's time or its claim has come to one.
func (s *State) grantEntry(g *grant, now time.Time) api.HistoryEntry {
	e := api.HistoryEntry{Kind: api.HistoryGrant, Name: g.Name, Began: g.Created, By: g.Owner, UID: g.UID, Node: g.Node, Grant: new(g.Grant)}
	var c api.Claim
	switch live, released := s.entry(g.Claim), s.releases[g.UID]; {
	case !g.orphan && live != nil:
		c = live.claim()
	case !g.orphan:
	case released != nil && released.entry != "":
		c, _ = unpack(released.entry, nil) // without it, the entry has no ports
		e.Ended, e.How = c.Expires, "its claim ended"
	default:
		e.Ended, e.How = now, "its claim ended"
	}
	e.Holder, e.Service, e.Ports = c.Owner, cmp.Or(g.Service, c.Service), heldPorts(g.Ports(c))
	for i := range e.Ports {
		e.Ports[i].Allow = nil
	}
	if !g.Ends().After(now) && (e.Ended.IsZero() || g.Ends().Before(e.Ended)) {
		e.Ended, e.How = g.Ends(), ranOut
	}
	return e
}

// awaitsGrants reports whether a release's entry is still needed for those of its claim's grants.
func (s *State) awaitsGrants(uid string, r *release) bool {
	for _, g := range s.access.byClaim[r.name] {
		if g.UID == uid && r.entry != "" {
			return true
		}
	}
	return false
}

func banEntry(b api.Ban, now time.Time) api.HistoryEntry {
	e := api.HistoryEntry{Kind: api.HistoryBan, Name: b.Name, Began: b.Created, By: b.Owner, Ban: &b}
	if banEnded(b, now) {
		e.Ended, e.How = b.Expires, ranOut
	}
	return e
}

// entryLists returns the lists of an entry's ban or range, after giving it a copy of its own.
func entryLists(e *api.HistoryEntry) []*[]api.Source {
	switch {
	case e.Ban != nil:
		e.Ban = new(*e.Ban)
		return []*[]api.Source{&e.Ban.From}
	case e.Range != nil:
		e.Range = new(*e.Range)
		return []*[]api.Source{&e.Range.Allow, &e.Range.Deny, &e.Range.Exempt, &e.Range.Permit}
	}
	return nil
}

// shortened cuts an entry's long lists of sources. Those for which first is true, if it is given, lead.
func shortened(e api.HistoryEntry, first func(api.Source) bool) api.HistoryEntry {
	const kept = 4
	for _, list := range entryLists(&e) {
		if len(*list) <= kept {
			continue
		}
		short := slices.Clone((*list)[:kept])
		if first != nil {
			if i := slices.IndexFunc(*list, first); i >= kept {
				short[0] = (*list)[i]
			}
		}
		e.Omitted, *list = e.Omitted+len(*list)-kept, short
	}
	return e
}
