package marathon

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/berth/berth/api"
)

// place is the node of a Mesos agent.
type place struct {
	node string
	// other is the agent's address, if that is not the node's.
	other netip.Addr
	err   error
}

// nodes finds or registers the node of each task's host, once in each pass.
type nodes struct {
	*Adapter
	byName    map[string]api.Node
	byAddress map[netip.Addr]api.Node
	places    map[string]place
}

func (a *Adapter) listNodes(ctx context.Context) (*nodes, error) {
	all, err := a.Berth.Nodes(ctx)
	n := &nodes{Adapter: a, byName: map[string]api.Node{}, byAddress: map[netip.Addr]api.Node{}, places: map[string]place{}}
	for _, node := range all {
		n.byName[node.Name] = node
		// One that has an agent goes first, so that its firewall guards the tasks.
		if first, taken := n.byAddress[node.Address]; !taken || node.Status.Agent && !first.Status.Agent {
			n.byAddress[node.Address] = node
		}
	}
	return n, err
}

func (n *nodes) ours(node api.Node) bool {
	return node.Labels[clusterLabel] == n.Cluster && !node.Status.Agent
}

func (n *nodes) place(ctx context.Context, host string) place {
	p, known := n.places[host]
	if !known {
		p = n.find(ctx, host)
		n.places[host] = p
	}
	return p
}

// find never changes a node that somebody else registered.
func (n *nodes) find(ctx context.Context, host string) place {
	named, exists := n.byName[plainName(host)]
	addresses, err := n.resolve(ctx, host)
	if err != nil {
		if exists {
			return place{node: named.Name}
		}
		return place{err: err}
	}
	for _, a := range addresses {
		if node, ok := n.byAddress[a]; ok && (node.Status.Agent || !exists) {
			return place{node: node.Name}
		}
	}
	switch {
	case exists && slices.Contains(addresses, named.Address):
		return place{node: named.Name}
	case exists && !n.ours(named):
		return place{node: named.Name, other: addresses[0]}
	case !exists:
		named = api.Node{Name: plainName(host), Labels: api.Labels{clusterLabel: n.Cluster}}
	}
	named.Address = addresses[0]
	if _, err := n.Berth.PutNode(ctx, named); err != nil {
		return place{err: fmt.Errorf("registering its node: %w", err)}
	}
	return place{node: named.Name}
}

// lookup is a remembered answer about a host's name.
type lookup struct {
	addresses []netip.Addr
	err       error
	until     time.Time
}

// resolve returns a host's addresses, IPv4 first. It remembers answers for a
// while, or every event would cost a query for each agent.
func (a *Adapter) resolve(ctx context.Context, host string) ([]netip.Addr, error) {
	if address, err := netip.ParseAddr(host); err == nil {
		return []netip.Addr{address.Unmap()}, nil
	}
	if host == "" {
		return nil, errors.New("it has no host")
	}
	if l, ok := a.lookups[host]; ok {
		return l.addresses, l.err
	}
	ctx, cancel := context.WithTimeout(ctx, 5*time.Second)
	defer cancel()
	l := lookup{until: time.Now().Add(time.Minute)}
	if l.addresses, l.err = a.LookUp(ctx, host); l.err != nil {
		l.until = time.Now().Add(a.Poll)
	}
	for i, address := range l.addresses {
		l.addresses[i] = address.Unmap()
	}
	slices.SortFunc(l.addresses, netip.Addr.Compare)
	a.lookups[host] = l
	return l.addresses, l.err
}

// report lets nodes take claims again after a restore, once the claims on them
// agree with Marathon. A node that has an agent is left to that agent.
func (n *nodes) report(ctx context.Context) error {
	used := map[string]bool{}
	for _, p := range n.places {
		used[p.node] = true
	}
	for name, node := range n.byName {
		if !node.Status.Recovering || node.Status.Agent || !used[name] && !n.ours(node) {
			continue
		}
		claims, err := n.Berth.Claims(ctx, api.ClaimFilter{Node: name, ManagedBy: api.ManagedByMarathon})
		if err == nil {
			_, err = n.Berth.Report(ctx, name, api.Report{Claims: claims})
		}
		if err != nil {
			return fmt.Errorf("reporting node %s after a restore: %w", name, err)
		}
	}
	return nil
}
