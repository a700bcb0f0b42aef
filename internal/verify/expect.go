// Package verify compares real TCP connections with what Berth's rules are
// meant to do with them. [Expect] asks the servers, and [Run] dials; a file can
// carry the expectations from the one to the other.
package verify

import (
	"context"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/client"
	"github.com/berth/berth/internal/control/explain"
	"github.com/berth/berth/internal/node/firewall"
	"github.com/berth/berth/internal/ports"
)

// Expectations say what one source should find.
type Expectations struct {
	Version int        `json:"version"`
	From    netip.Addr `json:"from"`
	Made    time.Time  `json:"made"`
	Targets []Target   `json:"targets"`
	// Untested lists what no connection will try.
	Untested []Gap `json:"untested"`
}

// Target is one address of a node.
type Target struct {
	Node    string     `json:"node"`
	Address netip.Addr `json:"address"`
	// Caveat is why the servers do not hold the node's rules to be enforced, if they do not.
	Caveat string `json:"caveat,omitempty"`
	// KeptBans names bans that the node enforces, and that the checks cannot take into account.
	KeptBans string `json:"keptBans,omitempty"`
	// Ranges holds all the numbers of the node's ranges. No other is dialled.
	Ranges api.Spans `json:"ranges"`
	Checks []Check   `json:"checks"`
}

// Fate is what the rules are meant to do with a connection.
type Fate string

// The fates.
const (
	Allow Fate = "allowed"
	Drop  Fate = "dropped"
)

// Check is the TCP ports that have one fate for one reason.
type Check struct {
	Ports  api.Spans `json:"ports"`
	Expect Fate      `json:"expect"`
	Why    string    `json:"why"`
}

// Gap is ports that were not tested.
type Gap struct {
	Node     string       `json:"node"`
	Ports    api.Spans    `json:"ports"`
	Protocol api.Protocol `json:"protocol"`
	Why      string       `json:"why"`
}

// Scope says what to verify.
type Scope struct {
	// From is the source, as the nodes see it.
	From netip.Addr
	// Addresses, by node, replace the registered ones.
	Addresses map[string][]netip.Addr
	// Nodes and Ranges narrow the run. Empty means all.
	Nodes, Ranges []string
}

// Expect works out from the servers' state what a source should find.
func Expect(ctx context.Context, berth *client.Client, scope Scope) (Expectations, error) {
	e := Expectations{Version: fileVersion, From: scope.From, Made: time.Now().UTC().Truncate(time.Second), Targets: []Target{}, Untested: []Gap{}}
	if err := checkView(ctx, berth); err != nil {
		return e, err
	}
	ranges, err := berth.Ranges(ctx)
	if err != nil {
		return e, err
	}
	nodes, err := berth.Nodes(ctx)
	if err != nil {
		return e, err
	}
	if err := scope.checkNames(nodes, ranges); err != nil {
		return e, err
	}
	common := explain.Facts{Ranges: ranges}
	if common.Grants, err = berth.Grants(ctx, ""); err != nil {
		return e, err
	}
	if common.Bans, err = berth.Bans(ctx); err != nil {
		return e, err
	}
	common.Sources = api.NamedSources{}
	common, asked := common.For(scope.From), map[string]bool{}
	behind := map[netip.Addr][]api.Node{}
	for _, n := range nodes {
		behind[n.PublicAddress] = append(behind[n.PublicAddress], n)
	}
	for _, n := range nodes {
		if !among(scope.Nodes, n.Name) {
			continue
		}
		facts := common
		facts.Node = n
		if facts.Claims, err = berth.Claims(ctx, api.ClaimFilter{Node: n.Name}); err != nil {
			return e, err
		}
		if err := addSources(ctx, berth, facts, asked); err != nil {
			return e, err
		}
		e.addNode(facts, scope, behind[n.PublicAddress])
	}
	return e, nil
}

// addSources adds to the facts the named sources that they refer to, unless those have been asked for.
func addSources(ctx context.Context, berth *client.Client, facts explain.Facts, asked map[string]bool) error {
	var names []string
	for _, r := range facts.Ranges {
		names = append(names, r.SourceNames()...)
	}
	for _, b := range facts.Bans {
		names = append(names, b.Source)
	}
	for _, c := range facts.Claims {
		for _, p := range c.Ports {
			names = append(names, api.Names(p.Allow)...)
		}
	}
	names = slices.DeleteFunc(names, func(name string) bool { return name == "" || asked[name] })
	for _, name := range names {
		asked[name] = true
	}
	sources, err := berth.SourcesNamed(ctx, names)
	maps.Copy(facts.Sources, sources)
	return err
}

// checkView refuses a view that lacks claims, whose ports would seem wrongly open.
func checkView(ctx context.Context, berth *client.Client) error {
	info, err := berth.Info(ctx)
	switch {
	case err != nil:
		return err
	case info.Role == api.RoleWorkload || info.Role == api.RoleAccess:
		return fmt.Errorf("token %q sees only some claims, so it cannot tell what should be open; use a reader token", info.Token)
	case info.Incomplete != "":
		return fmt.Errorf("the servers cannot tell what should be open: %s", info.Incomplete)
	}
	return nil
}

func among(chosen []string, name string) bool {
	return len(chosen) == 0 || slices.Contains(chosen, name)
}

func (s Scope) checkNames(nodes []api.Node, ranges []api.Range) error {
	for _, name := range slices.Concat(s.Nodes, slices.Sorted(maps.Keys(s.Addresses))) {
		if !slices.ContainsFunc(nodes, func(n api.Node) bool { return n.Name == name }) {
			return fmt.Errorf("there is no node %.253q; list them with: berth nodes", name)
		}
	}
	for _, name := range s.Ranges {
		if !slices.ContainsFunc(ranges, func(r api.Range) bool { return r.Name == name }) {
			return fmt.Errorf("there is no range %.63q; list them with: berth ranges", name)
		}
	}
	return nil
}

// addressesOf returns where the source dials a node. A public source prefers
// the public address, and a private source the node's own.
func (s Scope) addressesOf(n api.Node) []netip.Addr {
	if given := s.Addresses[n.Name]; len(given) > 0 {
		return given
	}
	candidates := []netip.Addr{n.Address, n.PublicAddress}
	if s.From.IsGlobalUnicast() && !s.From.IsPrivate() {
		slices.Reverse(candidates)
	}
	for _, a := range append(candidates, n.SecondAddress) {
		if a.IsValid() && a.Is4() == s.From.Is4() {
			return []netip.Addr{a}
		}
	}
	return nil
}

// nodeCase is a node with the numbers that are to be verified on it.
type nodeCase struct {
	explain.Facts
	// ranged has the numbers of all the node's ranges, and chosen those in scope, of TCP.
	ranged, chosen api.Spans
	// scope names the ranges to verify. Empty means all.
	scope []string
}

// addNode adds a node. Neighbours are all the nodes that have its public address.
func (e *Expectations) addNode(facts explain.Facts, scope Scope, neighbours []api.Node) {
	// A range that is held back is open beyond its sources, and that is to be found.
	facts.Node.Status.HeldBackPorts = nil
	n := nodeCase{Facts: facts, scope: scope.Ranges}
	var chosenUDP api.Spans
	for _, r := range facts.Ranges {
		if !r.AppliesTo(facts.Node.Labels) {
			continue
		}
		tcp, udp := n.numbersOf(r, api.TCP), n.numbersOf(r, api.UDP)
		n.ranged = api.MergeSpans(slices.Concat(n.ranged, tcp, udp)...)
		if among(scope.Ranges, r.Name) {
			n.chosen, chosenUDP = api.MergeSpans(append(n.chosen, tcp...)...), api.MergeSpans(append(chosenUDP, udp...)...)
		}
	}
	addresses := scope.addressesOf(n.Node)
	if len(addresses) == 0 {
		e.skip(n, n.chosen, api.TCP, fmt.Sprintf("the node has no address of the family of %s; give one with --address %s=IP", e.From, n.Node.Name))
	}
	for _, address := range addresses {
		if address == n.Node.PublicAddress && len(scope.Addresses[n.Node.Name]) == 0 {
			e.addTarget(e.withoutShared(n, neighbours), address)
		} else {
			e.addTarget(n, address)
		}
	}
	e.skip(n, chosenUDP, api.UDP, "UDP gives no answer that tells open from dropped")
	e.skipUndialled(n, addresses, len(scope.Ranges) == 0)
}

// numbersOf returns those of a range in one protocol. With ports: other, they are what the node's containers have in it.
func (n nodeCase) numbersOf(r api.Range, protocol api.Protocol) api.Spans {
	if !r.Protocols().Overlaps(protocol) {
		return nil
	}
	if !r.IsOther() {
		return r.Ports
	}
	var spans []api.Span
	ranges := ports.Ranges(n.Ranges).On(n.Node.Labels)
	for _, c := range n.Claims {
		for _, p := range c.Ports {
			if c.DockerPublishes() && p.HostPort != 0 && p.Protocol.Overlaps(protocol) && !p.HostAddress.IsLoopback() {
				p.Protocol = protocol
				spans = append(spans, ranges.Open(p)...)
			}
		}
	}
	return api.MergeSpans(spans...)
}

// withoutShared leaves out the numbers that a neighbour has too, since only the
// NAT knows to which node it leads them.
func (e *Expectations) withoutShared(n nodeCase, neighbours []api.Node) nodeCase {
	for _, other := range neighbours {
		for _, r := range n.Ranges {
			if other.Name == n.Node.Name || !r.AppliesTo(other.Labels) || r.Protocol == api.UDP {
				continue
			}
			e.skip(n, n.chosen.Intersect(r.Ports), api.TCP, fmt.Sprintf("node %s has these numbers at %s too; if they lead to this node, add --address %s=%[2]s", other.Name, other.PublicAddress, n.Node.Name))
			n.chosen = n.chosen.Without(r.Ports)
		}
	}
	return n
}

func (e *Expectations) skip(n nodeCase, ports api.Spans, protocol api.Protocol, why string) {
	if len(ports) > 0 {
		e.Untested = append(e.Untested, Gap{Node: n.Node.Name, Ports: ports, Protocol: protocol, Why: why})
	}
}

// skipUndialled lists the claimed ports that lie at other addresses, and if asked, in no range.
func (e *Expectations) skipUndialled(n nodeCase, dialled []netip.Addr, withUnranged bool) {
	unranged := map[api.Protocol][]api.Span{}
	elsewhere := map[netip.Addr][]api.Span{}
	for _, c := range n.Claims {
		for _, p := range c.Ports {
			if p.TwinPort != 0 {
				unranged[api.TCP] = append(unranged[api.TCP], api.Span{First: p.TwinPort, Last: p.TwinPort})
			}
			if p.HostPort == 0 || p.HostAddress.IsLoopback() {
				continue
			}
			for _, protocol := range p.Protocol.Each() {
				unranged[protocol] = append(unranged[protocol], p.Span())
			}
			arrives := func(a netip.Addr) bool { return n.arrivesAt(a) == p.HostAddress }
			if p.HostAddress.IsValid() && p.Protocol.Overlaps(api.TCP) && !slices.ContainsFunc(dialled, arrives) {
				elsewhere[p.HostAddress] = append(elsewhere[p.HostAddress], p.Span())
			}
		}
	}
	for _, a := range slices.SortedFunc(maps.Keys(elsewhere), netip.Addr.Compare) {
		why := fmt.Sprintf("claimed at %s, which was not dialled; add --address %s=%[1]s", a, n.Node.Name)
		e.skip(n, api.MergeSpans(elsewhere[a]...).Intersect(n.chosen), api.TCP, why)
	}
	if withUnranged {
		for _, protocol := range api.TCPUDP.Each() {
			e.skip(n, api.MergeSpans(unranged[protocol]...).Without(n.ranged), protocol, "claimed, but in no range; only the ports of ranges are dialled")
		}
	}
}

// arrivesAt returns the destination that the node's rules see. An address that
// no range or claim knows the node by is taken for a NAT in front of its own.
func (n nodeCase) arrivesAt(dialled netip.Addr) netip.Addr {
	inNetwork := func(r api.Range) bool { return r.AppliesTo(n.Node.Labels) && r.Network.Contains(dialled) }
	claimedThere := func(c api.Claim) bool {
		return slices.ContainsFunc(c.Ports, func(p api.Port) bool { return p.HostAddress == dialled })
	}
	if dialled.Is4() != n.Node.Address.Is4() || slices.ContainsFunc(n.Ranges, inNetwork) || slices.ContainsFunc(n.Claims, claimedThere) {
		return dialled
	}
	return n.Node.Address
}

func (e *Expectations) addTarget(n nodeCase, address netip.Addr) {
	target := Target{Node: n.Node.Name, Address: address, Ranges: n.ranged, KeptBans: n.Node.Status.KeptBans}
	if status := n.Node.Status.Enforcement; status.Firewall != api.Enforced {
		target.Caveat = status.Reason
	}
	for _, g := range n.judge(e.From, n.arrivesAt(address)) {
		ports := api.MergeSpans(g.ports...)
		switch {
		case g.verdict.Reason == firewall.ReasonUnguarded:
			e.skip(n, ports, api.TCP, fmt.Sprintf("not guarded at %s, which is outside the range's network; give an address in it with --address %s=IP", address, n.Node.Name))
		case g.verdict.Range != "" && !among(n.scope, g.verdict.Range):
			e.skip(n, ports, api.TCP, fmt.Sprintf("in range %q at %s; give an address of the chosen range with --address %s=IP", g.verdict.Range, address, n.Node.Name))
		case g.decidedBy != "":
			e.skip(n, ports, api.TCP, fmt.Sprintf("the answer depends on whether the connection arrives on interface %s, which cannot be told from here", g.decidedBy))
		case g.verdict.Reason == firewall.ReasonLocal:
			e.skip(n, ports, api.TCP, fmt.Sprintf("%s is the node itself, whose own packets are not filtered; run from another machine", e.From))
		case g.verdict.Allowed:
			target.Checks = append(target.Checks, Check{Ports: ports, Expect: Allow, Why: g.verdict.String()})
		default:
			target.Checks = append(target.Checks, Check{Ports: ports, Expect: Drop, Why: g.verdict.String()})
		}
	}
	if len(target.Checks) > 0 {
		e.Targets = append(e.Targets, target)
	}
}

// likeness is what the ports of one check share. Each claim's port, and the
// ports on which other programs listen, stand apart, so that no sample misses them.
type likeness struct {
	verdict   firewall.Verdict
	unmanaged bool
	// decidedBy is an interface on which the verdict would be the opposite, if there is one.
	decidedBy string
}

type group struct {
	likeness
	ports []api.Span
}

// judge puts each number to the node's rules, and groups those with one answer.
func (n nodeCase) judge(from, to netip.Addr) (groups []*group) {
	rules, byLikeness := n.Rules(), map[likeness]*group{}
	var links []string
	for _, name := range slices.Sorted(maps.Keys(n.Sources)) {
		if link := n.Sources[name].Interface; link != "" {
			links = append(links, link)
		}
	}
	for port := range each(n.chosen) {
		packet := n.Packet(api.Question{Port: port, Protocol: api.TCP, From: from, To: to})
		verdict := rules.Verdict(packet)
		verdict.Forward = netip.AddrPort{} // it differs for each number of a block
		key := likeness{verdict: verdict, unmanaged: n.Node.Status.Strangers.TCP.Contains(port)}
		for _, packet.Interface = range links {
			if rules.Verdict(packet).Allowed != verdict.Allowed {
				key.decidedBy = packet.Interface
			}
		}
		if byLikeness[key] == nil {
			byLikeness[key] = &group{likeness: key}
			groups = append(groups, byLikeness[key])
		}
		byLikeness[key].ports = append(byLikeness[key].ports, single(port))
	}
	return groups
}
