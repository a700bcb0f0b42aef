package ledger

import (
	"bytes"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/ports"
)

// changeNode decides a change to a node's record. Edit gets nil for a node
// that is not registered, and returns nil to leave or make it so.
func (b *Batch) changeNode(name string, edit func(*node) (*nodeRecord, error)) Decision {
	if b.byKey[name] != nil {
		return Decision{Later: true}
	}
	p := b.part(name)
	if p == nil {
		return Decision{Later: true}
	}
	n := b.state.registeredNode(name)
	next, err := edit(n)
	if err != nil || n == nil && next == nil {
		return p.answer(Decision{Err: err})
	}
	d := Decision{Created: n == nil, Writes: true}
	if next == nil {
		p.delete(Key{KindNode, name})
	} else {
		d.Node = next.Node
		data := encode(next)
		if n != nil && bytes.Equal(data, encode(n.nodeRecord)) {
			return p.answer(Decision{Node: d.Node})
		}
		b.put(p, Key{KindNode, name}, data)
	}
	p.bump()
	p.sealed = true
	return p.answer(d)
}

// PutNode decides a request to register or replace a normalized node. It keeps
// the node's status. Force lets the node lose ranges that it guards.
func (b *Batch) PutNode(caller api.Token, spec api.Node, force bool) Decision {
	return b.changeNode(spec.Name, func(n *node) (*nodeRecord, error) {
		if n == nil {
			return &nodeRecord{Node: spec}, nil
		}
		next := n.nodeRecord
		next.Node, next.Status = spec, n.Status
		if err := b.state.keepsRanges(n, spec.Labels); err != nil || force {
			return &next, err
		}
		// An adapter copies another system's labels, where nobody can ask for force.
		return &next, b.state.keepsGuarding(n, spec.Labels, caller.Role == api.RoleAdapter)
	})
}

// keepsGuarding refuses labels that would take a range out of a node's firewall.
// With ifListening it does so only while a program listens in that range.
func (s *State) keepsGuarding(n *node, labels api.Labels, ifListening bool) error {
	for _, r := range sortedValues(s.ranges) {
		lost := n.Status.Firewall && r.AppliesTo(n.Labels) && !r.AppliesTo(labels)
		if lost && (!ifListening || len(n.unmanagedAmong(r.Protocols(), r.Ports)) > 0) {
			return api.Errorf(api.CodeRangeInUse, "with these labels node %s would lose range %q, which opens %s there to anyone; keep the labels %s, or if that is meant, set the new ones with: berth nodes add %s --force --address %s [--label KEY=VALUE]",
				n.Name, r.Name, r.Ports, r.Nodes.Text(), n.Name, n.Address).At("labels")
		}
	}
	return nil
}

// keepsRanges refuses labels that would take a range from under a node's claims.
func (s *State) keepsRanges(n *node, labels api.Labels) error {
	for _, r := range sortedValues(s.ranges) {
		if !r.AppliesTo(n.Labels) {
			continue
		}
		lost := r.Ports
		if r.AppliesTo(labels) {
			lost = s.leaving(r, labels).Without(s.leaving(r, n.Labels))
		}
		if claim, port, held := n.firstHolder(lost, func(_ api.Claim, p api.Port) bool { return ports.Has(r, p) }); held {
			return api.Errorf(api.CodeRangeInUse, "with these labels node %s would lose range %q (for %s), in which claim %q holds %d; release its claims first: berth claims --range %s --node %s",
				n.Name, r.Name, r.Nodes.Text(), claim, port, r.Name, n.Name).At("labels")
		}
	}
	return nil
}

// SetStatus decides a change to the stored part of a node's status.
func (b *Batch) SetStatus(name string, edit func(*api.NodeStatus)) Decision {
	return b.changeNode(name, func(n *node) (*nodeRecord, error) {
		if n == nil {
			return nil, UnknownNode(name)
		}
		next := n.nodeRecord
		edit(&next.Status)
		return &next, nil
	})
}

// RemoveNode decides the next step of a node's removal. While the node has
// claims it only drains, and the decision's Node is set. Force lets a node go
// that keeps ranges, which its agent then stops guarding.
func (b *Batch) RemoveNode(name string, force bool) Decision {
	return b.changeNode(name, func(n *node) (*nodeRecord, error) {
		switch {
		case n != nil && len(n.Status.KeptRanges) > 0 && !force:
			return nil, n.wouldOpenKept("removing", "berth nodes remove")
		case n == nil || len(n.claims) == 0:
			return nil, nil
		}
		next := n.nodeRecord
		next.Status.Draining = true
		return &next, nil
	})
}
