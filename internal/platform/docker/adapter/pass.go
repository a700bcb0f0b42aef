package adapter

import (
	"context"
	"crypto/sha256"
	"fmt"
	"maps"
	"strings"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/discovery/traefik"
	"github.com/berth/berth/internal/platform/docker"
	"github.com/berth/berth/internal/platform/reconcile"
	"github.com/berth/berth/internal/ports"
)

// containerLabel has the container's name, and marks the claims that an adapter keeps.
const containerLabel = "berth.docker.container"

// idLabel has the container's id, which outlasts a rename and tells it from another of its name.
const idLabel = "berth.docker.id"

// pass is one comparison of Docker's containers with the node's claims.
type pass struct {
	*Adapter
	ranges ports.Ranges
	// family is that of the node's address.
	family api.Family
	// have and want hold claims by name.
	have, want map[string]api.Claim
	// problems are by container.
	problems *reconcile.Problems[string]
	refused  refusals
}

func (a *Adapter) newPass(ctx context.Context) (*pass, error) {
	node, err := a.Berth.Node(ctx, a.Node)
	if err != nil {
		return nil, err
	}
	ranges, err := a.Berth.Ranges(ctx)
	if err != nil {
		return nil, err
	}
	claims, err := a.Berth.Claims(ctx, api.ClaimFilter{Node: a.Node, ManagedBy: api.ManagedByDocker})
	if err != nil {
		return nil, err
	}
	p := &pass{
		Adapter: a, ranges: ports.Ranges(ranges).On(node.Labels), family: api.FamilyOf(node.Address),
		have: map[string]api.Claim{}, want: map[string]api.Claim{}, problems: &reconcile.Problems[string]{},
	}
	for _, kept := range ports.Kept(node) { // they guard too
		kept.ManagedBy, kept.Ports = api.ManagedByDocker, p.ranges.Outside(kept.Ports)
		p.ranges = append(p.ranges, kept)
	}
	for _, c := range claims {
		if c.Labels[containerLabel] != "" {
			p.have[c.Name] = c
		}
	}
	return p, nil
}

// claimName ends in the node, since every host can have a container of one name.
// A token of one node can make no other.
func claimName(node, container string) string {
	name := "docker." + container + "." + node
	if len(name) > api.MaxName {
		return fmt.Sprintf("docker.%.8x.%s", sha256.Sum256([]byte(container)), node)
	}
	return name
}

// add works out a container's claim. A wrong label costs it its place in
// discovery, and never its ports.
func (p *pass) add(container running) {
	claimed, problems := container.HostPorts(p.ranges, p.family)
	for _, text := range problems {
		p.problems.Addf(container.Name, "%s", text)
	}
	if len(claimed) == 0 {
		return
	}
	bare, err := api.Claim{
		Name: claimName(p.Node, container.Name), Node: p.Node, ManagedBy: api.ManagedByDocker,
		Labels: api.Labels{containerLabel: container.Name, idLabel: container.id}, Ports: claimed, Ready: &container.ready,
	}.Normalize()
	if err != nil {
		p.problems.Addf(container.Name, "it gets no claim: %v", err)
		p.refused.add(refusal{container.Name, err, docker.Unguarded(claimed, p.ranges)})
		return
	}
	c := bare
	c.Service, c.Labels = container.ServiceName(), reconcile.ProxyLabels(container.Labels)
	maps.Copy(c.Labels, bare.Labels)
	if _, err := c.Normalize(); err != nil {
		p.problems.Addf(container.Name, "it is not published: %v; correct its labels, such as %s", err, docker.ServiceLabel)
		c = bare
	}
	for _, text := range traefik.Check(c) {
		p.problems.Addf(container.Name, "%s", text)
	}
	p.want[c.Name] = c
}

// apply releases first, since a new container may have the number of one that has
// ended. But a renamed container loses its old claim last, so that its ports stay open.
func (p *pass) apply(ctx context.Context) error {
	runs := map[string]bool{}
	for _, c := range p.want {
		runs[c.Labels[idLabel]] = true
	}
	ended, renamed := map[string]api.Claim{}, map[string]api.Claim{}
	for name, c := range p.have {
		id, now := c.Labels[idLabel], p.want[name]
		switch {
		case now.Name != "" && (id == "" || id == now.Labels[idLabel]):
		case now.Name == "" && runs[id]:
			renamed[name] = c
		default:
			ended[name] = c
			p.have[name] = api.Claim{}
		}
	}
	if err := p.each(ctx, ended, p.release("its container has ended")); err != nil {
		return err
	}
	if err := p.each(ctx, p.want, p.put); err != nil {
		return err
	}
	return p.each(ctx, renamed, p.release("its container has another name"))
}

func (p *pass) release(reason string) func(context.Context, api.Claim) error {
	return func(ctx context.Context, c api.Claim) error {
		return p.Berth.ReleaseBecause(ctx, c.Name, c.UID, reason)
	}
}

// each stops when the servers are away. A claim that they refuse is reported,
// and does not keep the others from being written.
func (p *pass) each(ctx context.Context, claims map[string]api.Claim, write func(context.Context, api.Claim) error) error {
	return reconcile.Each(ctx, maps.Values(claims), func(ctx context.Context, c api.Claim) error {
		err := write(ctx, c)
		if reconcile.Refused(err) {
			p.problems.Retryf(c.Labels[containerLabel], "Berth refused a change to claim %s: %v", c.Name, err)
			p.refused.add(refusal{c.Labels[containerLabel], err, docker.Unguarded(p.want[c.Name].Ports, p.ranges)})
			return nil
		}
		return err
	})
}

func (p *pass) put(ctx context.Context, c api.Claim) error {
	granted, err := reconcile.Put(ctx, p.Berth, p.have[c.Name], c)
	var clashes []string
	for _, other := range granted.Overlaps {
		// Docker keeps its own containers apart, by address or IP family.
		if p.want[other].Name == "" && p.have[other].Name == "" && !ports.IsFound(other) {
			clashes = append(clashes, other)
		}
	}
	if len(clashes) > 0 {
		p.problems.Addf(c.Labels[containerLabel], "clash: it has a host port that Berth has granted to %s, and gets that traffic; publish it in a range with managedBy: docker", strings.Join(clashes, ", "))
	}
	return err
}
