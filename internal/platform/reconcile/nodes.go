package reconcile

import (
	"context"
	"fmt"
	"net/netip"
	"slices"

	"github.com/berth/berth/api"
	"github.com/berth/berth/client"
)

// Nodes finds or registers the nodes of another system's hosts, during one pass.
type Nodes struct {
	berth *client.Client
	// mark is the labels of the nodes that this adapter registers.
	mark      api.Labels
	byName    map[string]api.Node
	byAddress map[netip.Addr]api.Node
	used      map[string]bool
}

// ListNodes reads Berth's nodes.
func ListNodes(ctx context.Context, berth *client.Client, mark api.Labels) (*Nodes, error) {
	all, err := berth.Nodes(ctx)
	n := &Nodes{berth: berth, mark: mark, byName: map[string]api.Node{}, byAddress: map[netip.Addr]api.Node{}, used: map[string]bool{}}
	for _, node := range all {
		n.byName[node.Name] = node
		// One that has an agent goes first, so that its firewall guards the workloads.
		if first, taken := n.byAddress[node.Address]; !taken || node.Status.Agent && !first.Status.Agent {
			n.byAddress[node.Address] = node
		}
	}
	return n, err
}

func (n *Nodes) ours(node api.Node) bool { return node.Labels.Matches(n.mark) && !node.Status.Agent }

// WithAgent returns the node that Find would, if that has an agent, and else a zero one.
func (n *Nodes) WithAgent(name string, addresses []netip.Addr) api.Node {
	for _, a := range addresses {
		if node := n.byAddress[a]; node.Status.Agent {
			return node
		}
	}
	if node := n.byName[name]; node.Status.Agent {
		return node
	}
	return api.Node{}
}

// Find returns the node of the host with this name and these addresses, of
// which there may be none. It never changes a node that somebody else registered.
func (n *Nodes) Find(ctx context.Context, name string, addresses []netip.Addr) (node api.Node, err error) {
	defer func() { n.used[node.Name] = true }()
	named, exists := n.byName[name]
	for _, a := range addresses {
		if node, ok := n.byAddress[a]; ok && (node.Status.Agent || !exists) {
			return node, nil
		}
	}
	switch {
	case exists && (len(addresses) == 0 || slices.Contains(addresses, named.Address) || !n.ours(named)):
		return named, nil
	case len(addresses) == 0:
		return api.Node{}, fmt.Errorf("host %q has no address", name)
	case !exists:
		named = api.Node{Name: name, Labels: n.mark}
	}
	named.Address = addresses[0]
	if named, err = n.berth.PutNode(ctx, named); err != nil {
		return api.Node{}, fmt.Errorf("registering its node: %w", err)
	}
	n.byName[name] = named
	return named, nil
}

// Report lets nodes take claims again after a restore, once the observed claims
// on them agree with their manager. A node that has an agent is left to that agent.
func (n *Nodes) Report(ctx context.Context, manager api.Manager) error {
	for name, node := range n.byName {
		if !node.Status.Recovering || node.Status.Agent || !n.used[name] && !n.ours(node) {
			continue
		}
		claims, err := n.berth.Claims(ctx, api.ClaimFilter{Node: name, ManagedBy: manager})
		if err == nil {
			_, err = n.berth.ReportHoldings(ctx, name, claims)
		}
		if err != nil {
			return fmt.Errorf("reporting node %s after a restore: %w", name, err)
		}
	}
	return nil
}
