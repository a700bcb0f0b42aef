package ledger

import (
	"fmt"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/berth/berth/api"
)

// A named source is stored as a header, and a record for each shard of its
// networks that has any. Every transaction that writes a shard first rewrites the header.

// sourceRecord is the header. It has no networks.
type sourceRecord struct {
	api.NamedSource
	// Writer is the [SourceWrite] that began last. Any other must give up.
	Writer string `json:"writer,omitempty"`
	// KeepUntil keeps the list of a ban while that ban is yet to be stored.
	KeepUntil time.Time `json:"keepUntil,omitzero"`
}

// sources is the part of the State that holds named sources.
type sources struct {
	headers map[string]versioned[sourceRecord]
	values  map[string]api.NetworkSet
}

func shardKey(source string, shard int) Key {
	return Key{KindNetworks, fmt.Sprintf("%s:%03d", source, shard)}
}

// ShardAt returns the source and the shard that a record of KindNetworks is for.
func ShardAt(key Key) (source string, shard int, ok bool) {
	source, number, _ := strings.Cut(key.Name, ":")
	shard, err := strconv.Atoi(number)
	return source, shard, err == nil && shard >= 0 && shard < api.NetworkShards
}

// packShard writes each network as a byte for its length, and its address. The
// lengths of IPv6 count on from those of IPv4.
func packShard(networks []netip.Prefix) (data []byte) {
	for _, p := range networks {
		if p.Addr().Is4() {
			a := p.Addr().As4()
			data = append(append(data, byte(p.Bits())), a[:]...)
		} else {
			a := p.Addr().As16()
			data = append(append(data, byte(firstLength6+p.Bits())), a[:]...)
		}
	}
	return data
}

const firstLength6 = 33

func unpackShard(data []byte, shard int) ([]netip.Prefix, error) {
	networks := make([]netip.Prefix, 0, len(data)/5)
	for len(data) > 0 {
		bits, size := int(data[0]), 4
		if bits >= firstLength6 {
			bits, size = bits-firstLength6, 16
		}
		if len(data) <= size {
			return nil, errDamaged
		}
		a, _ := netip.AddrFromSlice(data[1 : 1+size])
		p := netip.PrefixFrom(a, bits)
		if !p.IsValid() || api.ShardOf(p) != shard || len(networks) > 0 && networks[len(networks)-1].Compare(p) >= 0 {
			return nil, errDamaged
		}
		networks, data = append(networks, p), data[1+size:]
	}
	return networks, nil
}

func (s *State) applySource(r Record) error {
	next, err := decodeOrZero[sourceRecord](r)
	if next.Interface != s.sources.headers[r.Name].value.Interface {
		s.access.bansChanged = max(s.access.bansChanged, r.Revision)
	}
	if s.sources.headers[r.Name] = (versioned[sourceRecord]{next, r.Revision}); r.Deleted {
		delete(s.sources.headers, r.Name)
	}
	return err
}

func (s *State) applyNetworks(r Record) error {
	name, shard, ok := ShardAt(r.Key)
	networks, err := unpackShard(r.Value, shard)
	if !ok || err != nil {
		return errDamaged
	}
	s.access.bansChanged = max(s.access.bansChanged, r.Revision)
	s.access.openingsChanged = max(s.access.openingsChanged, r.Revision)
	if s.sources.values[name] = s.sources.values[name].WithShard(shard, networks); s.sources.values[name].IsZero() {
		delete(s.sources.values, name)
	}
	return nil
}

// Source returns a named source with its value.
func (s *State) Source(name string) (api.NamedSource, bool) {
	header, ok := s.sources.headers[name]
	if ok {
		header.value.Networks = s.sources.values[name]
	}
	return header.value.NamedSource, ok
}

// Sources returns the named sources with their values. The caller may keep them.
func (s *State) Sources() api.NamedSources {
	all := make(api.NamedSources, len(s.sources.headers))
	for name := range s.sources.headers {
		all[name], _ = s.Source(name)
	}
	return all
}

// SourceList returns the named sources with their values, by name.
func (s *State) SourceList() []api.NamedSource { return sortedValues(s.Sources()) }

// AccessChanged reports whether a ban, or who a named source has, changed at this revision.
func (s *State) AccessChanged(revision int64) bool { return s.access.bansChanged == revision }

// unknownToOldAgent names something in a scope that an agent of protocol 1 ignores, or is "".
func (s *State) unknownToOldAgent(n *node, sc scope) string {
	for _, r := range sc.ranges {
		shares := slices.ContainsFunc(s.spans, func(other rangeSpan) bool { return other.name != r.Name && r.Ports.Overlaps(other.Span) })
		if shares || r.IsOther() || r.Protocol != "" || len(r.Deny)+len(r.Exempt)+len(r.Permit)+len(api.Names(r.Allow)) > 0 {
			return fmt.Sprintf("range %q", r.Name)
		}
	}
	first := ""
	for name := range s.access.index.ofSources {
		b := s.access.bans[name]
		inScope := func(r api.Range) bool { return b.value.Range == "" || b.value.Range == r.Name }
		if slices.ContainsFunc(sc.ranges, inScope) && (first == "" || name < first) {
			first = name
		}
	}
	if first != "" {
		return fmt.Sprintf("ban %q", first)
	}
	for name, g := range s.access.byNode[n.Name] {
		if (g.Service != "" || g.KeepOpen > 0) && (sc.claim == nil || g.Covers(*sc.claim)) && (first == "" || name < first) {
			first = name
		}
	}
	if first != "" {
		return fmt.Sprintf("grant %q", first)
	}
	narrows := func(c api.Claim) bool {
		return slices.ContainsFunc(c.Ports, func(p api.Port) bool { return len(p.Allow) > 0 })
	}
	if sc.claim != nil && narrows(*sc.claim) {
		return "a port's own sources"
	}
	if sc.claim == nil {
		for e := range n.claims {
			if narrows(e.claim()) {
				return "a port's own sources"
			}
		}
	}
	return ""
}
