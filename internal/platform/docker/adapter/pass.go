package adapter

import (
	"context"
	"fmt"
	"maps"
	"strings"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/discovery/traefik"
	"github.com/berth/berth/internal/platform/docker"
	"github.com/berth/berth/internal/platform/reconcile"
	"github.com/berth/berth/internal/ports"
)

// pass is one comparison of an engine's containers with the node's claims.
type pass struct {
	*Adapter
	sight
	ranges  ports.Ranges
	sources api.NamedSources
	// family is that of the node's address.
	family api.Family
	claims *reconcile.Claims
	// have and want are those of claims.
	have, want map[string]api.Claim
	// byContainer is have by the container's name.
	byContainer map[string][]api.Claim
	// others are the claims of the node's other engines.
	others map[string]api.Claim
	// problems are by container.
	problems *reconcile.Problems[string]
	refused  refusals
}

func (a *Adapter) newPass(ctx context.Context, seen sight) (*pass, error) {
	node, err := a.Berth.Node(ctx, a.Node)
	if err != nil {
		return nil, err
	}
	ranges, err := a.Berth.Ranges(ctx)
	if err != nil {
		return nil, err
	}
	p := &pass{Adapter: a, sight: seen, ranges: ports.RangesOn(node, ranges), family: api.FamilyOf(node.Address), problems: &reconcile.Problems[string]{}}
	ofContainer := func(c api.Claim) bool { return c.Labels[containerLabel] != "" }
	p.claims, err = reconcile.ListClaims(ctx, a.Berth, api.ClaimFilter{Node: a.Node, ManagedBy: api.ManagedByDocker}, ofContainer, p.noteRefusal)
	p.have, p.want, p.byContainer, p.others = p.claims.Have, p.claims.Want, map[string][]api.Claim{}, map[string]api.Claim{}
	for name, c := range p.have {
		if container := c.Labels[containerLabel]; a.host.owns(a.Engine.socket, c) {
			p.byContainer[container] = append(p.byContainer[container], c)
		} else {
			p.others[name] = c
			delete(p.have, name)
		}
	}
	return p, err
}

// add works out a container's claim. A wrong label for proxies costs it its place in
// discovery, and never its ports.
func (p *pass) add(container running) {
	claimed, problems := container.HostPorts(p.ranges, p.sources, p.family)
	for _, text := range problems.Others {
		p.problems.Addf(container.Name, "%s", text)
	}
	labels := api.Labels{containerLabel: container.Name, idLabel: container.id, engineLabel: p.Engine.socket}
	if container.OnHost() {
		labels[api.HostNetworkLabel] = "true"
	}
	if labelsAstray(container, p.containers) {
		problems.Labels = append(problems.Labels, docker.NoLabelsInMesh)
	}
	for _, text := range problems.Labels {
		// No event tells of a source or a range that would mend it.
		p.problems.Retryf(container.Name, "%s", text)
		labels[api.ContainerProblemLabel] = fmt.Sprintf("%.1000s", problems.Labels[0])
	}
	if len(claimed) == 0 {
		return
	}
	asked := api.Claim{
		Name: p.nameFor(container), Node: p.Node, ManagedBy: api.ManagedByDocker,
		Labels: labels, Ports: claimed, Ready: &container.ready,
	}
	bare, err := asked.Normalize()
	if err != nil {
		p.problems.Addf(container.Name, "it gets no claim: %v", err)
		p.refused = append(p.refused, refusal{container.Name, err, docker.Unguarded(claimed, asked.DockerPublishes(), p.ranges)})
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
	kept := map[string]bool{}
	for _, container := range p.containers {
		for _, c := range p.byContainer[container.Name] {
			kept[c.Name] = kept[c.Name] || madeFor(c, container) && p.want[c.Name].Name != ""
		}
	}
	renamed := func(c api.Claim) bool { return p.want[c.Name].Name == "" && runs[c.Labels[idLabel]] }
	ended := func(c api.Claim) bool {
		unknown := p.meshErr != nil && strings.HasPrefix(c.Labels[idLabel], meshID)
		return !kept[c.Name] && !renamed(c) && !unknown
	}
	if err := p.claims.Release(ctx, "its container has ended", ended); err != nil {
		return err
	}
	maps.DeleteFunc(p.have, func(_ string, c api.Claim) bool { return ended(c) })
	if err := p.claims.PutWanted(ctx, p.noteClashes); err != nil {
		return err
	}
	return p.claims.Release(ctx, "its container has another name", renamed)
}

func (p *pass) noteRefusal(c api.Claim, err error) {
	p.problems.Retryf(c.Labels[containerLabel], "Berth refused a change to claim %s: %v", c.Name, err)
	p.refused = append(p.refused, refusal{c.Labels[containerLabel], err, docker.Unguarded(p.want[c.Name].Ports, c.DockerPublishes(), p.ranges)})
}

func (p *pass) noteClashes(granted api.Claim) {
	var clashes []string
	for _, other := range granted.Overlaps {
		// Engines bind their ports, which keeps containers apart by address or IP family.
		if p.want[other].Name == "" && p.have[other].Name == "" && p.others[other].Name == "" {
			clashes = append(clashes, other)
		}
	}
	if len(clashes) > 0 {
		p.problems.Addf(granted.Labels[containerLabel], "clash: it has a host port that Berth has granted to %s, and gets that traffic; publish it in a range with managedBy: docker", strings.Join(clashes, ", "))
	}
}
