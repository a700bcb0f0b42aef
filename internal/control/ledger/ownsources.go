package ledger

import (
	"fmt"
	"iter"
	"maps"
	"slices"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/ports"
)

// maxSourceLists is how many different lists of a port's own sources one
// workload token may have on a node. Each costs the node's kernel some rules.
const maxSourceLists = 64

// sourceLists counts, by owner, the ports of a node that have each list of own sources.
type sourceLists map[string]map[string]int

// listsOf yields a key for each list that lets somebody in.
func listsOf(c api.Claim) iter.Seq[string] {
	return func(yield func(string) bool) {
		for i := range c.Ports {
			if p := &c.Ports[i]; len(p.Allow) > 0 && !ports.Closed(*p) && !yield(fmt.Sprint(p.Range, slices.Sorted(slices.Values(p.Allow)))) {
				return
			}
		}
	}
}

// count adds a claim's lists, or with -1 takes them out.
func (l *sourceLists) count(c api.Claim, owner string, delta int) {
	for list := range listsOf(c) {
		if *l == nil {
			*l = sourceLists{}
		}
		if (*l)[owner] == nil {
			(*l)[owner] = map[string]int{}
		}
		if addCount((*l)[owner], list, delta); len((*l)[owner]) == 0 {
			delete(*l, owner)
		}
	}
}

// permitLists holds a workload token to maxSourceLists. The node's version key
// makes the check hold against other servers.
func permitLists(caller api.Token, n *node, p *part, c api.Claim) error {
	if trusted(caller) || !slices.ContainsFunc(c.Ports, func(p api.Port) bool { return len(p.Allow) > 0 }) {
		return nil
	}
	lists := map[string]int{}
	maps.Copy(lists, n.lists[caller.Name])
	for _, other := range p.granted {
		for list := range listsOf(other) {
			if other.Owner == caller.Name {
				lists[list]++
			}
		}
	}
	before := len(lists)
	for list := range listsOf(c) {
		lists[list]++
	}
	if len(lists) > max(before, maxSourceLists) {
		return api.Errorf(api.CodeQuotaExceeded, "token %q may have %d different lists under allow on node %s; use one that it has already, or let single callers in with: berth allow", caller.Name, maxSourceLists, n.Name).At("ports")
	}
	return nil
}

// checkAllow says why a port's own sources cannot all be let in, if they cannot.
// A dynamic port need not have its number yet.
func (s *State) checkAllow(n *node, published bool, p api.Port) error {
	if len(p.Allow) == 0 {
		return nil
	}
	in := ports.Ranges{s.ranges[p.Range]}
	if p.HostPort != 0 {
		in = s.rangesAround(n, published, p)
	}
	sources := api.NamedSources{}
	for _, name := range ports.NamesToCheck(p.Allow, in) {
		if source, defined := s.Source(name); defined {
			sources[name] = source
		}
	}
	return ports.CheckAllow(p, in, sources)
}
