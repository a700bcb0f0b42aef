package ledger

import (
	"slices"
	"time"

	"google.golang.org/protobuf/encoding/protowire"

	"github.com/berth/berth/api"
)

// A claim's entry is a packed claim with Expires as its end, and with two more
// fields. Its release carries it, as that record's last field, until the
// cooldown is over. So a release writes no further key. The numbers follow
// those of a claim, with room for more of these.
const (
	releaseEntry protowire.Number = iota + 100
	entryEndedBy
	entryHow
)

// entryOf packs what the history keeps of a claim.
func entryOf(c api.Claim, ended time.Time, by, how string) packer {
	kept := api.Claim{Name: c.Name, UID: c.UID, Node: c.Node, Service: c.Service, Owner: c.Owner, Created: c.Created, Expires: ended, Ports: make([]api.Port, 0, len(c.Ports))}
	if c.Mesh != nil { // it tells which ports no grant opened
		kept.Mesh = &api.Mesh{Port: c.Mesh.Port}
	}
	for p := range numbered(c.Ports) {
		kept.Ports = append(kept.Ports, api.Port{
			Name: p.Name, Aliases: p.Aliases, Protocol: p.Protocol, Policy: p.Policy, HostPort: p.HostPort, Count: p.Count, TwinPort: p.TwinPort, Allow: p.Allow,
			Expose: p.Expose,
		})
	}
	b := packer(pack(kept)).text(entryEndedBy, by).text(entryHow, how)
	if len(b) <= 2*maxVolume {
		return b
	}
	for i := range kept.Ports { // the numbers are what matters
		kept.Ports[i].Aliases, kept.Ports[i].Allow = nil, nil
	}
	return packer(pack(kept)).text(entryEndedBy, by).text(entryHow, how)
}

// Remember adds a claim's entry to its release, which must be the batch's latest decision.
func (b *Batch) Remember(released Decision, by, how string) {
	p := b.parts[released.Part]
	for i, r := range slices.Backward(p.Writes) {
		if r.Key == (Key{KindRelease, released.Claim.UID}) {
			entry := entryOf(released.Claim, time.Unix(0, p.latest), by, how)
			p.Writes[i].Value, b.bytes = packer(r.Value).message(releaseEntry, entry), b.bytes+len(entry)
			return
		}
	}
}

// splitRelease separates a release's record from the entry that it carries, if any.
func splitRelease(data string) (release, entry string) {
	damaged := false // unpack reports that
	f := fields{rest: data, damaged: &damaged}
	for rest := f.rest; f.next(); rest = f.rest {
		if f.number == releaseEntry {
			return data[:len(data)-len(rest)], f.text
		}
	}
	return data, ""
}

// maxArchived bounds the entries that one transaction moves from releases to volumes.
const maxArchived = 640 << 10

// archive writes the entries of releases that the transaction deletes. An
// owner's last volume is filled up within its hour, or a trickle would take a key for each claim.
func (s *State) archive(txn *Txn, b *binder, now time.Time) {
	if b.bytes == 0 {
		return
	}
	for id := range b.pages {
		sh := s.past.shelves[id]
		if sh == nil || b.bytes > maxArchived {
			continue
		}
		last := sh.volumes[len(sh.volumes)-1]
		if len(last.data) < maxVolume/8 && time.Unix(0, last.newest).Truncate(time.Hour).Equal(now.Truncate(time.Hour)) {
			txn.delete(Key{KindPast, last.name})
			for entry := range last.entries {
				b.add(id, last.newest, entry)
			}
		}
	}
	b.bind(txn)
	s.rewriteCuts(txn, s.past.cuts.value)
}

// glance is what a search needs of a packed claim or entry, read without unpacking it.
type glance struct {
	uid, node, service, owner, endedBy, how string
	// began and ended are in Unix nanoseconds. For a live claim, ended is the end of its ttl.
	began, ended int64
	// ports is the rest of the data, from the first port on.
	ports string
}

// glanceAt stops at the first port, unless it is to read all.
func glanceAt(data string, all bool) (g glance) {
	damaged := false // unpacking finds that
	f := fields{rest: data, damaged: &damaged}
	for rest := f.rest; f.next(); rest = f.rest {
		switch f.number {
		case claimUID:
			g.uid = f.text
		case claimNode:
			g.node = f.text
		case claimService:
			g.service = f.text
		case claimOwner:
			g.owner = f.text
		case claimCreated:
			g.began = f.value
		case claimExpires:
			g.ended = f.value
		case entryEndedBy:
			g.endedBy = f.text
		case entryHow:
			g.how = f.text
		case claimPort:
			if g.ports == "" {
				g.ports = rest
			}
			if !all {
				return g
			}
		}
	}
	return g
}

func (g glance) eachPort(yield func(api.Port) bool) {
	damaged := false
	for f := (fields{rest: g.ports, damaged: &damaged}); f.next() && f.number == claimPort; {
		if !yield(unpackPort(f.message())) {
			return
		}
	}
}

func heldPorts(ports []api.Port) (held []api.HeldPort) {
	for p := range numbered(ports) {
		spans := []api.Span{p.Span()}
		if p.TwinPort != 0 {
			spans = append(spans, api.Span{First: p.TwinPort, Last: p.TwinPort})
		}
		held = append(held, api.HeldPort{Name: p.Name, Ports: api.MergeSpans(spans...), Protocol: p.Protocol, Allow: p.Allow})
	}
	return held
}

// claimEntry unpacks a live claim, or the entry of one that has ended.
func claimEntry(data string, live bool) api.HistoryEntry {
	c, _ := unpack(data, nil) // a damaged one shows as empty
	e := api.HistoryEntry{Kind: api.HistoryClaim, Name: c.Name, Began: c.Created, By: c.Owner, UID: c.UID, Node: c.Node, Service: c.Service, Ports: heldPorts(c.Ports)}
	if !live {
		g := glanceAt(data, true)
		e.Ended, e.EndedBy, e.How = c.Expires, g.endedBy, g.how
	}
	return e
}

// endedClaims has the entries of claims as they were at one moment. It can be read without a lock on the State.
type endedClaims struct {
	waiting []string
	volumes []*volume
}

// volumesSince returns those of a kind that have entries which ended at a time or later, the newest of each owner first.
func (s *State) volumesSince(kind api.HistoryKind, since int64) (volumes []*volume) {
	for id, sh := range s.past.shelves {
		for _, v := range slices.Backward(sh.volumes) {
			if id.kind != kind || v.newest < since {
				break
			}
			volumes = append(volumes, v)
		}
	}
	return volumes
}

func (s *State) claimsEndedSince(since int64) endedClaims {
	ended := endedClaims{volumes: s.volumesSince(api.HistoryClaim, since)}
	for _, r := range s.releases {
		if r.entry != "" && r.at >= since {
			ended.waiting = append(ended.waiting, r.entry)
		}
	}
	return ended
}

// ServicesEndedSince returns a function that gives the services of which a
// claim has ended since then. It needs no lock on the State.
func (s *State) ServicesEndedSince(since time.Time) func() map[string]bool {
	ended := s.claimsEndedSince(since.UnixNano())
	return func() map[string]bool {
		services := map[string]bool{}
		note := func(entry string) bool {
			if g := glanceAt(entry, false); g.service != "" && g.ended >= since.UnixNano() {
				services[g.service] = true
			}
			return true
		}
		slices.Values(ended.waiting)(note)
		for _, v := range ended.volumes {
			v.entries(note)
		}
		return services
	}
}
