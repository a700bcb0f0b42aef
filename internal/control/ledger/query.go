package ledger

import (
	"cmp"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/google/btree"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/ports"
	"github.com/berth/berth/internal/ports/alloc"
)

// The values that queries return share maps and slices with the State, which
// never changes them in place. Callers must not change them either.

// Range returns one range.
func (s *State) Range(name string) (api.Range, bool) {
	r, ok := s.ranges[name]
	return r, ok
}

// Ranges returns the ranges by name.
func (s *State) Ranges() []api.Range { return sortedValues(s.ranges) }

// Policy returns the policy of a service.
func (s *State) Policy(service string) (api.ServicePolicy, bool) {
	p, ok := s.policies[service]
	return p, ok
}

// Policies returns the service policies by name.
func (s *State) Policies() []api.ServicePolicy { return sortedValues(s.policies) }

// Reservations returns the reservations by name.
func (s *State) Reservations() []api.Reservation {
	list := []api.Reservation{}
	for _, r := range sortedValues(s.reservations) {
		list = append(list, s.describeReservation(r))
	}
	return list
}

// Node returns one node.
func (s *State) Node(name string) (api.Node, bool) {
	if n := s.registeredNode(name); n != nil {
		return n.Node, true
	}
	return api.Node{}, false
}

// Nodes returns the nodes by name.
func (s *State) Nodes() []api.Node {
	list := make([]api.Node, 0, len(s.nodes))
	for _, n := range sortedValues(s.nodes) {
		if n.registered {
			list = append(list, n.Node)
		}
	}
	return list
}

// Claim returns one claim.
func (s *State) Claim(name string) (api.Claim, bool) {
	if e := s.entry(name); e != nil {
		return s.describe(e), true
	}
	return api.Claim{}, false
}

// NodeCount returns about how many nodes there are. It counts removed ones too, until the data is loaded anew.
func (s *State) NodeCount() int { return len(s.nodes) }

// ClaimCount returns how many claims are live.
func (s *State) ClaimCount() int { return s.claims.Len() }

// ServiceNames returns, in order, the services that have any claim.
func (s *State) ServiceNames() []string { return slices.Sorted(maps.Keys(s.services)) }

// describe unpacks a claim and adds what is derived: a fixed number belongs
// to whichever range holds it now.
func (s *State) describe(e *entry) api.Claim {
	c := e.claim()
	shared := false
	for p := range numbered(c.Ports) {
		if p.Policy == api.PolicyFixed {
			p.Range = s.rangeOf(e.node, c.DockerPublishes(), *p).Name
		}
		shared = shared || e.node.shared(e.name, p)
	}
	if shared {
		c.Overlaps = overlaps(e.node, nil, c)
	}
	return c
}

// overlaps names the other claims, live or about to be, that have one of c's
// numbers at the same address.
func overlaps(n *node, pending []api.Claim, c api.Claim) []string {
	var names []string
	for p := range numbered(c.Ports) {
		note := func(name string, o api.Port) {
			if name != c.Name && ports.Collide(*p, o) {
				names = append(names, name)
			}
		}
		for other, o := range n.holders(p.Protocol, p.Span()) {
			note(other.Name, o)
		}
		for _, other := range pending {
			for o := range numbered(other.Ports) {
				note(other.Name, *o)
			}
		}
	}
	slices.Sort(names)
	return slices.Compact(names)
}

// Cursor walks claims in order of name, as they were when it was made. It
// lets a caller give up its lock on the State between steps.
type Cursor struct {
	state *State
	tree  *btree.BTreeG[named] // either this
	list  []*entry             // or this
	after string
	// owner, if set, leaves out the claims of others.
	owner string
}

// FreezeClaims returns a cursor over all claims. It counts as a change to the
// State, but takes constant time.
func (s *State) FreezeClaims(after string) *Cursor {
	return &Cursor{state: s, tree: s.claims.Clone(), after: after}
}

// NodeClaims returns a cursor over the claims of a node.
func (s *State) NodeClaims(name, after string) *Cursor {
	return s.IndexedClaims(api.ClaimFilter{Node: name}, after, 0)
}

func (s *State) cursor(list []*entry, after string) *Cursor {
	list = slices.DeleteFunc(list, func(e *entry) bool { return e.name <= after })
	slices.SortFunc(list, func(a, b *entry) int { return cmp.Compare(a.name, b.name) })
	return &Cursor{state: s, list: slices.Compact(list)}
}

// OwnedBy makes the cursor pass over the claims of other owners, without
// unpacking them. An empty owner means all.
func (c *Cursor) OwnedBy(owner string) { c.owner = owner }

// stepBytes bounds the claims that one step of a cursor unpacks.
const stepBytes = 256 << 10

// Next looks at up to limit claims, or fewer if they are large, and returns
// those that match the filter.
// More is false once there are no others to look at.
func (c *Cursor) Next(limit int, f api.ClaimFilter) (claims []api.Claim, more bool) {
	search := strings.ToLower(f.Search)
	unpacked := 0
	visit := func(e *entry) bool {
		more = limit == 0 || unpacked > stepBytes
		if more {
			return false
		}
		limit, c.after = limit-1, e.name
		if (c.owner == "" || c.owner == e.account.owner) && e.matches(f, search) {
			unpacked += len(e.data)
			if claim := c.state.describe(e); matches(claim, f) {
				claims = append(claims, claim)
			}
		}
		return true
	}
	if c.tree != nil {
		c.tree.AscendGreaterOrEqual(named{name: c.after + "\x00"}, func(n named) bool { return visit(n.entry) })
	}
	for len(c.list) > 0 && visit(c.list[0]) {
		c.list = c.list[1:]
	}
	return claims, more
}

// matches applies the parts of a filter that need no unpacking.
func (e *entry) matches(f api.ClaimFilter, search string) bool {
	has := func(text string) bool { return strings.Contains(strings.ToLower(text), search) }
	return (f.Node == "" || f.Node == e.node.Name) && (f.Service == "" || f.Service == e.service) &&
		(search == "" || has(e.name) || has(e.service) || has(e.node.Name)) && (f.Port == 0 || e.holds(f.Port))
}

// holds reports whether a number leads to one of the claim's ports. A search
// asks that of every claim, so it reads only the ports.
func (e *entry) holds(number api.HostPort) bool {
	damaged := false // Apply has checked it
	for f := (fields{rest: e.data, damaged: &damaged}); f.next(); {
		if f.number == claimPort && unpackPort(f.message()).Has(number) {
			return true
		}
	}
	return false
}

func matches(c api.Claim, f api.ClaimFilter) bool {
	asked := func(p api.Port) bool {
		return (f.Range == "" || p.Range == f.Range) && (f.Port == 0 || p.Has(f.Port)) && (f.Protocol == "" || p.Protocol.Overlaps(f.Protocol))
	}
	return (f.ManagedBy == "" || f.ManagedBy == c.ManagedBy || !f.ManagedBy.Foreign() && !c.Observed()) &&
		(f.Range == "" && f.Protocol == "" || slices.ContainsFunc(c.Ports, asked))
}

// Collect appends the object that a record stands for, if it exists and
// watchers follow its kind.
func (s *State) Collect(key Key, into *api.Objects) {
	switch key.Kind {
	case KindClaim:
		into.Claims = appendIf(into.Claims)(s.Claim(key.Name))
	case KindNode:
		into.Nodes = appendIf(into.Nodes)(s.Node(key.Name))
	case KindRange:
		into.Ranges = appendIf(into.Ranges)(s.Range(key.Name))
	case KindService:
		into.Services = appendIf(into.Services)(s.Policy(key.Name))
	case KindGrant:
		into.Grants = appendIf(into.Grants)(s.Grant(key.Name))
	case KindBan:
		into.Bans = appendIf(into.Bans)(s.Ban(key.Name))
	case KindReservation:
		r, ok := s.reservations[key.Name]
		into.Reservations = appendIf(into.Reservations)(s.describeReservation(r), ok)
	}
}

func appendIf[T any](list []T) func(T, bool) []T {
	return func(v T, ok bool) []T {
		if ok {
			return append(list, v)
		}
		return list
	}
}

// Placement returns the node and service of a claim, without unpacking it.
func (s *State) Placement(claim string) (node, service string, ok bool) {
	if e := s.entry(claim); e != nil {
		return e.node.Name, e.service, true
	}
	return "", "", false
}

// Owner returns the owner of a claim, or "", without unpacking it.
func (s *State) Owner(claim string) string {
	if e := s.entry(claim); e != nil {
		return e.account.owner
	}
	return ""
}

// NodeServices returns the services that have claims on a node, with repeats.
func (s *State) NodeServices(name string) []string {
	var services []string
	if n := s.nodes[name]; n != nil {
		for e := range n.claims {
			services = append(services, e.service)
		}
	}
	return services
}

// Usage says how full each range is on one node, or on all if the name is empty.
func (s *State) Usage(nodeName string) []api.Usage {
	nodes := []*node{s.nodes[nodeName]}
	if nodeName == "" {
		nodes = sortedValues(s.nodes)
	}
	list := []api.Usage{}
	for _, r := range s.Ranges() {
		u := api.Usage{Range: r.Name, Size: r.Ports.Size()}
		if r.IsOther() {
			u.Size = 0
		}
		for _, n := range nodes {
			if n == nil || !n.registered || !r.AppliesTo(n.Labels) {
				continue
			}
			var used int
			if r.IsOther() {
				used = alloc.Union{s.heldInOther(n)}.Count(allNumbers())
			} else {
				used = usedOf(r, s.heldIn(n, r, append(make(alloc.Union, 0, 3), &s.reserved)))
			}
			u.Nodes, u.Used, u.Free = u.Nodes+1, u.Used+used, u.Free+max(u.Size-used, 0)
			if used > u.FullestUsed {
				u.Fullest, u.FullestUsed = n.Name, used
			}
		}
		list = append(list, u)
	}
	return list
}

// usedOf counts the numbers of a range that no new port could get.
func usedOf(r api.Range, held alloc.Union) int {
	if r.BlockSize == 0 {
		return held.Count(r.Ports)
	}
	return usedBlocks(r, held).Size()
}

// usedBlocks returns the numbers of a range with a BlockSize that are in no free block.
func usedBlocks(r api.Range, held alloc.Union) api.Spans {
	var free []api.Span
	for block := range r.Blocks() {
		if _, taken := held.First(block); !taken {
			free = append(free, block)
		}
	}
	return r.Ports.Without(api.MergeSpans(free...))
}

// NodePorts lists the held, the cooling and the reserved numbers of a node.
func (s *State) NodePorts(name string, now time.Time) (api.NodePorts, bool) {
	n := s.registeredNode(name)
	if n == nil {
		return api.NodePorts{}, false
	}
	ports := api.NodePorts{Held: []api.PortUse{}, Cooling: []api.PortUse{}}
	for e := range n.claims {
		for p := range numbered(s.describe(e).Ports) {
			ports.Held = append(ports.Held, api.PortUse{Ports: api.Spans{p.Span()}, Protocol: p.Protocol, Claim: e.name, Port: p.Name, Range: p.Range})
		}
	}
	for _, r := range sortedValues(s.reservations) {
		ports.Reserved = append(ports.Reserved, api.PortUse{Ports: api.Spans{r.span()}, Protocol: api.TCPUDP, Claim: r.Name})
	}
	for _, r := range s.Ranges() {
		if r.BlockSize == 0 || !r.AppliesTo(n.Labels) {
			continue
		}
		if used := usedBlocks(r, s.heldIn(n, r, alloc.Union{&s.reserved})); len(used) > 0 {
			ports.Blocks = append(ports.Blocks, api.PortUse{Ports: used, Protocol: r.Protocols(), Range: r.Name})
		}
	}
	releases := map[*release]bool{}
	for _, run := range slices.Concat(n.lastTCPUse, n.lastUDPUse) {
		releases[run.by] = true
	}
	for r := range releases {
		for p := range numbered(r.ports()) {
			until := time.Unix(0, r.at).Add(s.cooldown(n, *p)).UTC()
			if spans := n.stillCooling(r, *p); len(spans) > 0 && until.After(now) {
				ports.Cooling = append(ports.Cooling, api.PortUse{Ports: spans, Protocol: p.Protocol, Claim: r.name, Port: p.Name, Until: until})
			}
		}
	}
	for _, uses := range [][]api.PortUse{ports.Held, ports.Cooling} {
		slices.SortFunc(uses, func(a, b api.PortUse) int {
			return cmp.Or(cmp.Compare(a.Ports[0].First, b.Ports[0].First), cmp.Compare(a.Protocol, b.Protocol), cmp.Compare(a.Claim, b.Claim))
		})
	}
	return ports, true
}

// stillCooling returns the numbers of a released port that nobody has had since.
func (n *node) stillCooling(r *release, p api.Port) api.Spans {
	var spans []api.Span
	for _, protocol := range p.Protocol.Each() {
		var held []api.Span
		for h := range n.holdingsIn(protocol, p.Span()) {
			held = append(held, h.span())
		}
		spans = append(spans, n.lastUse(protocol).of(p.Span(), r).Without(api.MergeSpans(held...))...)
	}
	return api.MergeSpans(spans...)
}
