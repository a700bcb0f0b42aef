package api

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"time"
)

// Node is a host. It needs no agent.
type Node struct {
	Name    string     `json:"name,omitempty"`
	Address netip.Addr `json:"address"`
	// SecondAddress is that of a dual-stack node in the other IP family. A claim
	// with a target address in that family is published there too, and a port of
	// that Family only there.
	SecondAddress netip.Addr `json:"secondAddress,omitzero"`
	// PublicAddress is where a node behind NAT is reached from outside.
	PublicAddress netip.Addr `json:"publicAddress,omitzero"`
	Labels        Labels     `json:"labels,omitempty"`
	// ForwardTo lists the networks into which a workload token may forward.
	ForwardTo []netip.Prefix `json:"forwardTo,omitempty"`
	// Status is set by the server, and ignored in a request.
	Status NodeStatus `json:"status,omitzero"`
}

// NodeStatus is what the cluster knows of a node's condition.
type NodeStatus struct {
	// Agent is true once an agent has sent a heartbeat.
	Agent bool `json:"agent,omitzero"`
	// Silent is true while the agent's heartbeats stay away. The node's claims
	// keep their ports, but are not published.
	Silent bool `json:"silent,omitzero"`
	// Draining nodes take no new claims, and their claims are not published.
	Draining bool `json:"draining,omitzero"`
	// Recovering nodes take no new claims: the servers may have lost data, and
	// nobody has reported yet what the node holds, or it has KeptRanges.
	Recovering bool `json:"recovering,omitzero"`
	// KeptRanges are guarded as the agent last knew them, until the servers'
	// ranges are no looser, or an admin gives them up.
	KeptRanges []KeptRange `json:"keptRanges,omitempty"`
	// GivenUp is when an admin last told the agent to drop its KeptRanges and KeptBans.
	GivenUp time.Time `json:"givenUp,omitzero"`
	// LastReport is the ID of the latest [Report] that was stored whole.
	LastReport string `json:"lastReport,omitempty"`
	// AgentIdentity is that of the node's one agent, once it has sent a [Join].
	AgentIdentity *AgentIdentity `json:"agentIdentity,omitzero"`
	AgentStatus

	// The fields below are not stored, and watches do not carry them.

	// LastHeard is when this server learned of the latest heartbeat.
	LastHeard time.Time `json:"lastHeard,omitzero"`
	// Lag is how long a change had waited for the agent at that heartbeat.
	Lag Duration `json:"lag,omitzero"`
	// InRanges and OutsideRanges count the numbers that its claims hold.
	InRanges      int `json:"inRanges,omitzero"`
	OutsideRanges int `json:"outsideRanges,omitzero"`
	// Enforcement says whether the kernel is known to guard all the node's ranges.
	Enforcement Enforcement `json:"enforcement,omitzero"`
}

// KeepsSame reports whether two statuses of a node agree on what it keeps. A change of that needs the agent's confirmation.
func (s NodeStatus) KeepsSame(o NodeStatus) bool {
	return len(s.KeptRanges) == len(o.KeptRanges) && s.GivenUp.Equal(o.GivenUp)
}

// AgentStatus is what an agent says of its node, in each [Heartbeat].
type AgentStatus struct {
	// Protocol is the agent's [ProtocolVersion]. Left out, it is 1.
	Protocol int `json:"protocol,omitzero"`
	// Firewall is true if the agent keeps kernel rules.
	Firewall bool `json:"firewall,omitzero"`
	// Strangers are numbers in ranges that unclaimed sockets listen on.
	// Dynamic ports skip them.
	Strangers PortSet `json:"strangers,omitzero"`
	// HeldBack names the ranges with a number that the agent has not closed,
	// because a program without a claim already listened there.
	HeldBack []string `json:"heldBack,omitempty"`
	// HeldBackPorts are those numbers, and the ones that the host's own machinery has.
	HeldBackPorts Spans `json:"heldBackPorts,omitzero"`
	// Notices are what else the agent has found.
	Notices []Notice `json:"notices,omitempty"`
	// Problem is why the agent cannot apply its rules, if it cannot.
	Problem string `json:"problem,omitempty"`
	// Bypass describes a data path that takes host ports ahead of the rules.
	// Doubt describes one that may, as far as the agent can tell.
	Bypass string `json:"bypass,omitempty"`
	Doubt  string `json:"doubt,omitempty"`
	// KeptBans names some bans that the servers have lost, and that the agent still enforces.
	KeptBans string `json:"keptBans,omitempty"`
	// ContainerProblem says why the claims of the host's containers are not kept current.
	ContainerProblem string `json:"containerProblem,omitempty"`
	// Stopped is set by the last heartbeat of an agent that ends in good order.
	Stopped bool `json:"stopped,omitzero"`
}

// Shortened returns the status within its limits. A node must not look dead
// because what it has to say is long.
func (s AgentStatus) Shortened() AgentStatus {
	for _, text := range []*string{&s.Problem, &s.Bypass, &s.Doubt, &s.KeptBans, &s.ContainerProblem} {
		*text = fmt.Sprintf("%.1000s", *text)
	}
	s.HeldBack, s.Notices = s.HeldBack[:min(len(s.HeldBack), MaxRanges)], slices.Clone(s.Notices[:min(len(s.Notices), MaxNotices)])
	for i, n := range s.Notices {
		s.Notices[i] = n.Shortened()
	}
	return s
}

// PortSet is a set of numbers in each protocol.
type PortSet struct {
	TCP Spans `json:"tcp,omitzero"`
	UDP Spans `json:"udp,omitzero"`
}

// Overlaps reports whether the sets share a number in some protocol.
func (s PortSet) Overlaps(o PortSet) bool {
	return len(s.TCP.Intersect(o.TCP))+len(s.UDP.Intersect(o.UDP)) > 0
}

// String gives the numbers with their protocols.
func (s PortSet) String() string {
	var parts []string
	if len(s.TCP) > 0 {
		parts = append(parts, s.TCP.String()+"/tcp")
	}
	if len(s.UDP) > 0 {
		parts = append(parts, s.UDP.String()+"/udp")
	}
	return strings.Join(parts, " and ")
}

// Normalize checks the node and returns it without its status.
func (n Node) Normalize() (Node, error) {
	if err := CheckName("node", n.Name); err != nil {
		return Node{}, within(err, "name", "")
	}
	n.Address, n.PublicAddress, n.Status = n.Address.Unmap(), n.PublicAddress.Unmap(), NodeStatus{}
	n.SecondAddress = n.SecondAddress.Unmap()
	if err := n.validate(); err != nil {
		return Node{}, within(err, "", fmt.Sprintf("node %q", n.Name))
	}
	return n, nil
}

func (n Node) validate() error {
	if !n.Address.IsValid() {
		return invalid("address", "address is missing; give the IP address at which proxies reach the node")
	}
	if err := checkAddress("address", n.Address); err != nil {
		return err
	}
	if n.SecondAddress.IsValid() {
		if n.SecondAddress.Is4() == n.Address.Is4() {
			return invalid("secondAddress", "secondAddress %s is of the same IP family as address %s; give one of the other", n.SecondAddress, n.Address)
		}
		if err := checkAddress("secondAddress", n.SecondAddress); err != nil {
			return err
		}
	}
	if n.PublicAddress.IsValid() {
		if err := checkAddress("publicAddress", n.PublicAddress); err != nil {
			return err
		}
	}
	if len(n.ForwardTo) > MaxSources {
		return invalid("forwardTo", "forwardTo has %d networks; the limit is %d", len(n.ForwardTo), MaxSources)
	}
	for i, p := range n.ForwardTo {
		if err := checkNetwork(p); err != nil {
			return within(err, fmt.Sprintf("forwardTo[%d]", i), "")
		}
	}
	return n.Labels.validate("labels")
}

// NodePorts is the state of a node's numbers. Those that it does not list,
// and on which no other program listens, are free.
type NodePorts struct {
	Held    []PortUse `json:"held"`
	Cooling []PortUse `json:"cooling"`
	// Reserved has the reservations, with their names in Claim.
	Reserved []PortUse `json:"reserved,omitempty"`
	// Blocks has the blocks of ranges with a BlockSize that no new port can get.
	Blocks []PortUse `json:"blocks,omitempty"`
}

// PortUse is a run of numbers and the claim that holds it, or last held it.
type PortUse struct {
	Ports    Spans    `json:"ports"`
	Protocol Protocol `json:"protocol"`
	Claim    string   `json:"claim"`
	Port     string   `json:"port"`
	// Range is that of a held port or a block.
	Range string `json:"range,omitempty"`
	// Until is the end of a cooldown.
	Until time.Time `json:"until,omitzero"`
}

// Usage says how full a range is. A number counts as used on a node when it
// is held there in a protocol and at an address of the range. A range with
// ports: other has no Size, and nothing Free.
type Usage struct {
	Range string `json:"range"`
	// Size is the range's numbers on one node, and Nodes how many nodes have it.
	Size  int `json:"size"`
	Nodes int `json:"nodes"`
	// Used and Free are sums over those nodes.
	Used int `json:"used"`
	Free int `json:"free"`
	// Fullest is the node with the most numbers used, and FullestUsed how many.
	Fullest     string `json:"fullest,omitempty"`
	FullestUsed int    `json:"fullestUsed"`
	// NotEnforced counts the nodes that are not known to guard the range, and
	// Reason is that of the first.
	NotEnforced int    `json:"notEnforced,omitzero"`
	Reason      string `json:"reason,omitempty"`
	// Unknown counts those among them whose agent is silent.
	Unknown int `json:"unknown,omitzero"`
}

// Has reports whether an address is one of those that the node has registered.
func (n Node) Has(address netip.Addr) bool {
	return address.IsValid() && (n.Address == address || n.SecondAddress == address || n.PublicAddress == address)
}
