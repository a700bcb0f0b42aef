package ledger

import (
	"cmp"
	"maps"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/google/btree"

	"github.com/berth/berth/api"
)

// banIndex finds bans without a look at all of them.
type banIndex struct {
	names *btree.BTreeG[string]
	// networks is in order of address, so those inside a network follow each other.
	networks *btree.BTreeG[bannedNetwork]
	// ofSources has the bans of named sources, and parts those that are parts of a list.
	ofSources, parts map[string]struct{}
}

type bannedNetwork struct {
	netip.Prefix
	ban string
}

func newBanIndex() banIndex {
	less := func(a, b bannedNetwork) bool {
		return cmp.Or(a.Addr().Compare(b.Addr()), cmp.Compare(a.Bits(), b.Bits()), cmp.Compare(a.ban, b.ban)) < 0
	}
	return banIndex{btree.NewOrderedG[string](32), btree.NewG(32, less), map[string]struct{}{}, map[string]struct{}{}}
}

// replace takes the zero ban for one that is absent.
func (x banIndex) replace(was, is api.Ban) {
	x.names.Delete(was.Name)
	delete(x.ofSources, was.Name)
	delete(x.parts, was.Name)
	for _, p := range api.Networks(was.From) {
		x.networks.Delete(bannedNetwork{p, was.Name})
	}
	if is.Name != "" {
		x.names.ReplaceOrInsert(is.Name)
	}
	if is.IsPart() {
		x.parts[is.Name] = struct{}{}
	}
	if is.Source != "" {
		x.ofSources[is.Name] = struct{}{}
	}
	for _, p := range api.Networks(is.From) {
		x.networks.ReplaceOrInsert(bannedNetwork{p, is.Name})
	}
}

// around returns the bans that list the network or a wider one, with those entries, and the bans of named sources.
func (x banIndex) around(network netip.Prefix) map[string][]api.Source {
	into := map[string][]api.Source{}
	for name := range x.ofSources {
		into[name] = nil
	}
	for bits := range network.Bits() + 1 {
		wider := netip.PrefixFrom(network.Addr(), bits).Masked()
		x.networks.AscendGreaterOrEqual(bannedNetwork{Prefix: wider}, func(b bannedNetwork) bool {
			if b.Prefix == wider {
				into[b.ban] = append(into[b.ban], api.Source(wider.String()))
			}
			return b.Prefix == wider
		})
	}
	return into
}

// BansAround returns, by name, the bans in force that may have a say for an
// address: those of named sources, and those that list it. From is cut to the entries that have it.
func (s *State) BansAround(address netip.Addr, now time.Time) (bans []api.Ban) {
	address = address.Unmap().WithZone("")
	found := s.access.index.around(netip.PrefixFrom(address, address.BitLen()))
	for _, name := range slices.Sorted(maps.Keys(found)) {
		if b := s.access.bans[name].value; !banEnded(b, now) {
			b.From = found[name]
			bans = append(bans, b)
		}
	}
	return bans
}

// BannedWithin returns the first address of up to most networks that bans list inside a network.
func (s *State) BannedWithin(network netip.Prefix, most int) (addresses []netip.Addr) {
	s.access.index.networks.AscendGreaterOrEqual(bannedNetwork{Prefix: network}, func(b bannedNetwork) bool {
		if network.Contains(b.Addr()) {
			addresses = append(addresses, b.Addr())
		}
		return network.Contains(b.Addr()) && len(addresses) < most
	})
	return addresses
}

// AccessFilter narrows a listing of grants or bans. Empty fields match everything.
type AccessFilter struct {
	// Source matches those that cover the whole network.
	Source netip.Prefix
	// Inside adds those that cover only a part of it.
	Inside bool
	// Search, in lower case, matches part of a source or of a name.
	Search string
}

func (f AccessFilter) finds(from []api.Source, names ...string) bool {
	return slices.ContainsFunc(names, func(name string) bool { return strings.Contains(strings.ToLower(name), f.Search) }) ||
		slices.ContainsFunc(from, func(s api.Source) bool { return strings.Contains(string(s), f.Search) })
}

// hasSet reports whether the networks of a named source match.
func (f AccessFilter) hasSet(set api.NetworkSet) bool {
	if _, covers := set.Covering(f.Source); covers || !f.Inside {
		return covers
	}
	for network := range set.All() {
		if network.Overlaps(f.Source) {
			return true
		}
	}
	return false
}

// HasGrant reports whether a grant matches.
func (f AccessFilter) HasGrant(g api.Grant) bool {
	return (!f.Source.IsValid() || api.Cover(g.From, f.Source) || f.Inside && slices.ContainsFunc(api.Networks(g.From), f.Source.Overlaps)) && f.finds(g.From, g.Name, g.Claim, g.Service, g.Owner)
}

// FindBans returns a page of the bans in force that match, with their sizes.
func (s *State) FindBans(f AccessFilter, after string, limit int, now time.Time) api.List[api.Ban] {
	list := api.List[api.Ban]{Items: []api.Ban{}}
	visit := func(name string) bool {
		b := s.access.bans[name].value
		if name <= after || banEnded(b, now) || !f.finds(b.From, b.Name, b.Source) {
			return true
		}
		if len(list.Items) == limit {
			list.Next = list.Items[limit-1].Name
			return false
		}
		b.Size = s.sources.values[b.Source].Len()
		list.Items = append(list.Items, b)
		return true
	}
	if !f.Source.IsValid() {
		s.access.index.names.AscendGreaterOrEqual(after, visit)
		return list
	}
	found := s.access.index.around(f.Source)
	for name := range s.access.index.ofSources {
		if !f.hasSet(s.sources.values[s.access.bans[name].value.Source]) {
			delete(found, name)
		}
	}
	if f.Inside {
		s.access.index.networks.AscendGreaterOrEqual(bannedNetwork{Prefix: f.Source}, func(b bannedNetwork) bool {
			inside := f.Source.Contains(b.Addr())
			if inside {
				found[b.ban] = nil
			}
			return inside
		})
	}
	for _, name := range slices.Sorted(maps.Keys(found)) {
		if !visit(name) {
			break
		}
	}
	return list
}
