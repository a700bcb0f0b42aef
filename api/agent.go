package api

import "net/netip"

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
