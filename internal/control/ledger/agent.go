package ledger

import (
	"bytes"
	"cmp"
	"time"

	"github.com/berth/berth/api"
)

// Contact is what a server knows of the heartbeats of a node's agent.
type Contact struct {
	// Heard is set if one has come since the server loaded the data.
	Heard bool
	// Quiet is the time since the last, or since the server could have heard one.
	Quiet time.Duration
	// Limit is the quiet after which another agent may take the node over.
	Limit time.Duration
}

// Running reports whether a node's agent must be taken to be running.
func (c Contact) Running(s api.NodeStatus) bool { return s.Agent && !s.Silent && c.Quiet < c.Limit }

// AgentID returns the ID of a node's agent, or "" if none has joined.
func AgentID(s api.NodeStatus) string {
	if s.AgentIdentity == nil {
		return ""
	}
	return s.AgentIdentity.ID
}

// SecondAgent is the refusal for an agent whose node has another.
func SecondAgent(n api.Node) error {
	host := "a host"
	if identity := n.Status.AgentIdentity; identity != nil && identity.Host != "" {
		host = "host " + identity.Host
	}
	return api.Errorf(api.CodeExists, "another agent is already running as node %s, on %s at %s; give this one a name of its own with --node, or stop the other first", n.Name, host, n.Address)
}

// Join decides a normalized request to become a node's agent. While it cannot
// yet tell whether the last agent has stopped, the decision's Node is empty.
func (b *Batch) Join(j api.Join, contact Contact) Decision {
	waiting := false
	d := b.changeNode(j.Node.Name, func(n *node) (*nodeRecord, error) {
		next := nodeRecord{Node: j.Node}
		if n == nil {
			next.Status = api.NodeStatus{AgentIdentity: &j.Agent}
			return &next, nil
		}
		if n.hasRivalOf(j, contact) {
			// Heartbeats take up to a second to pass between servers.
			if contact.Heard && contact.Quiet+2*time.Second < time.Duration(j.Waited) {
				return nil, SecondAgent(n.Node)
			}
			waiting = true
			return &n.nodeRecord, nil
		}
		next.recoveryRecord, next.Status = n.recoveryRecord, n.Status
		next.Status.AgentIdentity = &j.Agent
		return &next, cmp.Or(b.state.keepsRanges(n, j.Node.Labels), b.state.keepsGuarding(n, j.Node.Labels, false))
	})
	if waiting {
		d.Node = api.Node{}
	}
	return d
}

func (n *node) hasRivalOf(j api.Join, contact Contact) bool {
	id := AgentID(n.Status)
	return id != "" && id != j.Agent.ID && id != j.Succeeds && !n.Status.Silent && contact.Quiet < contact.Limit
}

// heard returns the record that a heartbeat leads to. Current says that the data
// has all that the agent has seen.
func (n *node) heard(h api.Heartbeat, current bool) nodeRecord {
	next := n.nodeRecord
	next.Status.Agent, next.Status.Silent, next.Status.AgentStatus = true, false, h.AgentStatus
	if !current {
		return next
	}
	// An agent that has yet to hear that its ranges were given up must not bring them back.
	if h.KeptRanges != nil && h.Revision >= n.described {
		next.Status.KeptRanges = h.KeptRanges
	}
	next.move(agentChecked)
	return next
}

// HeartbeatWrites reports whether a heartbeat needs a decision of [Batch.Heartbeat].
func (s *State) HeartbeatWrites(nodeName string, h api.Heartbeat, current bool) bool {
	n := s.registeredNode(nodeName)
	return n == nil || AgentID(n.Status) != h.Agent || !bytes.Equal(encode(n.heard(h, current)), encode(n.nodeRecord))
}

// Heartbeat decides what a heartbeat changes. It refuses that of an agent that has not joined.
func (b *Batch) Heartbeat(nodeName string, h api.Heartbeat, current bool) Decision {
	return b.changeNode(nodeName, func(n *node) (*nodeRecord, error) {
		switch {
		case n == nil:
			return nil, UnknownNode(nodeName)
		case n.Status.AgentIdentity == nil:
			return nil, api.Errorf(api.CodeNodeUnknown, "no agent has joined node %s yet", nodeName)
		case n.Status.AgentIdentity.ID != h.Agent:
			return nil, SecondAgent(n.Node)
		}
		return new(n.heard(h, current)), nil
	})
}
