package adapter

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/discovery/traefik"
	"github.com/berth/berth/internal/platform/marathon"
	"github.com/berth/berth/internal/platform/reconcile"
)

// pass is one comparison of Marathon's tasks with Berth's claims. What it
// cannot work out, it leaves as it is.
type pass struct {
	*Adapter
	nodes    *reconcile.Nodes
	agents   map[string]agentNode
	claims   *reconcile.Claims
	versions map[versionKey]versionResult
	// problems are by app.
	problems *reconcile.Problems[string]
}

type versionKey struct{ app, version string }

type versionResult struct {
	definition
	err error
}

func (a *Adapter) newPass(ctx context.Context) (p *pass, err error) {
	p = &pass{Adapter: a, versions: map[versionKey]versionResult{}, problems: &reconcile.Problems[string]{}, agents: map[string]agentNode{}}
	ours := func(c api.Claim) bool { return c.Labels[clusterLabel] == a.Cluster }
	if p.claims, err = reconcile.ListClaims(ctx, a.Berth, api.ClaimFilter{ManagedBy: api.ManagedByMarathon}, ours, p.noteRefusal); err != nil {
		return nil, err
	}
	p.nodes, err = reconcile.ListNodes(ctx, a.Berth, api.Labels{clusterLabel: a.Cluster})
	return p, err
}

func (p *pass) addApp(ctx context.Context, a app) {
	if a.unreadable == nil && !a.listsTasks() {
		a.unreadable = errors.New("Marathon's answer leaves out its tasks") //nolint:staticcheck // Marathon is a name
	}
	if a.unreadable != nil {
		p.problems.Addf(a.ID, "its backends stay as they are: %v", a.unreadable)
		for name, c := range p.claims.Have {
			if c.Labels[appLabel] == a.ID {
				p.claims.Want[name] = c
				p.problems.Retry()
			}
		}
		return
	}
	// Readiness results come without events.
	if len(a.Deployments) > 0 {
		p.problems.Retry()
	}
	for _, t := range a.Tasks {
		if !t.ended() {
			p.addTask(ctx, a, t)
		}
	}
}

func (p *pass) addTask(ctx context.Context, a app, t task) {
	name := plainName(t.ID)
	old, known := p.claims.Have[name]
	d, err := p.definitionOf(ctx, a, t)
	if errors.Is(err, errNotFound) && !known && fits(a.definition, t) {
		p.problems.Addf(a.ID, "Marathon has forgotten version %s, so its tasks' ports are read by the present definition", t.Version)
		err = nil
	}
	c := old
	if err == nil {
		c, err = p.claimOf(ctx, d, t)
	}
	if err != nil {
		if t.running() || !errors.Is(err, errNoPortsYet) {
			p.problems.Addf(a.ID, "task %s keeps the backends that it has, if any: %v", t.ID, err)
		}
		c = old
		p.problems.Retry()
	}
	if len(c.Ports) > 0 {
		c.Ready = new(a.ready(t, d, history{known, known && old.IsReady()}, time.Now()))
		p.claims.Want[name] = c
	}
}

// fits reports whether a task has as many host ports as the definition declares.
func fits(d definition, t task) bool {
	return len(t.Ports) == len(slices.DeleteFunc(d.Declared(), func(p marathon.Declared) bool { return p.Slot < 0 }))
}

// definitionOf returns what a task was started from, or else the present
// definition and an error. In a rolling update the ports of the two may differ.
func (p *pass) definitionOf(ctx context.Context, a app, t task) (definition, error) {
	if !a.outdated(t) {
		return a.definition, nil
	}
	key := versionKey{a.ID, t.Version}
	v, ok := p.versions[key]
	if !ok {
		if v, ok = p.knownVersions[key]; !ok || v.err != nil {
			v.definition, v.err = p.Masters.version(ctx, a.ID, t.Version)
		}
		p.versions[key] = v
	}
	if v.err != nil {
		return a.definition, fmt.Errorf("reading version %s: %w", t.Version, v.err)
	}
	return v.definition, nil
}

// claimOf returns a claim without ports for a task that has none.
func (p *pass) claimOf(ctx context.Context, d definition, t task) (c api.Claim, err error) {
	c = api.Claim{Name: plainName(t.ID), Service: marathon.ServiceName(d.ID), ManagedBy: api.ManagedByMarathon, Labels: p.claimLabels(d)}
	if c.Ports, err = taskPorts(d, c.Labels, t); err != nil || len(c.Ports) == 0 {
		return c, err
	}
	if c.TargetAddress, err = ownAddress(t, c.Labels, c.Ports); err != nil {
		return c, err
	}
	at := p.nodeOf(ctx, t.Host)
	c.Node = at.node
	if at.err != nil {
		return c, at.err
	}
	for i := range c.Ports {
		if c.Ports[i].HostPort != 0 {
			c.Ports[i].HostAddress = at.other
		}
	}
	for _, text := range traefik.Check(c) {
		p.problems.Addf(d.ID, "%s", text)
	}
	return c.Normalize()
}

// apply adds before it takes away, so that a service that moves is never empty.
func (p *pass) apply(ctx context.Context) error {
	if err := p.claims.PutWanted(ctx, nil); err != nil {
		return err
	}
	return p.claims.Release(ctx, "", func(c api.Claim) bool { return p.claims.Want[c.Name].Name == "" })
}

func (p *pass) noteRefusal(c api.Claim, err error) {
	p.problems.Addf(c.Labels[appLabel], "Berth refused a change to task %s: %v", c.Name, err)
}
