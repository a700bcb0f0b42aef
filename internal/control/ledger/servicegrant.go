package ledger

import (
	"cmp"
	"maps"
	"slices"
	"time"

	"github.com/berth/berth/api"
)

// A grant for a service is one record. The State works out which nodes have a
// claim that it covers, and only those nodes hear of it.

// serviceGrantsKey is rewritten with each grant for a service that counts against a quota.
func serviceGrantsKey() Key { return Key{KindMeta, "service-grants"} }

func (e *entry) tenant() string { return api.Tenant(e.account.owner, e.node.Name) }

// cover counts a claim that has come to a grant's service, or with -1 one that has gone.
func (a *access) cover(g *grant, e *entry, change int) {
	if !slices.Contains(g.Tenants, e.tenant()) {
		return
	}
	node := e.node.Name
	if g.nodes[node] += change; g.nodes[node] > 0 {
		fileGrant(a.byNode, node, g.Name, g)
		return
	}
	delete(g.nodes, node)
	fileGrant(a.byNode, node, g.Name, nil)
}

// coverAll is cover for each grant of the claim's service.
func (a *access) coverAll(e *entry, change int) {
	for _, g := range a.byService[e.service] {
		a.cover(g, e, change)
	}
}

// GrantNodes returns the nodes on which a grant has a claim.
func (s *State) GrantNodes(name string) []string {
	if g := s.access.grants[name]; g != nil {
		return slices.Sorted(maps.Keys(g.nodes))
	}
	return nil
}

// HasServiceGrants reports whether any grant is for a service.
func (s *State) HasServiceGrants() bool { return len(s.access.byService) > 0 }

// ServiceGrantsOn returns the names of a service's grants that cover a claim on a node.
func (s *State) ServiceGrantsOn(service, node string) (names []string) {
	for name, g := range s.access.byService[service] {
		if g.nodes[node] > 0 {
			names = append(names, name)
		}
	}
	return names
}

// GrantsOnlyFor returns the names of the grants for a service that cover a claim, and no other on its node.
func (s *State) GrantsOnlyFor(claim string) (names []string) {
	if e := s.entry(claim); e != nil {
		for name, g := range s.access.byService[e.service] {
			if g.nodes[e.node.Name] == 1 && slices.Contains(g.Tenants, e.tenant()) {
				names = append(names, name)
			}
		}
	}
	return names
}

// ServiceSamples returns the first claim of a service on each node that has a
// port of this name, or with "" any port. It has only those ports.
func (s *State) ServiceSamples(service, port string) map[string]api.Claim {
	return s.samples(service, func(c api.Claim) []api.Port {
		return slices.DeleteFunc(c.Ports, func(p api.Port) bool { return port != "" && !slices.Contains(p.Names(), port) })
	})
}

// GrantSamples returns the first claim on each node of which a grant opens ports in a range. It has only those ports.
func (s *State) GrantSamples(g api.Grant) map[string]api.Claim {
	opened := func(c api.Claim) []api.Port {
		return slices.DeleteFunc(g.Ports(c), func(p api.Port) bool { return p.Range == "" })
	}
	samples := s.samples(g.Service, opened)
	if c, live := s.Claim(g.Claim); live {
		if c.Ports = opened(c); len(c.Ports) > 0 {
			samples[c.Node] = c
		}
	}
	return samples
}

func (s *State) samples(service string, ports func(api.Claim) []api.Port) map[string]api.Claim {
	samples := map[string]api.Claim{}
	for e := range s.services[service] {
		if have, found := samples[e.node.Name]; found && have.Name < e.name {
			continue
		}
		c := s.describe(e)
		if c.Ports = ports(c); len(c.Ports) > 0 {
			samples[c.Node] = c
		}
	}
	return samples
}

// planServiceGrant ties a grant to the service's present tenants, and to the ranges that the caller may open.
func (s *State) planServiceGrant(caller api.Token, g api.Grant, now time.Time) (Step, api.Grant) {
	caller, err := limitedTo(caller, g.Service, "service")
	if err != nil {
		return Step{Err: err}, g
	}
	tenants := map[string]bool{}
	for e := range s.services[g.Service] {
		tenants[e.tenant()] = true
	}
	g.Node, g.Tenants = "", slices.Sorted(maps.Keys(tenants))
	var txn Txn
	if caller.Role != api.RoleAdmin {
		for _, r := range s.Ranges() {
			if permitRange(caller, g, r, g.Port) == nil {
				g.Ranges = append(g.Ranges, r.Name)
			}
		}
		// Its other grants for the service are counted, so none may be made meanwhile.
		txn.Conditions = append(txn.Conditions, s.MetaCondition(serviceGrantsKey()))
		txn.put(serviceGrantsKey(), nil)
	}
	if err := cmp.Or(s.checkServiceGrant(caller, g), permitSources(caller, g, s.access.byService[g.Service], now)); err != nil {
		return Step{Err: err}, g
	}
	return Step{Txn: txn}, g
}

// checkServiceGrant refuses one that would open nothing now, with the reason of the service's first claim.
func (s *State) checkServiceGrant(caller api.Token, g api.Grant) error {
	var first string
	refusal := error(api.Errorf(api.CodeNotFound, "service %q has no claim, so there is no telling whose it is; list the services with: berth services", g.Service).At("service"))
	anywhere := g
	anywhere.Ranges = nil
	for e := range s.services[g.Service] {
		c := s.describe(e)
		err := checkGrant(g, c)
		if err == nil && (caller.Role == api.RoleAdmin || len(g.Ranges) > 0) {
			return nil
		}
		if first == "" || c.Name < first {
			first, refusal = c.Name, cmp.Or(checkGrant(anywhere, c), s.permitPorts(caller, anywhere, c), err, refusal)
		}
	}
	return refusal
}

// EndGrantsOf returns a step that removes some of an owner's grants.
func (s *State) EndGrantsOf(owner string) (step Step) {
	for name, g := range s.access.grants {
		if g.Owner == owner && len(step.Writes) < maxPartOps {
			step.require(Key{KindGrant, name}, g.revision)
			step.delete(Key{KindGrant, name})
		}
	}
	return step
}
