package api

import (
	"bytes"
	"encoding/json"
	"iter"
	"net/netip"
	"slices"
)

// NetworkShards is how many parts a [NetworkSet] has. The store has a record for each.
const NetworkShards = 512

// NetworkSet is an immutable set of networks; the zero one is empty. A set that is
// made from another shares the unchanged shards with it. So a small change costs
// about the same in a set of any size, and so does finding that change again.
type NetworkSet struct{ *networkShards }

type networkShards struct {
	shards [NetworkShards][]netip.Prefix // each in order
	size   int
	// counts has the number of networks of each length, for IPv4 and then IPv6.
	counts [2][129]int32
}

func familyIndex(a netip.Addr) int { return a.BitLen() / 128 }

// ShardOf returns the shard of a network. It is FNV-1a, and must not change.
func ShardOf(p netip.Prefix) int {
	hash := uint32(2166136261)
	for _, b := range p.Addr().As16() {
		hash = (hash ^ uint32(b)) * 16777619
	}
	hash = (hash ^ uint32(p.Bits())) * 16777619
	return int((hash ^ hash>>16) % NetworkShards)
}

// NewNetworkSet returns a set of valid networks.
func NewNetworkSet(networks ...netip.Prefix) NetworkSet { return NetworkSet{}.With(networks, nil) }

// With returns the set without some networks, and then with others.
func (s NetworkSet) With(add, remove []netip.Prefix) NetworkSet {
	if len(add)+len(remove) == 0 {
		return s
	}
	type edit struct{ add, remove []netip.Prefix }
	edits := map[int]edit{}
	for _, p := range add {
		i := ShardOf(p)
		edits[i] = edit{append(edits[i].add, p), nil}
	}
	for _, p := range remove {
		i := ShardOf(p)
		edits[i] = edit{edits[i].add, append(edits[i].remove, p)}
	}
	next := &networkShards{}
	if s.networkShards != nil {
		*next = *s.networkShards
	}
	for i, e := range edits {
		slices.SortFunc(e.add, netip.Prefix.Compare)
		slices.SortFunc(e.remove, netip.Prefix.Compare)
		next.edit(i, slices.Compact(e.add), slices.Compact(e.remove))
	}
	return NetworkSet{next}
}

// edit replaces a shard. The networks are in order.
func (s *networkShards) edit(shard int, add, remove []netip.Prefix) {
	count := func(p netip.Prefix, by int) {
		s.size += by
		s.counts[familyIndex(p.Addr())][p.Bits()] += int32(by)
	}
	kept := slices.Clone(s.shards[shard])
	for _, p := range remove {
		if i, found := slices.BinarySearchFunc(kept, p, netip.Prefix.Compare); found {
			kept = slices.Delete(kept, i, i+1)
			count(p, -1)
		}
	}
	merged := make([]netip.Prefix, 0, len(kept)+len(add))
	for _, p := range add {
		i, found := slices.BinarySearchFunc(kept, p, netip.Prefix.Compare)
		if merged, kept = append(merged, kept[:i]...), kept[i:]; !found {
			merged = append(merged, p)
			count(p, +1)
		}
	}
	s.shards[shard] = append(merged, kept...)
}

// Len returns how many networks the set has.
func (s NetworkSet) Len() int {
	if s.networkShards == nil {
		return 0
	}
	return s.size
}

// IsZero reports whether the set is empty.
func (s NetworkSet) IsZero() bool { return s.Len() == 0 }

// Shard returns the networks of one shard, in order. The caller must not change them.
func (s NetworkSet) Shard(i int) []netip.Prefix {
	if s.networkShards == nil {
		return nil
	}
	return s.shards[i]
}

// All yields the networks, shard by shard.
func (s NetworkSet) All() iter.Seq[netip.Prefix] {
	return func(yield func(netip.Prefix) bool) {
		for i := range NetworkShards {
			for _, p := range s.Shard(i) {
				if !yield(p) {
					return
				}
			}
		}
	}
}

// Count returns how many networks of a family have a length.
func (s NetworkSet) Count(is4 bool, bits int) int {
	switch {
	case s.networkShards == nil:
		return 0
	case is4:
		return int(s.counts[0][bits])
	}
	return int(s.counts[1][bits])
}

// Covering returns the narrowest network of the set that holds all of p.
func (s NetworkSet) Covering(p netip.Prefix) (netip.Prefix, bool) {
	for bits := p.Bits(); bits >= 0; bits-- {
		if s.Count(p.Addr().Is4(), bits) == 0 {
			continue
		}
		outer := netip.PrefixFrom(p.Addr(), bits).Masked()
		if _, found := slices.BinarySearchFunc(s.Shard(ShardOf(outer)), outer, netip.Prefix.Compare); found {
			return outer, true
		}
	}
	return netip.Prefix{}, false
}

// Lookup returns the narrowest network of the set that has an address.
func (s NetworkSet) Lookup(a netip.Addr) (netip.Prefix, bool) {
	return s.Covering(netip.PrefixFrom(a.Unmap(), a.Unmap().BitLen()))
}

// Diff returns what only next has, and what only s has.
func (s NetworkSet) Diff(next NetworkSet) (added, removed []netip.Prefix) {
	for i := 0; i < NetworkShards && s != next; i++ {
		more, fewer := DiffShards(s.Shard(i), next.Shard(i))
		added, removed = append(added, more...), append(removed, fewer...)
	}
	return added, removed
}

// DiffShards is [NetworkSet.Diff] for one shard of each set.
func DiffShards(was, is []netip.Prefix) (added, removed []netip.Prefix) {
	if len(was) == len(is) && len(was) > 0 && &was[0] == &is[0] {
		return nil, nil
	}
	for len(was) > 0 && len(is) > 0 {
		switch {
		case was[0] == is[0]:
			was, is = was[1:], is[1:]
		case was[0].Compare(is[0]) < 0:
			removed, was = append(removed, was[0]), was[1:]
		default:
			added, is = append(added, is[0]), is[1:]
		}
	}
	return append(added, is...), append(removed, was...)
}

// WithShard returns the set with one shard replaced. The networks must be of that shard, and in order.
func (s NetworkSet) WithShard(shard int, networks []netip.Prefix) NetworkSet {
	next := &networkShards{}
	if s.networkShards != nil {
		*next = *s.networkShards
	}
	for _, p := range next.shards[shard] {
		next.counts[familyIndex(p.Addr())][p.Bits()]--
	}
	for _, p := range networks {
		next.counts[familyIndex(p.Addr())][p.Bits()]++
	}
	next.size += len(networks) - len(next.shards[shard])
	next.shards[shard] = slices.Clip(networks)
	return NetworkSet{next}
}

// Equal reports whether the sets have the same networks.
func (s NetworkSet) Equal(o NetworkSet) bool {
	if s.Len() != o.Len() {
		return false
	}
	added, _ := s.Diff(o)
	return len(added) == 0
}

// MarshalJSON writes a list of CIDRs.
func (s NetworkSet) MarshalJSON() ([]byte, error) {
	text := append(make([]byte, 0, 20*s.Len()+2), '[')
	for p := range s.All() {
		text = append(p.AppendTo(append(text, '"')), '"', ',')
	}
	return append(bytes.TrimSuffix(text, []byte(",")), ']'), nil
}

// UnmarshalJSON reads a list of addresses and CIDRs.
func (s *NetworkSet) UnmarshalJSON(text []byte) error {
	var sources []string
	if json.Unmarshal(text, &sources) != nil {
		return Errorf(CodeInvalid, "networks are a list of addresses and CIDRs")
	}
	networks := make([]netip.Prefix, 0, len(sources))
	for _, source := range sources {
		if p, err := netip.ParsePrefix(source); err == nil && checkNetwork(p) == nil {
			networks = append(networks, p)
			continue
		}
		prefixes, err := Source(source).Prefixes()
		if err != nil {
			return err
		}
		networks = append(networks, prefixes...)
	}
	*s = NewNetworkSet(networks...)
	return nil
}
