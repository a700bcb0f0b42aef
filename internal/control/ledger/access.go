package ledger

import (
	"cmp"
	"maps"
	"slices"
	"time"

	"github.com/berth/berth/api"
)

// access is the part of the State that holds grants and bans.
type access struct {
	grants map[string]*grant
	// These find the grants by their claim's name or their service, and by the nodes of their claims.
	byClaim, byService, byNode map[string]grantSet
	bans                       map[string]versioned[api.Ban]
	index                      banIndex
	// bansChanged is the revision of the latest change to any ban, or to who a named source has.
	bansChanged int64
	// openingsChanged is that of the latest change to any grant, or to the networks of a named source.
	openingsChanged int64
}

type grant struct {
	api.Grant
	revision int64
	// orphan is set while no live claim has the grant's uid.
	orphan bool
	// nodes counts the claims that it covers on each node.
	nodes map[string]int
}

type grantSet map[string]*grant

func newAccess() access {
	return access{grants: grantSet{}, byClaim: map[string]grantSet{}, byService: map[string]grantSet{}, byNode: map[string]grantSet{}, bans: map[string]versioned[api.Ban]{}, index: newBanIndex()}
}

func (g *grant) ended(now time.Time) bool { return g.orphan || !g.Ends().After(now) }

func banEnded(b api.Ban, now time.Time) bool { return !b.Expires.IsZero() && !b.Expires.After(now) }

func (s *State) applyGrant(r Record) error {
	next, err := decodeOrZero[api.Grant](r)
	if err != nil {
		return err
	}
	a := &s.access
	a.openingsChanged = max(a.openingsChanged, r.Revision)
	if old := a.grants[r.Name]; old != nil {
		delete(a.grants, r.Name)
		fileGrant(a.byClaim, old.Claim, r.Name, nil)
		fileGrant(a.byService, old.Service, r.Name, nil)
		for node := range old.nodes {
			fileGrant(a.byNode, node, r.Name, nil)
			s.noteGranted(node, r.Revision)
		}
	}
	if r.Deleted {
		return nil
	}
	g := &grant{Grant: next, revision: r.Revision, nodes: map[string]int{}}
	if a.grants[r.Name] = g; g.Service != "" {
		fileGrant(a.byService, g.Service, r.Name, g)
		for e := range s.services[g.Service] {
			a.cover(g, e, 1)
		}
	} else {
		e := s.entry(g.Claim)
		g.orphan, g.nodes[g.Node] = e == nil || e.claim().UID != g.UID, 1
		fileGrant(a.byClaim, g.Claim, r.Name, g)
		fileGrant(a.byNode, g.Node, r.Name, g)
	}
	for node := range g.nodes {
		s.noteGranted(node, r.Revision)
	}
	return nil
}

// fileGrant puts a grant in an index, or for nil takes it out.
func fileGrant(index map[string]grantSet, key, name string, g *grant) {
	if index[key] == nil {
		index[key] = grantSet{}
	}
	index[key][name] = g
	if g == nil {
		delete(index[key], name)
	}
	if len(index[key]) == 0 {
		delete(index, key)
	}
}

func (s *State) noteGranted(nodeName string, revision int64) {
	n := s.nodeOrPlaceholder(nodeName)
	n.granted, n.ruled = max(n.granted, revision), max(n.ruled, revision)
}

// claimIsNow tells a name's grants which uid has the name, or with "" that none has.
func (a *access) claimIsNow(name, uid string) {
	for _, g := range a.byClaim[name] {
		g.orphan = g.UID != uid
	}
}

func (s *State) applyBan(r Record) error {
	b, err := decodeOrZero[api.Ban](r)
	s.access.index.replace(s.access.bans[r.Name].value, b)
	s.access.bans[r.Name], s.access.bansChanged = versioned[api.Ban]{b, r.Revision}, max(s.access.bansChanged, r.Revision)
	if r.Deleted {
		delete(s.access.bans, r.Name)
	}
	return err
}

// Grant returns a stored grant, even one that has ended.
func (s *State) Grant(name string) (api.Grant, bool) {
	if g := s.access.grants[name]; g != nil {
		return g.Grant, true
	}
	return api.Grant{}, false
}

// Grants returns those in force, by name. A claim or a node narrows them.
func (s *State) Grants(claim, node string, now time.Time) []api.Grant {
	set := s.access.grants
	if claim != "" {
		set = s.grantsOn(claim)
	} else if node != "" {
		set = s.access.byNode[node]
	}
	list := []api.Grant{}
	for _, g := range sortedValues(set) {
		if !g.ended(now) && (node == "" || g.nodes[node] > 0) {
			list = append(list, g.Grant)
		}
	}
	return list
}

// grantsOn returns the grants for a claim, and those for its service that cover it.
func (s *State) grantsOn(claim string) grantSet {
	set := grantSet{}
	maps.Copy(set, s.access.byClaim[claim])
	if e := s.entry(claim); e != nil {
		for name, g := range s.access.byService[e.service] {
			if slices.Contains(g.Tenants, e.tenant()) {
				set[name] = g
			}
		}
	}
	return set
}

// Bans returns those in force, by name.
func (s *State) Bans(now time.Time) []api.Ban {
	list := []api.Ban{}
	for _, b := range sortedValues(s.access.bans) {
		if !banEnded(b.value, now) {
			list = append(list, b.value)
		}
	}
	return list
}

// PutGrant decides a request for a normalized grant. A repeat is checked like a new one.
func (s *State) PutGrant(caller api.Token, g api.Grant, now time.Time) (Step, api.Grant) {
	g.Owner, g.Created, g.Expires = caller.Name, now.UTC(), now.UTC().Add(time.Duration(g.For))
	plan := s.planClaimGrant
	if g.Service != "" {
		plan = s.planServiceGrant
	}
	step, g := plan(caller, g, now)
	old := cmp.Or(s.access.grants[g.Name], &grant{orphan: true})
	if !old.ended(now) {
		step.Err = cmp.Or(mayChange(caller, "grant", g.Name, old.Owner), step.Err)
	}
	if err := cmp.Or(step.Err, s.requireCaller(&step.Txn, caller)); err != nil {
		return Step{Err: err}, g
	}
	step.require(Key{KindGrant, g.Name}, old.revision)
	step.require(configKey(), s.config.revision)
	step.put(Key{KindGrant, g.Name}, encode(g))
	return step, g
}

// planClaimGrant ties a grant to the claim that has the name now.
func (s *State) planClaimGrant(caller api.Token, g api.Grant, now time.Time) (Step, api.Grant) {
	e := s.entry(g.Claim)
	if e == nil {
		return Step{Err: cmp.Or(s.AwaitsAgent(g.Claim), error(api.Errorf(api.CodeNotFound, "there is no claim %q; list them with: berth claims", g.Claim).At("claim")))}, g
	}
	c := s.describe(e)
	g.UID, g.Node = cmp.Or(g.UID, c.UID), c.Node
	caller, err := limitedTo(caller, c.Service, "claim")
	if err = cmp.Or(err, checkGrant(g, c), s.permitPorts(caller, g, c), permitSources(caller, g, s.access.byClaim[c.Name], now)); err != nil {
		return Step{Err: err}, g
	}
	var txn Txn
	txn.require(Key{KindClaim, c.Name}, e.revision)
	if caller.Role != api.RoleAdmin {
		// Its other grants on the claim have been counted, so none may be made meanwhile.
		s.requireNode(&txn, c.Node)
		txn.put(Key{KindNodeVersion, c.Node}, nil)
	}
	return Step{Txn: txn}, g
}

// checkGrant refuses one that would not open what it names.
func checkGrant(g api.Grant, c api.Claim) error {
	named, found := c.Port(g.Port)
	ports := g.Ports(c)
	switch {
	case !g.Covers(c):
		return api.Errorf(api.CodeClaimConflict, "claim %q with uid %.60s has been released, and the name is now another claim's", c.Name, g.UID).At("uid")
	case g.Port != "" && !found:
		var names []string
		for _, p := range c.Ports {
			names = append(names, p.Name)
		}
		return api.Errorf(api.CodeInvalid, "claim %q has no port %q; it has %.200v", c.Name, g.Port, names).At("port")
	case found && c.Shut(named):
		return api.Errorf(api.CodeInvalid, "port %q of claim %q is behind its sidecar, which no grant goes round; claim it with expose=true", g.Port, c.Name).At("port")
	case !slices.ContainsFunc(ports, func(p api.Port) bool { return p.Range != "" && !p.HostAddress.IsLoopback() }):
		return api.Errorf(api.CodeInvalid, "there is nothing to open: no such port of claim %q is in a range, at an address that other hosts reach", c.Name).At("port")
	case g.KeepOpen > 0 && !slices.ContainsFunc(ports, func(p api.Port) bool { return p.Protocol != api.UDP }):
		return api.Errorf(api.CodeInvalid, "only TCP connections can be kept open, and no such port of claim %q has TCP", c.Name).At("keepOpen")
	}
	return nil
}

// limitedTo returns the caller with only the ranges in which it may open a service.
func limitedTo(caller api.Token, service, field string) (api.Token, error) {
	limited, allowed := caller.Within(service)
	if !allowed {
		return caller, forbid(caller, "is limited to the services %v", caller.GrantServices()).At(field)
	}
	return limited, nil
}

// permitPorts holds a token of role access to what the ranges allow it.
func (s *State) permitPorts(caller api.Token, g api.Grant, c api.Claim) error {
	for _, p := range g.Ports(c) {
		// An observed block may reach into several ranges.
		for _, r := range s.rangesAround(s.nodes[c.Node], c.DockerPublishes(), p) {
			if err := permitRange(caller, g, r, p.Name); err != nil {
				return err
			}
		}
	}
	return nil
}

func permitRange(caller api.Token, g api.Grant, r api.Range, port string) error {
	switch {
	case caller.Role == api.RoleAdmin:
	case !caller.AllowsRange(r.Name):
		return forbid(caller, "is limited to the ranges %v, and port %q is in range %q; name another port", caller.Ranges, port, r.Name).At("port")
	case r.Grantable == 0:
		return forbid(caller, "may not open port %q, since range %q is not grantable; name another port, or ask an admin", port, r.Name).At("port")
	case g.For > r.Grantable:
		return forbid(caller, "may open a port of range %q for at most %s", r.Name, r.Grantable).At("for")
	case g.For+g.KeepOpen > r.Grantable:
		return forbid(caller, "may open a port of range %q for at most %s, with the time that connections are kept open", r.Name, r.Grantable).At("keepOpen")
	}
	return nil
}

// permitSources limits whom a token of role access lets in. Others are the grants for the same claim or service.
func permitSources(caller api.Token, g api.Grant, others grantSet, now time.Time) error {
	if caller.Role == api.RoleAdmin {
		return nil
	}
	networks := api.Networks(g.From)
	for _, p := range networks {
		if p.Addr().Is4() && p.Bits() < api.WidestGrant4 || p.Addr().Is6() && p.Bits() < api.WidestGrant6 {
			return forbid(caller, "may grant to no network wider than /%d, or /%d in IPv6, and %s is", api.WidestGrant4, api.WidestGrant6, p).At("from")
		}
	}
	open := len(networks)
	for _, other := range others {
		if other.Owner == caller.Name && other.Name != g.Name && !other.ended(now) {
			open += len(other.From)
		}
	}
	if open > api.MaxGrantSources {
		return api.Errorf(api.CodeQuotaExceeded, "token %q may have %d networks granted on one claim or service; remove some of those for %s: berth grants", caller.Name, api.MaxGrantSources, g.Subject())
	}
	return nil
}

// RemoveGrant decides a request to end a grant.
func (s *State) RemoveGrant(caller api.Token, name string) (step Step) {
	g := s.access.grants[name]
	if g == nil {
		return step
	}
	if step.Err = mayChange(caller, "grant", name, g.Owner); step.Err == nil {
		step.require(Key{KindGrant, name}, g.revision)
		step.delete(Key{KindGrant, name})
	}
	return step
}

// PutBan decides a request for a normalized ban.
func (s *State) PutBan(caller api.Token, b api.Ban, now time.Time) (step Step, stored api.Ban) {
	if _, known := s.ranges[b.Range]; b.Range != "" && !known {
		return Step{Err: s.unknownBanRange(b)}, b
	}
	if _, known := s.sources.headers[b.Source]; b.Source != "" && !known {
		return Step{Err: unknownSource("the ban", b.Source).At("source")}, b
	}
	b.Owner, b.Created, b.Expires = caller.Name, now.UTC(), time.Time{}
	if b.For != 0 {
		b.Expires = b.Created.Add(time.Duration(b.For))
	}
	step = s.changeBan(b)
	s.adoptList(&step.Txn, b.Source)
	step.put(Key{KindBan, b.Name}, encode(b))
	s.dropParts(&step.Txn, b.Name)
	return step, b
}

// changeBan starts a step that writes a ban. Where a range or a source is
// involved, the step and a change of the configuration make each other fail.
func (s *State) changeBan(b api.Ban) (step Step) {
	old := s.access.bans[b.Name]
	step.require(Key{KindBan, b.Name}, old.revision)
	if b.Range != "" || b.Source != "" || old.value.Range != "" {
		step.require(configKey(), s.config.revision)
		step.put(rangeBansKey(), nil)
	}
	return step
}

// Ban returns a stored ban, even one that has ended.
func (s *State) Ban(name string) (api.Ban, bool) {
	b, ok := s.access.bans[name]
	return b.value, ok
}

// RemoveBan decides a request to end a ban.
func (s *State) RemoveBan(name string) (step Step) {
	if _, exists := s.access.bans[name]; exists {
		step = s.changeBan(api.Ban{Name: name})
		step.delete(Key{KindBan, name})
	}
	s.dropParts(&step.Txn, name)
	return step
}

// EndedAccess returns a step that forgets some grants and bans that have ended.
// The kernels have ended them already.
func (s *State) EndedAccess(now time.Time) (step Step) {
	forget := func(key Key, revision int64) (full bool) {
		step.require(key, revision)
		step.delete(key)
		step.Again = len(step.Writes) == maxPartOps
		return step.Again
	}
	for name, g := range s.access.grants {
		if g.ended(now) && forget(Key{KindGrant, name}, g.revision) {
			return step
		}
	}
	for name, b := range s.access.bans {
		// A long list ends the step, so that the step has room for its entry in the history.
		if banEnded(b.value, now) && (forget(Key{KindBan, name}, b.revision) || len(b.value.From) > 64) {
			return step
		}
	}
	return step
}

// dropEndedGrants removes the grants that older data has brought back, and
// that the reporter has seen end or change. It reports whether there were any.
func (m merge) dropEndedGrants(step *Step) bool {
	held := map[string]time.Time{}
	for _, g := range m.Report.Grants {
		held[g.Name] = g.Expires
	}
	before := len(step.Writes)
	doubtful := grantSet{}
	maps.Copy(doubtful, m.access.byNode[m.NodeName])
	for _, ofService := range m.access.byService {
		for name, g := range ofService {
			if len(g.nodes) == 0 { // no agent can vouch for it, and it would cover the next claim
				doubtful[name] = g
			}
		}
	}
	for name, g := range doubtful {
		// An agent without a history cannot vouch for any grant of a backup.
		ended := (m.saw(g.revision) || len(m.Report.History) == 0 && m.fromBackup(g.revision)) && !held[name].Equal(g.Expires)
		if !m.More && len(step.Writes) < maxPartOps && ended {
			step.require(Key{KindGrant, name}, g.revision)
			step.delete(Key{KindGrant, name})
		}
	}
	return len(step.Writes) > before
}
