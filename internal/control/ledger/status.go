package ledger

import (
	"cmp"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/ports"
	"github.com/berth/berth/internal/ports/alloc"
)

// Confirmation is what a server has heard from a node's agent.
type Confirmation struct {
	// Now is when the server looked.
	Now time.Time
	// Heard is set if a heartbeat has come since the server loaded the data.
	Heard bool
	// Silent is set if several heartbeats in a row are missing, and Quiet is for how long.
	Silent bool
	Quiet  time.Duration
	// Agent is the ID of the agent that confirmed Revision.
	Agent string
	// Revision is how far the kernel's rules have come.
	Revision int64
	// Queued are the claims that Revision does not hold for yet.
	Queued []string
}

// scope is what must be in a node's kernel for a state to be api.Enforced.
type scope struct {
	ranges []api.Range
	// claim is nil for a node's ranges as a whole.
	claim *api.Claim
	// revision is that of the latest change that matters.
	revision int64
	// exposed says what no range guards, if there is such a thing.
	exposed string
	// narrowed says which of a port's own sources its range does not permit.
	narrowed string
	// queued is set if the agent is still writing a large change that matters.
	queued bool
}

// enforcement is the one place that decides whether something is enforced. It
// lists every condition that applies, and the first decides.
func (s *State) enforcement(n *node, sc scope, c Confirmation) api.Enforcement {
	e := api.Enforcement{Firewall: api.Enforced}
	add := func(state api.FirewallState, cause api.Cause, settled bool, format string, args ...any) {
		found := api.Condition{Firewall: state, Cause: cause, Reason: fmt.Sprintf(format, args...)}
		if len(e.Conditions) == 0 {
			e = only(found, settled)
		} else {
			e.Conditions = append(e.Conditions, found)
		}
	}
	status := n.Status
	// Without a firewall there are no rules of which anything else could be said.
	if !status.Agent {
		add(api.Unguarded, api.CauseNoAgent, status.AgentIdentity == nil, "node %s has no agent", n.Name)
		return e
	}
	if !status.Firewall {
		add(api.Unguarded, api.CauseFirewallOff, true, "the firewall of node %s is off", n.Name)
		return e
	}
	if sc.exposed != "" {
		add(api.Unguarded, api.CauseNoRange, true, "%s", sc.exposed)
	}
	if status.Protocol < api.SourcesProtocol {
		if what := s.unknownToOldAgent(n, sc); what != "" {
			add(api.Unguarded, api.CauseOldAgent, true, "the agent of node %s is too old to enforce %s; upgrade this agent", n.Name, what)
		}
	}
	switch {
	case c.Heard && c.Silent:
		add(api.Unknown, api.CauseSilent, false, "the agent of node %s has been silent for %s", n.Name, c.Quiet.Round(time.Second))
	case c.Silent || status.Silent:
		add(api.Unknown, api.CauseSilent, false, "the agent of node %s is silent", n.Name)
	case status.Stopped:
		add(api.Unknown, api.CauseSilent, false, "the agent of node %s has stopped", n.Name)
	case !c.Heard:
		add(api.Unknown, api.CauseNotHeardYet, false, "this server has not heard from the agent of node %s yet", n.Name)
	}
	if status.Problem != "" {
		add(api.Unguarded, api.CauseFailing, false, "the agent of node %s cannot apply its rules: %s", n.Name, status.Problem)
	}
	if status.Bypass != "" {
		add(api.Unguarded, api.CauseBypass, true, "on node %s, %s%s", n.Name, status.Bypass, s.cloudGuard(n.Node, ports.Ranges(sc.ranges).Names(), c.Now))
	}
	notices := func(state api.FirewallState) {
		for _, notice := range status.Notices {
			if sc.effectOf(notice) == state {
				add(state, notice.Cause, state != api.Enforced, "on node %s, %s", n.Name, notice.Text)
			}
		}
	}
	notices(api.Unguarded)
	// A claimed number is guarded whatever is held back.
	if i := slices.IndexFunc(sc.ranges, func(r api.Range) bool { return slices.Contains(status.HeldBack, r.Name) }); i >= 0 && sc.claim == nil {
		r := sc.ranges[i]
		add(api.Unguarded, api.CauseHeldBack, c.Revision >= sc.revision && !sc.queued, "node %s holds back %s of range %q, where anyone reaches a program that has no claim", n.Name, status.HeldBackPorts.Intersect(r.Ports), r.Name)
	}
	notices(api.Pending)
	if len(status.KeptRanges) > 0 {
		add(api.Pending, api.CauseKept, c.Revision >= sc.revision, "%s", n.frozenReason())
	}
	switch {
	case sc.queued:
		add(api.Pending, api.CauseUnconfirmed, false, "the agent of node %s is still writing a large change, or finds that the Pod or allocation does not have its address", n.Name)
	case c.Agent != AgentID(status) || c.Revision < sc.revision:
		add(api.Pending, api.CauseUnconfirmed, false, "the agent of node %s has not confirmed the latest change yet", n.Name)
	}
	if sc.narrowed != "" {
		add(api.Enforced, api.CauseNotPermitted, false, "%s", sc.narrowed)
	}
	if status.Doubt != "" {
		add(api.Enforced, api.CauseDoubt, false, "on node %s, %s", n.Name, status.Doubt)
	}
	if status.KeptBans != "" {
		add(api.Enforced, api.CauseKeptBans, false, "node %s also enforces bans that the servers have lost: %s", n.Name, status.KeptBans)
	}
	notices(api.Enforced)
	return e
}

// effectOf returns the state to which an agent's notice leads, or "" if it has no bearing.
func (sc scope) effectOf(n api.Notice) api.FirewallState {
	namesSource := func(r api.Range) bool { return len(r.SourceNames()) > 0 }
	if n.Cause == api.CauseKeptSources && slices.ContainsFunc(sc.ranges, namesSource) {
		return api.Pending // the node lets in others than the servers think
	}
	if n.Cause == api.CauseTableUnknown || n.Cause == api.CauseKeptSources {
		return api.Enforced // the node may have no range of the servers'
	}
	if n.Cause == api.CauseOtherPortsLate {
		if sc.claim == nil && slices.ContainsFunc(sc.ranges, api.Range.IsOther) {
			return api.Enforced // it is about containers that have no claim yet
		}
		return ""
	}
	if !n.Ports.Overlaps(sc.ports()) {
		return ""
	}
	switch ofClaim := sc.claim != nil; {
	case n.Cause == api.CauseOpenedByHand, n.Cause == api.CauseCutOff && !ofClaim:
		return api.Unguarded
	case n.Cause == api.CauseForwardStopped && ofClaim && sc.claim.Forwarded():
		return api.Pending
	case !ofClaim, n.Cause == api.CauseLimitFull, n.Cause == api.CauseKernelLacks:
		return api.Enforced
	}
	return ""
}

func (sc scope) ports() api.PortSet {
	spans := map[api.Protocol][]api.Span{}
	if sc.claim == nil {
		for _, r := range sc.ranges {
			for _, protocol := range r.Protocols().Each() {
				spans[protocol] = append(spans[protocol], r.Ports...)
			}
		}
	} else {
		for p := range numbered(sc.claim.Ports) {
			for _, protocol := range p.Protocol.Each() {
				spans[protocol] = append(spans[protocol], p.Span())
			}
		}
	}
	return api.PortSet{TCP: api.MergeSpans(spans[api.TCP]...), UDP: api.MergeSpans(spans[api.UDP]...)}
}

// only returns the state that one condition leads to.
func only(c api.Condition, settled bool) api.Enforcement {
	return api.Enforcement{Firewall: c.Firewall, Cause: c.Cause, Reason: c.Reason, Settled: settled, Conditions: []api.Condition{c}}
}

// ClaimEnforcement says whether a claim, as a query returned it, is enforced.
func (s *State) ClaimEnforcement(c api.Claim, confirmed Confirmation) api.Enforcement {
	e := s.entry(c.Name)
	if e == nil || e.node.Name != c.Node {
		return only(api.Condition{Firewall: api.Pending, Cause: api.CauseUnconfirmed, Reason: "the claim has just been released"}, false)
	}
	n := e.node
	sc := scope{claim: &c, revision: max(e.ruled, n.described, n.granted, s.access.bansChanged), queued: slices.Contains(confirmed.Queued, c.Name)}
	for p := range numbered(c.Ports) {
		s.addPort(&sc, n, *p)
	}
	return s.enforcement(n, sc, confirmed)
}

// addPort adds the ranges of a claim's port to its scope, and what they leave open or cannot honour.
func (s *State) addPort(sc *scope, n *node, p api.Port) {
	in := s.rangesAround(n, sc.claim.DockerPublishes(), p)
	for _, kept := range ports.RangesOn(n.Node, nil).Around(p) {
		if len(kept.Ports.Intersect(in.Exposed(p))) > 0 {
			in = append(in, kept)
		}
	}
	other, hasOther := s.otherRange(n, sc.claim.DockerPublishes())
	for _, r := range in {
		sc.ranges, sc.revision = append(sc.ranges, r), max(sc.revision, s.rangeRevisions[r.Name])
	}
	sc.revision = max(sc.revision, s.rangeRevisions[other.Name])
	if p.HostAddress.IsLoopback() {
		return
	}
	if err := s.checkAllow(n, sc.claim.DockerPublishes(), p); err != nil && len(in) > 0 {
		sc.narrowed = fmt.Sprintf("port %q lets in less than it asks for: %v", p.Name, err)
	} else if err != nil && sc.claim.DockerPublishes() {
		sc.narrowed = fmt.Sprintf("port %q is closed: it has sources of its own, and is in no range", p.Name)
		return
	}
	at := p
	at.HostAddress = cmp.Or(p.AddressOn(n.Node), n.Address)
	open := in.Exposed(at)
	if len(open) == 0 || hasOther {
		return
	}
	for r := range s.rangesOver(n, open[0]) {
		if r.Holds(p.Protocol, netip.Addr{}) && !r.Holds(p.Protocol, at.HostAddress) {
			if !at.HostAddress.IsLoopback() {
				sc.exposed = fmt.Sprintf("port %q is at %s, and range %q is guarded only in %s", p.Name, at.HostAddress, r.Name, r.Network)
			}
			return
		}
		if r.Protocol != "" {
			sc.exposed = fmt.Sprintf("port %q is %s, and range %q guards %s only in %s", p.Name, p.Protocol, r.Name, open[0], r.Protocol)
			return
		}
	}
	sc.exposed = fmt.Sprintf("port %q has %s, which no range of node %s guards", p.Name, open[0], n.Name)
}

// ClaimStatus returns the status of a claim, as a query returned it.
func (s *State) ClaimStatus(c api.Claim, confirmed Confirmation) api.ClaimStatus {
	status := s.statusOfPorts(c, confirmed)
	if status.Reason == "" || len(c.Ports) == 1 {
		return status
	}
	differs := false
	for i, p := range c.Ports {
		alone := c
		alone.Ports = c.Ports[i : i+1]
		own := s.statusOfPorts(alone, confirmed)
		own.Port, differs = p.Name, differs || own.Reason != status.Reason
		status.Ports = append(status.Ports, own)
	}
	if !differs {
		status.Ports = nil
	}
	return status
}

// statusOfPorts returns the status of the ports that c lists, taken together.
func (s *State) statusOfPorts(c api.Claim, confirmed Confirmation) api.ClaimStatus {
	n, _ := s.Node(c.Node)
	e, withheld := s.ClaimEnforcement(c, confirmed), c.Withheld(n)
	var reasons []string
	if e.Reason != "" {
		reasons = append(reasons, e.Reason)
	}
	unpublished := withheld
	for _, p := range c.Ports {
		if unpublished == "" {
			unpublished = p.Withheld(n)
		}
	}
	if unpublished != "" && c.Service != "" {
		reasons = append(reasons, "not published: "+unpublished)
	}
	return api.ClaimStatus{Firewall: e.Firewall, Published: withheld == "" && c.Service != "", Reason: strings.Join(reasons, "; "), Cause: e.Cause, Conditions: e.Conditions}
}

// NodeEnforcement says whether a node's kernel has every change that bears on
// it, up to a revision, and guards the given ranges.
func (s *State) NodeEnforcement(name string, ranges []api.Range, upTo int64, confirmed Confirmation) api.Enforcement {
	n := s.registeredNode(name)
	if n == nil {
		return only(api.Condition{Firewall: api.Unguarded, Cause: api.CauseNoAgent, Reason: fmt.Sprintf("node %s is not registered", name)}, true)
	}
	// A removal leaves no record, so what was removed before the data was loaded counts from then.
	latest := max(n.ruled, n.described, s.rangesChanged, s.access.bansChanged, s.recovery.history.revision)
	// A live claim that is still being opened has its own status. One tenant's must not keep the whole node pending.
	closing := upTo > 0 && slices.ContainsFunc(confirmed.Queued, func(claim string) bool { return s.entry(claim) == nil })
	return s.enforcement(n, scope{ranges: ranges, revision: min(upTo, latest), queued: closing}, confirmed)
}

// HeldNumbers counts the numbers that a node's claims hold in its ranges, and outside them.
func (s *State) HeldNumbers(name string) (inRanges, outside int) {
	n := s.registeredNode(name)
	if n == nil || len(n.claims) == 0 {
		return 0, 0
	}
	ranged := s.heldInOther(n)
	var whole []api.Span // of ranges that take in every held number
	for _, r := range s.ranges {
		switch {
		case !r.AppliesTo(n.Labels) || r.IsOther():
		case r.Protocol == "":
			whole = append(whole, r.Ports...)
		default:
			for _, span := range r.Ports {
				for h := range n.holdingsIn(r.Protocol, span) {
					ranged.Add(api.Span{First: max(span.First, h.span().First), Last: min(span.Last, h.span().Last)})
				}
			}
		}
	}
	held, inWhole := alloc.Union{&n.held.TCP, &n.held.UDP}, api.MergeSpans(whole...)
	inRanges = held.Count(inWhole) + alloc.Union{ranged}.Count(allNumbers().Without(inWhole))
	return inRanges, held.Count(allNumbers()) - inRanges
}

// RulesChanged reports whether a node's claims changed, at this revision, in a
// way that bears on its rules.
func (s *State) RulesChanged(nodeName string, revision int64) bool {
	n := s.nodes[nodeName]
	return n != nil && n.ruled == revision
}

// ruledAt returns the revision since which a claim has asked the same of its
// node's rules. A renewal, or a change of labels or readiness, asks nothing new.
func ruledAt(old *entry, c api.Claim, revision int64) int64 {
	if old != nil {
		if was := old.claim(); was.UID == c.UID && slices.Equal(was.Targets(), c.Targets()) {
			return old.ruled
		}
	}
	return revision
}

// describesOtherwise reports whether a node's record changes in what its rules depend on.
func describesOtherwise(was, is api.Node) bool {
	return was.Address != is.Address || !maps.Equal(was.Labels, is.Labels) || !was.Status.KeepsSame(is.Status)
}
