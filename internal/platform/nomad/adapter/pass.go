package adapter

import (
	"context"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"

	nomadapi "github.com/hashicorp/nomad/api"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/discovery/traefik"
	"github.com/berth/berth/internal/platform/nomad"
	"github.com/berth/berth/internal/platform/reconcile"
)

// pass is one comparison of Nomad with Berth. What it cannot work out, it
// leaves as it is.
type pass struct {
	*Adapter
	regions []string
	// mark is the labels of the claims that this adapter keeps.
	mark   api.Labels
	ranges []api.Range
	nodes  *reconcile.Nodes
	// clients are Nomad's nodes, by ID.
	clients map[string]nodeStub
	// have holds the claims by allocation, and then by name.
	have map[string]map[string]api.Claim
	// unread holds the allocations that could not be fetched.
	unread map[string]bool
	// behind says why some allocation's claims could not be kept current.
	behind   error
	problems *reconcile.Problems[jobKey]
}

func (p *pass) read(ctx context.Context) (err error) {
	if p.regions, err = p.Nomad.regions(ctx); err != nil {
		return wrapNomadError(err)
	}
	region, err := p.ownRegion(p.regions)
	if err != nil {
		return wrapNomadError(err)
	}
	p.mark = api.Labels{clusterLabel: p.Cluster, regionLabel: region}
	if err := p.readBerth(ctx); err != nil {
		return err
	}
	if err := p.refreshAllocations(ctx); err != nil {
		return wrapNomadError(err)
	}
	clients, err := p.Nomad.nodes(ctx)
	p.clients = map[string]nodeStub{}
	for _, n := range clients {
		p.clients[n.ID] = n
	}
	return wrapNomadError(err)
}

func (p *pass) readBerth(ctx context.Context) error {
	claims, err := p.Berth.Claims(ctx, api.ClaimFilter{Search: nomad.NamePrefix})
	if err != nil {
		return err
	}
	p.have, p.unread = map[string]map[string]api.Claim{}, map[string]bool{}
	for _, c := range claims {
		if id := c.Labels[allocationLabel]; id != "" && c.Labels.Matches(p.mark) {
			if p.have[id] == nil {
				p.have[id] = map[string]api.Claim{}
			}
			p.have[id][c.Name] = c
		}
	}
	if p.nodes, err = reconcile.ListNodes(ctx, p.Berth, api.Labels{clusterLabel: p.Cluster}); err != nil {
		return err
	}
	// These come last, so that they include those with which a node has recovered.
	p.ranges, err = p.Berth.Ranges(ctx)
	return err
}

// keepClaims frees the numbers of ended allocations first, for their successors.
func (p *pass) keepClaims(ctx context.Context) error {
	err := reconcile.Each(ctx, maps.Keys(p.have), func(ctx context.Context, id string) error {
		if p.allocations[id] != nil || p.unread[id] {
			return nil
		}
		return p.release(ctx, p.have[id])
	})
	if err != nil {
		return err
	}
	var claimers []*claimer
	nodes := map[string]api.Node{}
	for _, a := range p.allocations {
		node, known := nodes[a.NodeID]
		if !known {
			if node, err = p.nodeOf(ctx, a); err != nil {
				p.problems.Retryf(a.Job.key(), "the claims of allocation %s stay as they are: %v", a.ID, err)
				continue
			}
			nodes[a.NodeID] = node
		}
		if p.awaitsRanges(a, node) {
			p.behind = fmt.Errorf("node %s has yet to recover from lost data, and its allocations' claims wait for that; see berth doctor", node.Name)
			continue
		}
		labels := a.Job.key().labels(p.Cluster)
		labels[regionLabel], labels[allocationLabel] = p.mark[regionLabel], a.ID
		c := newClaimer(a, node, labels)
		c.problems = slices.Clone(p.unreserved[a.Job.key()])
		claimers = append(claimers, c)
	}
	// A new allocation's ports are guarded before any catalog is waited for.
	// One that is told to stop is withdrawn last, so that a promoted canary has its router by then.
	var fresh, running, stopping []*claimer
	for _, c := range claimers {
		switch {
		case c.running():
			running = append(running, c)
		case c.DesiredStatus == nomadapi.AllocDesiredStatusStop && len(p.have[c.ID]) > 0:
			stopping = append(stopping, c)
		default:
			fresh = append(fresh, c)
		}
	}
	if err := reconcile.Each(ctx, slices.Values(fresh), p.keep); err != nil {
		return err
	}
	p.followsChecks, err = p.readRegistrations(ctx, running)
	if err != nil {
		return err
	}
	for _, stage := range [][]*claimer{running, stopping} {
		if err := reconcile.Each(ctx, slices.Values(stage), p.keep); err != nil {
			return err
		}
	}
	p.checkTwins(claimers)
	return p.nodes.Report(ctx, api.ManagedByNomad)
}

// checkAgents finds a client on which Nomad may place work whose ports would stay closed.
func (p *pass) checkAgents() error {
	for _, id := range slices.Sorted(maps.Keys(p.clients)) {
		client := p.clients[id]
		if client.Status != nomadapi.NodeStatusReady || client.SchedulingEligibility != nomadapi.NodeSchedulingEligible {
			continue
		}
		node := p.nodes.WithAgent(client.Name, client.addresses())
		// Status.Silent would not do: it is not set while most agents are away.
		down := func(c api.Condition) bool { return c.Cause == api.CauseSilent || c.Cause == api.CauseFailing }
		if slices.ContainsFunc(node.Status.Enforcement.Conditions, down) {
			return fmt.Errorf("the agent of node %s is down or failing, and opens no port; start it, or keep new work away: nomad node eligibility -disable %.8s", node.Name, id)
		}
	}
	return nil
}

// awaitsRanges reports whether the servers may lack a range that an allocation's ports are
// in. Claims worked out from the others would free its numbers, and open Nomad's own.
func (p *pass) awaitsRanges(a *allocation, node api.Node) bool {
	forwarded := func(c api.Claim) bool { return !c.Observed() }
	return len(node.Status.KeptRanges) > 0 || node.Status.Recovering && slices.ContainsFunc(slices.Collect(maps.Values(p.have[a.ID])), forwarded)
}

// checkTwins finds ports that share a number with Nomad's own host port of a
// forwarded one. Nomad counts each address apart, but a twin is limited at all.
func (p *pass) checkTwins(claimers []*claimer) {
	type slot struct {
		node   string
		number api.HostPort
	}
	twins := map[slot]string{}
	for _, c := range claimers {
		for _, port := range c.ports {
			if port.forwarded() {
				twins[slot{c.node.Name, port.TwinPort}] = port.Range
			}
		}
	}
	for _, c := range claimers {
		for _, port := range c.ports {
			if name, shared := twins[slot{c.node.Name, port.HostPort}]; shared {
				p.problems.Addf(c.Job.key(), "port %q is also limited to the sources of range %q, since a forwarded port has %d at another address of node %s; for a new number: nomad alloc stop %s",
					port.label, name, port.HostPort, c.node.Name, c.ID)
			}
		}
	}
}

// nodeOf finds or registers the node of an allocation's client.
func (p *pass) nodeOf(ctx context.Context, a *allocation) (api.Node, error) {
	client, known := p.clients[a.NodeID]
	if !known {
		// Nomad forgets a dead client before it forgets its allocations.
		for _, c := range p.have[a.ID] {
			return p.nodes.Find(ctx, c.Node, nil)
		}
	}
	name := nomad.Shorten(a.NodeName, api.MaxName-len(".12345678"))
	for _, other := range p.clients {
		if other.Name == a.NodeName && other.Address != client.Address && other.Status != nomadapi.NodeStatusDown {
			name = fmt.Sprintf("%s.%.8s", name, a.NodeID) // Nomad lets clients share a name
			break
		}
	}
	return p.nodes.Find(ctx, name, client.addresses())
}

// addresses returns those of the client's main interface, then the advertised
// one. Loopback tells no hosts apart, so it counts only if there is no other.
func (n nodeStub) addresses() []netip.Addr {
	var real, loopback []netip.Addr
	for _, network := range append(slices.Clone(n.NodeResources.Networks), network{IP: n.Address}) {
		switch a, err := netip.ParseAddr(network.IP); {
		case err != nil || a.IsUnspecified():
		case a.IsLoopback():
			loopback = append(loopback, a)
		default:
			real = append(real, a.Unmap())
		}
	}
	if len(real) == 0 {
		return loopback
	}
	return real
}

// keep writes the claims of one allocation, and releases those that it no longer needs.
func (p *pass) keep(ctx context.Context, c *claimer) error {
	key, have := c.Job.key(), p.have[c.ID]
	spare, granted := maps.Clone(have), map[string]api.Claim{}
	for _, w := range c.claims(p.ranges, have) {
		delete(spare, w.Name)
		var claim api.Claim
		var err error
		if !w.Observed() && c.node.Status.Recovering && have[w.Name].Name == "" {
			err = api.Errorf(api.CodeInvalid, "its ports wait until node %s has reported after a restore", c.node.Name)
		} else {
			claim, err = p.putUnlessTaken(ctx, c, have[w.Name], w.resolve(granted[w.sharesPortOf]))
		}
		if reconcile.Refused(err) && !w.Observed() {
			p.problems.Retryf(key, "Berth refused claim %s, so its ports stay closed to other hosts: %v", w.Name, err)
			w = w.shut()
			w.Labels[nomad.ProblemLabel] = fmt.Sprintf("its forwarded ports are shut: %.900v", err)
			delete(spare, w.Name)
			claim, err = p.put(ctx, have[w.Name], w.Claim)
		}
		switch {
		case reconcile.Refused(err):
			p.problems.Retryf(key, "Berth refused claim %s: %v", w.Name, err)
		case err != nil:
			return err
		default:
			granted[w.Name] = claim
			c.problems = append(c.problems, traefik.Check(claim)...)
		}
	}
	for _, text := range c.problems {
		p.problems.Addf(key, "group %q: %s", c.TaskGroup, text)
	}
	return p.release(ctx, spare)
}

func (p *pass) put(ctx context.Context, old, want api.Claim) (api.Claim, error) {
	want, err := want.Normalize()
	if err != nil {
		return want, err
	}
	return reconcile.Put(ctx, p.Berth, old, want)
}

// putUnlessTaken withdraws a claim if Berth forwards one of its numbers to
// another workload. Nomad knows nothing of those, and may give one to a static port.
func (p *pass) putUnlessTaken(ctx context.Context, c *claimer, old, want api.Claim) (api.Claim, error) {
	if !want.Observed() {
		return p.put(ctx, old, want)
	}
	if old.Name == "" { // only a stored claim says what it overlaps
		var err error
		if old, err = p.put(ctx, old, want); err != nil || len(old.Overlaps) == 0 {
			return old, err
		}
	}
	for _, name := range old.Overlaps {
		if strings.Contains(name, c.ID) {
			continue
		}
		other, err := p.Berth.Claim(ctx, name)
		if err != nil && !reconcile.Refused(err) {
			return old, err
		}
		if other.Forwarded() && !other.Observed() {
			c.addProblem("it is not published, since Berth forwards one of its host ports to claim %s; use host=NUMBER in place of static, which reserves the number", name)
			want.Ready, want.Labels[nomad.ProblemLabel] = new(false), c.problemLabel()
			p.problems.Retry()
			break
		}
	}
	return p.put(ctx, old, want)
}

// shut returns the claim that replaces a forwarded claim that was refused. It needs
// no number, and only closes Nomad's own host ports, which would otherwise be
// open to anyone.
func (w wantedClaim) shut() wantedClaim {
	c := api.Claim{Name: strings.TrimSuffix(w.Name, forwardedSuffix) + ".shut", Node: w.Node, ManagedBy: api.ManagedByNomad, Ready: new(false), Labels: maps.Clone(w.Labels)}
	maps.DeleteFunc(c.Labels, func(key, _ string) bool { return !strings.HasPrefix(key, "berth.nomad.") })
	for _, p := range w.Ports {
		c.Ports = append(c.Ports, api.Port{Name: p.Name, Policy: api.PolicyNone, TargetPort: p.TargetPort, TwinPort: p.TwinPort})
	}
	return wantedClaim{Claim: c}
}

// resolve gives a shared port the number that its holder was granted.
func (w wantedClaim) resolve(holder api.Claim) api.Claim {
	if w.sharesPortOf == "" {
		return w.Claim
	}
	if shared, ok := holder.Port(w.Ports[0].Name); ok {
		shared.Policy, shared.Range, shared.TwinPort = api.PolicyFixed, "", 0
		w.Ports[0], w.Ready = shared, holder.Ready
	} else {
		w.Ports, w.Ready = w.Ports[1:], new(false)
	}
	return w.Claim
}

func (p *pass) release(ctx context.Context, claims map[string]api.Claim) error {
	for _, c := range claims {
		if err := p.Berth.Release(ctx, c.Name, c.UID); reconcile.Refused(err) {
			p.problems.Addf(jobOf(c.Labels), "Berth refused to release claim %s: %v", c.Name, err)
		} else if err != nil {
			return err
		}
	}
	return nil
}
