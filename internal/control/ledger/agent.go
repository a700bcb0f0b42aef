package ledger

import (
	"cmp"
	"slices"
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
	if id == "" {
		// An agent that does not join is known only by its address.
		return contact.Running(n.Status) && n.Address != j.Node.Address
	}
	return id != j.Agent.ID && id != j.Succeeds && !n.Status.Silent && contact.Quiet < contact.Limit
}

// heard returns the record that a heartbeat leads to, and whether that differs.
// Current says that the data has all that the agent has seen.
func (n *node) heard(h api.Heartbeat, current bool) (nodeRecord, bool) {
	next, was := n.nodeRecord, n.Status
	same := was.Agent && !was.Silent && was.Firewall == h.Firewall && was.Problem == h.Problem &&
		was.Bypass == h.Bypass && was.Doubt == h.Doubt && was.KeptBans == h.KeptBans && was.Stopped == h.Stopped &&
		was.ContainerProblem == h.ContainerProblem && slices.Equal(was.HeldBack, h.HeldBack) && slices.EqualFunc(was.Notices, h.Notices, sameNotice) &&
		slices.Equal(was.HeldBackPorts, h.HeldBackPorts) && slices.Equal(was.Strangers.TCP, h.Strangers.TCP) && slices.Equal(was.Strangers.UDP, h.Strangers.UDP)
	status := &next.Status
	status.Agent, status.Silent = true, false
	status.Firewall, status.Problem, status.Strangers = h.Firewall, h.Problem, h.Strangers
	status.HeldBack, status.HeldBackPorts, status.Bypass, status.Doubt = h.HeldBack, h.HeldBackPorts, h.Bypass, h.Doubt
	status.Notices = h.Notices
	status.KeptBans, status.Stopped, status.ContainerProblem = h.KeptBans, h.Stopped, h.ContainerProblem
	if h.Agent == "" && status.AgentIdentity != nil {
		status.AgentIdentity, same = nil, false
	}
	if current && next.Unconfirmed && next.Receiving == "" {
		next.Unconfirmed, status.Recovering, same = false, false, false
	}
	return next, !same
}

func sameNotice(a, b api.Notice) bool {
	return a.Cause == b.Cause && a.Text == b.Text && slices.Equal(a.Ports.TCP, b.Ports.TCP) && slices.Equal(a.Ports.UDP, b.Ports.UDP)
}

// HeartbeatWrites reports whether a heartbeat needs a decision of [Batch.Heartbeat].
func (s *State) HeartbeatWrites(nodeName string, h api.Heartbeat, current bool) bool {
	n := s.registeredNode(nodeName)
	if n == nil || AgentID(n.Status) != h.Agent {
		return true
	}
	_, changed := n.heard(h, current)
	return changed
}

// Heartbeat decides what a heartbeat changes. It refuses that of a second agent.
func (b *Batch) Heartbeat(nodeName string, h api.Heartbeat, current bool, contact Contact) Decision {
	return b.changeNode(nodeName, func(n *node) (*nodeRecord, error) {
		if n == nil {
			return nil, UnknownNode(nodeName)
		}
		if id := AgentID(n.Status); id != "" && id != h.Agent && (h.Agent != "" || contact.Running(n.Status) && !n.Status.Stopped) {
			return nil, SecondAgent(n.Node)
		}
		next, _ := n.heard(h, current)
		return &next, nil
	})
}
