package api

import (
	"net/netip"
	"time"
)

// Servers and agents send each other the number of their protocol in ProtocolHeader.
// An agent needs a server of its own protocol or a later one, so servers are upgraded first.
const (
	ProtocolHeader  = "Berth-Protocol"
	ProtocolVersion = 2
	// SourcesProtocol is the first whose agents know named sources, and all that came with them.
	SourcesProtocol = 2
	// OldestAgentProtocol is the lowest number that a server accepts.
	OldestAgentProtocol = 1
)

// AgentIdentity tells one run of an agent from every other, also from that of
// a cloned machine.
type AgentIdentity struct {
	// ID is chosen at random when the agent starts.
	ID string `json:"id"`
	// Host is the machine's host name, for messages.
	Host string `json:"host,omitempty"`
	// Process is the agent's own.
	Process Process `json:"process,omitzero"`
	// Network identifies the agent's network namespace within Process.Boot.
	Network string `json:"network,omitempty"`
	// Hardware is the MAC address of the interface that has the default route.
	Hardware string `json:"hardware,omitempty"`
	// ChosenAddress is set if the agent chose the node's address itself. For as long
	// as the node has that address, its agents keep it at that of the default route.
	ChosenAddress netip.Addr `json:"chosenAddress,omitzero"`
	// OtherBoots are boots of other machines that were this node before. Their
	// processes may still run, even if the machines look alike.
	OtherBoots []string `json:"otherBoots,omitempty"`
}

// MaxOtherBoots bounds [AgentIdentity.OtherBoots].
const MaxOtherBoots = 8

// Join asks to register a node and to become its one agent.
type Join struct {
	Node  Node          `json:"node"`
	Agent AgentIdentity `json:"agent"`
	// Succeeds is the ID of the node's last agent, if the caller knows that it has stopped.
	Succeeds string `json:"succeeds,omitempty"`
	// Waited is how long the caller has been asking. If the node's agent was
	// heard in that time, the answer is [CodeExists].
	Waited Duration `json:"waited,omitzero"`
}

// JoinReply says whether the caller is the node's agent.
type JoinReply struct {
	Joined bool `json:"joined"`
	// Reason says what a caller that has not joined is waiting for. It asks again.
	Reason string `json:"reason,omitempty"`
}

// Normalize checks the request, and returns it with its node normalized.
func (j Join) Normalize() (Join, error) {
	var err error
	if j.Node, err = j.Node.Normalize(); err != nil {
		return Join{}, within(err, "node", "")
	}
	a := j.Agent
	if err := CheckShortName("agent", a.ID); err != nil {
		return Join{}, within(err, "agent.id", "")
	}
	if len(a.OtherBoots) > MaxOtherBoots {
		return Join{}, invalid("agent.otherBoots", "there are %d boots; the limit is %d", len(a.OtherBoots), MaxOtherBoots)
	}
	for _, text := range append([]string{a.Host, a.Network, a.Hardware, a.Process.Boot, a.Process.Scope}, a.OtherBoots...) {
		if len(text) > MaxName {
			return Join{}, invalid("agent", "%.20q… has %d characters; the limit is %d", text, len(text), MaxName)
		}
	}
	return j, nil
}

// HeartbeatInterval is how often an agent sends a heartbeat, unless the
// server's reply asks for another interval.
const HeartbeatInterval = 5 * time.Second

// Heartbeat is an agent's sign of life. An agent also sends one at once when its status changes.
type Heartbeat struct {
	// Agent is the ID with which the agent joined.
	Agent string `json:"agent,omitempty"`
	// Position is that of the latest watch event that the agent has applied.
	// Without a Problem, the kernel has its rules.
	Position
	AgentStatus
	// KeptRanges are those that the agent has frozen. Nil leaves the stored list as it is.
	KeptRanges []KeptRange `json:"keptRanges,omitzero"`
	// Queued names up to MaxQueued claims whose latest change up to Revision is still on its way into the kernel.
	Queued []string `json:"queued,omitempty"`
	// Drops counts, by range, the packets that the node's rules have dropped.
	// The counts start again when the rules are rebuilt.
	Drops map[string]uint64 `json:"drops,omitempty"`
	// Unlimited counts likewise those that got past a range's limits, since it could count no more callers.
	Unlimited map[string]uint64 `json:"unlimited,omitempty"`
}

// MaxQueued bounds [Heartbeat.Queued]. A heartbeat with more confirms nothing.
const MaxQueued = 64

// HeartbeatReply tells an agent when the next heartbeat is due.
type HeartbeatReply struct {
	Interval Duration `json:"interval"`
	// ConfirmAfter is how soon the next may come to confirm a change. It grows
	// with the cluster. An agent that is asked to confirm does not wait for it.
	ConfirmAfter Duration `json:"confirmAfter,omitzero"`
}
