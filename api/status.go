package api

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"time"
)

// FirewallState says what is known of the kernel's rules. A range's sources
// are only an intention until an agent has confirmed them.
type FirewallState string

// The states.
const (
	// Enforced means that the node's agent has confirmed kernel rules that hold
	// the claim and its ranges' present sources.
	Enforced FirewallState = "enforced"
	// Pending means that the agent is alive, and has not confirmed that yet.
	Pending FirewallState = "pending"
	// Unguarded means that something is open beyond its range's sources.
	Unguarded FirewallState = "unguarded"
	// Unknown means that the agent is silent.
	Unknown FirewallState = "unknown"
)

// Cause is a code for why something is not plainly enforced. More may be added.
type Cause string

// The causes.
const (
	CauseNoAgent      Cause = "no_agent"
	CauseFirewallOff  Cause = "firewall_off"
	CauseNoRange      Cause = "port_in_no_range"
	CauseSilent       Cause = "agent_silent"
	CauseNotHeardYet  Cause = "agent_not_heard_yet"
	CauseFailing      Cause = "agent_failing"
	CauseBypass       Cause = "data_path_bypass"
	CauseHeldBack     Cause = "range_held_back"
	CauseKept         Cause = "range_kept"
	CauseUnconfirmed  Cause = "unconfirmed"
	CauseKeptBans     Cause = "bans_kept"
	CauseOldAgent     Cause = "agent_too_old"
	CauseNotPermitted Cause = "sources_not_permitted"
	CauseDoubt        Cause = "data_path_unknown"

	// These are only in a grant's status, and in a [Wait] for the clouds.

	CauseCloudBehind Cause = "cloud_behind"
	CauseCloudOnly   Cause = "cloud_only"

	// These come of an agent's [Notice].

	CauseMachinery      Cause = "machinery_in_range"
	CauseCutOff         Cause = "range_cuts_agent_off"
	CauseOpenedByHand   Cause = "opened_by_hand"
	CauseForwardStopped Cause = "forward_stopped"
	CausePodsUnseen     Cause = "pods_unseen"
	CauseLimitFull      Cause = "limit_full"
	CauseTableUnknown   Cause = "table_unknown"
	CauseKeptSources    Cause = "sources_kept"
	CauseKernelLacks    Cause = "kernel_lacks_feature"
	CauseOtherPortsLate Cause = "other_ports_close_late"
)

// Notice is something that an agent has found at some of its node's numbers.
type Notice struct {
	Cause Cause   `json:"cause"`
	Ports PortSet `json:"ports"`
	Text  string  `json:"text"`
}

// MaxNotices bounds those of a node, and MaxNoticeSpans the spans of one in a protocol.
const (
	MaxNotices     = 16
	MaxNoticeSpans = 256
)

// Shortened returns the notice within its limits. Too many spans become one that holds them all.
func (n Notice) Shortened() Notice {
	n.Cause, n.Text = Cause(fmt.Sprintf("%.*s", MaxShortName, n.Cause)), fmt.Sprintf("%.1000s", n.Text)
	for _, spans := range []*Spans{&n.Ports.TCP, &n.Ports.UDP} {
		if s := *spans; len(s) > MaxNoticeSpans {
			*spans = Spans{{s[0].First, s[len(s)-1].Last}}
		}
	}
	return n
}

// Condition is one reason why something is not plainly enforced.
type Condition struct {
	// Firewall is the state that it would lead to alone.
	Firewall FirewallState `json:"firewall"`
	Cause    Cause         `json:"cause"`
	Reason   string        `json:"reason"`
}

// Enforcement is the state of a node's rules, for some or all of its ranges.
type Enforcement struct {
	Firewall FirewallState `json:"firewall"`
	// Reason says in plain words why the state is not Enforced. With Enforced,
	// it says what the agent could not rule out, if anything.
	Reason string `json:"reason,omitempty"`
	// Cause is the code that goes with Reason.
	Cause Cause `json:"cause,omitempty"`
	// Settled is set if waiting will not make it Enforced: somebody has to act.
	Settled bool `json:"settled,omitzero"`
	// Conditions lists all that apply. The fields above are those of the first.
	Conditions []Condition `json:"conditions,omitempty"`
}

// KeptBans says that the node has bans which the servers have lost, or returns "".
func (e Enforcement) KeptBans() string {
	for _, c := range e.Conditions {
		if c.Cause == CauseKeptBans {
			return c.Reason
		}
	}
	return ""
}

// Caveat says what somebody who has made a change should know even if it is enforced, or returns "".
func (e Enforcement) Caveat() string {
	if e.Cause == CauseCloudOnly {
		return e.Reason
	}
	return e.KeptBans()
}

// GuardsClaims reports whether all claimed ports are guarded. They are also where
// numbers are held back, since that ends for a number which is claimed.
func (e Enforcement) GuardsClaims() bool {
	matters := func(c Condition) bool {
		return c.Firewall != Enforced && c.Cause != CauseHeldBack && c.Cause != CauseCutOff
	}
	return e.Firewall == Enforced || e.Settled && len(e.Conditions) > 0 && !slices.ContainsFunc(e.Conditions, matters)
}

// ClaimStatus is what the servers have seen of a claim.
type ClaimStatus struct {
	// Port is set in the status of one port.
	Port     string        `json:"port,omitempty"`
	Firewall FirewallState `json:"firewall"`
	// Published says whether proxies are told of the claim.
	Published bool `json:"published"`
	// Reason says why the claim is not enforced, and why one that has a service is not published.
	Reason string `json:"reason"`
	// Cause is the code for the first of those.
	Cause Cause `json:"cause,omitempty"`
	// Conditions is as in [Enforcement].
	Conditions []Condition `json:"conditions,omitempty"`
	// Ports has the status of each port by itself, in the claim's order. It is
	// left out where all are as the claim is.
	Ports []ClaimStatus `json:"ports,omitempty"`
}

// OfPort returns the status of the claim's port at an index.
func (s ClaimStatus) OfPort(index int) ClaimStatus {
	if index < len(s.Ports) {
		return s.Ports[index]
	}
	return s
}

// Withheld says why proxies are not told of a claim on this node. It returns
// "" if they are, provided that the claim has a service.
func (c Claim) Withheld(n Node) string {
	switch {
	case !n.Address.IsValid():
		return fmt.Sprintf("node %s is not registered", c.Node)
	case n.Status.Draining:
		return fmt.Sprintf("node %s is draining", c.Node)
	case n.Status.Silent:
		return fmt.Sprintf("node %s is marked silent", c.Node)
	case !c.IsReady():
		return "the claim is not ready"
	case len(c.Ports) > 0 && !slices.ContainsFunc(c.Ports, func(p Port) bool { return p.AddressOn(n).IsValid() }):
		return c.Ports[0].Withheld(n)
	}
	return ""
}

// Withheld says why proxies are not told of this one port on a registered node, or returns "".
func (p Port) Withheld(n Node) string {
	if p.AddressOn(n).IsValid() {
		return ""
	}
	return fmt.Sprintf("port %q answers only over %s, and node %s has no such address; give it one with --second-address", p.Name, p.Family, n.Name)
}

// Wait says which agents to wait for, until they have in the kernel all that
// was stored before the call. With no Claim and no Node, that is the agents of
// all nodes that have any of the Ranges.
type Wait struct {
	// Claim waits until the claim is Enforced.
	Claim string
	// Service waits for the nodes that have a claim of it.
	Service string
	// Port narrows either to one port.
	Port string
	// Node waits for one node, as after a release.
	Node string
	// Ranges narrows the wait to these ranges. Empty means all.
	Ranges []string
	// For is the longest to wait. Zero looks once.
	For Duration
	// UntilSettled does not wait for a node whose [Enforcement] is Settled.
	UntilSettled bool
	// Cloud also waits until the clouds' firewalls in front of those nodes have their ranges, and have lost what has ended.
	Cloud bool
	// Grant also waits until those firewalls have this grant, or have lost it if it is gone. It replaces Cloud.
	Grant string
}

// MaxCaveats bounds those of a [Waited].
const MaxCaveats = 20

// Waited is the outcome of a [Wait].
type Waited struct {
	// Nodes counts the nodes concerned.
	Nodes int `json:"nodes"`
	// Lagging lists those that have not confirmed, by name.
	Lagging []NodeEnforcement `json:"lagging"`
	// Caveats name up to MaxCaveats nodes that keep bans which the servers have lost. Such a ban beats any grant.
	// They also name those where only a cloud's firewall has the change.
	Caveats []string `json:"caveats,omitempty"`
}

// NodeEnforcement is the state of one node's rules.
type NodeEnforcement struct {
	Node string `json:"node"`
	Enforcement
}

// Err returns an error that names each lagging node and why, or nil if there is none.
func (w Waited) Err() error {
	if len(w.Lagging) == 0 {
		return nil
	}
	var text strings.Builder
	for _, n := range w.Lagging {
		fmt.Fprintf(&text, "\n  %s: %s: %s", n.Node, n.Firewall, n.Reason)
	}
	return fmt.Errorf("not enforced on %d of %d nodes:%s", len(w.Lagging), w.Nodes, &text)
}

// Warnings names the nodes that cannot enforce a change. It leaves out those that are only yet to confirm it.
func (w Waited) Warnings() (warnings []string) {
	const shown = 20
	for _, n := range w.Lagging {
		if n.Firewall != Pending || n.Settled {
			warnings = append(warnings, fmt.Sprintf("not enforced on %s (%s): %s", n.Node, n.Firewall, n.Reason))
		}
	}
	if more := len(warnings) - shown; more > 0 {
		return append(warnings[:shown], fmt.Sprintf("nor on %d more nodes; see berth nodes", more))
	}
	return warnings
}

// Question describes the first packet of a flow, for an [Explanation].
type Question struct {
	// Node is a node's name, or one of its registered addresses.
	Node     string
	Port     HostPort
	Protocol Protocol
	From     netip.Addr
	// To is the address that is called. Left out, it is the node's registered one.
	To netip.Addr
	// Interface is the one on which the packet arrives, if that is known.
	Interface string
}

// Explanation says who holds a port, and whether a source gets in and why.
type Explanation struct {
	Node     string     `json:"node"`
	Port     HostPort   `json:"port"`
	Protocol Protocol   `json:"protocol"`
	From     netip.Addr `json:"from"`
	// Allowed is what becomes of the packet: the rules' verdict, unless nothing
	// on the node applies the rules.
	Allowed bool    `json:"allowed"`
	Outcome Outcome `json:"outcome"`
	Why     string  `json:"why"`
	Verdict Verdict `json:"verdict"`
	// Status says whether the kernel is known to have those rules.
	Status  Enforcement `json:"status"`
	Range   *Range      `json:"range,omitempty"`
	Holders []Holder    `json:"holders"`
	// Grant or Ban is the one that decided, if any did.
	Grant *Grant `json:"grant,omitempty"`
	Ban   *Ban   `json:"ban,omitempty"`
	// Fix is the command that would let the source in, if a grant could.
	Fix string `json:"fix,omitempty"`
	// Caveats say why the kernel's rules may not be those that the servers want.
	Caveats []string `json:"caveats"`
}

// Verdict is what a node's rules are meant to do with a packet.
type Verdict struct {
	Allowed bool `json:"allowed"`
	// Reason is a code, such as "claimed" or "source_not_allowed".
	Reason string `json:"reason"`
	// Range is the range that decided, if one did.
	Range string `json:"range,omitempty"`
	// Claim and Port name the holder of the number, if it has one.
	Claim string `json:"claim,omitempty"`
	Port  string `json:"port,omitempty"`
	// Source is the allowed network that the packet's source lies in.
	Source netip.Prefix `json:"source,omitzero"`
	// SourceName is the named source that has that network, or the packet's interface.
	SourceName string `json:"sourceName,omitempty"`
	// Forward is where an allowed packet goes, unless it stays on the node.
	Forward netip.AddrPort `json:"forward,omitzero"`
}

// Holder is a port of a claim that has a number.
type Holder struct {
	Claim   string `json:"claim"`
	Port    string `json:"port"`
	Service string `json:"service,omitempty"`
	Owner   string `json:"owner"`
}

// MaxWaitStep is the longest that one request may wait. Package client asks again for longer.
const MaxWaitStep = Duration(10 * time.Second)
