package ledger

import (
	"cmp"
	"slices"
	"time"

	"github.com/berth/berth/api"
)

// access is the part of the State that holds grants and bans.
type access struct {
	grants map[string]*grant
	// byClaim and byNode find the grants by their claim's name, and by its node.
	byClaim, byNode map[string]grantSet
	bans            map[string]versioned[api.Ban]
	index           banIndex
	// bansChanged is the revision of the latest change to any ban, or to who a named source has.
	bansChanged int64
}

type grant struct {
	api.Grant
	revision int64
	// orphan is set while no live claim has the grant's uid.
	orphan bool
}

type grantSet map[string]*grant

func newAccess() access {
	return access{grants: grantSet{}, byClaim: map[string]grantSet{}, byNode: map[string]grantSet{}, bans: map[string]versioned[api.Ban]{}, index: newBanIndex()}
}

func (g *grant) ended(now time.Time) bool { return g.orphan || !g.Expires.After(now) }

func banEnded(b api.Ban, now time.Time) bool { return !b.Expires.IsZero() && !b.Expires.After(now) }

func (s *State) applyGrant(r Record) error {
	next, err := decodeOrZero[api.Grant](r)
	if err != nil {
		return err
	}
	a := &s.access
	if old := a.grants[r.Name]; old != nil {
		delete(a.grants, r.Name)
		fileGrant(a.byClaim, old.Claim, r.Name, nil)
		fileGrant(a.byNode, old.Node, r.Name, nil)
		s.noteGranted(old.Node, r.Revision)
	}
	if r.Deleted {
		return nil
	}
	g, e := &grant{Grant: next, revision: r.Revision}, s.entry(next.Claim)
	g.orphan, a.grants[r.Name] = e == nil || e.claim().UID != g.UID, g
	fileGrant(a.byClaim, g.Claim, r.Name, g)
	fileGrant(a.byNode, g.Node, r.Name, g)
	s.noteGranted(g.Node, r.Revision)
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
		set = s.access.byClaim[claim]
	} else if node != "" {
		set = s.access.byNode[node]
	}
	list := []api.Grant{}
	for _, g := range sortedValues(set) {
		if !g.ended(now) && (node == "" || g.Node == node) {
			list = append(list, g.Grant)
		}
	}
	return list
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
	e := s.entry(g.Claim)
	if e == nil {
		return Step{Err: cmp.Or(s.AwaitsAgent(g.Claim), error(api.Errorf(api.CodeNotFound, "there is no claim %q; list them with: berth claims", g.Claim).At("claim")))}, g
	}
	c, old := s.describe(e), cmp.Or(s.access.grants[g.Name], &grant{orphan: true})
	g.UID, g.Node, g.Owner = cmp.Or(g.UID, c.UID), c.Node, caller.Name
	g.Created, g.Expires = now.UTC(), now.UTC().Add(time.Duration(g.For))
	err := cmp.Or(permitGrantee(caller, c), checkGrant(g, c), s.permitGrant(caller, g, c, now))
	if !old.ended(now) {
		err = cmp.Or(mayChange(caller, "grant", g.Name, old.Owner), err)
	}
	if err != nil {
		return Step{Err: err}, g
	}
	var txn Txn
	txn.require(Key{KindGrant, g.Name}, old.revision)
	txn.require(Key{KindClaim, c.Name}, e.revision)
	txn.require(configKey(), s.config.revision)
	txn.put(Key{KindGrant, g.Name}, encode(g))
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
	case g.UID != c.UID:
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
	}
	return nil
}

func permitGrantee(caller api.Token, c api.Claim) error {
	if !caller.AllowsService(c.Service) {
		return forbid(caller, "is limited to the services %v", caller.Services).At("claim")
	}
	return nil
}

// permitGrant holds a token of role access to what the ranges allow it.
func (s *State) permitGrant(caller api.Token, g api.Grant, c api.Claim, now time.Time) error {
	if caller.Role == api.RoleAdmin {
		return nil
	}
	for _, p := range g.Ports(c) {
		// An observed block may reach into several ranges.
		for _, r := range s.rangesAround(s.nodes[c.Node], c.DockerPublishes(), p) {
			switch {
			case p.HostPort == 0:
			case !caller.AllowsRange(r.Name):
				return forbid(caller, "is limited to the ranges %v, and port %q is in range %q; name another port", caller.Ranges, p.Name, r.Name).At("port")
			case r.Grantable == 0:
				return forbid(caller, "may not open port %q, since range %q is not grantable; name another port, or ask an admin", p.Name, r.Name).At("port")
			case g.For > r.Grantable:
				return forbid(caller, "may open a port of range %q for at most %s", r.Name, r.Grantable).At("for")
			}
		}
	}
	networks := api.Networks(g.From)
	for _, p := range networks {
		if p.Addr().Is4() && p.Bits() < api.WidestGrant4 || p.Addr().Is6() && p.Bits() < api.WidestGrant6 {
			return forbid(caller, "may grant to no network wider than /%d, or /%d in IPv6, and %s is", api.WidestGrant4, api.WidestGrant6, p).At("from")
		}
	}
	open := len(networks)
	for _, other := range s.access.byClaim[c.Name] {
		if other.Owner == caller.Name && other.Name != g.Name && !other.ended(now) {
			open += len(other.From)
		}
	}
	if open > api.MaxGrantSources {
		return api.Errorf(api.CodeQuotaExceeded, "token %q may have %d networks granted on one claim; remove some: berth grants --claim %s", caller.Name, api.MaxGrantSources, c.Name)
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
	for name, g := range m.access.byNode[m.NodeName] {
		// An agent without a history cannot vouch for any grant of a backup.
		ended := (m.saw(g.revision) || len(m.Report.History) == 0 && m.fromBackup(g.revision)) && !held[name].Equal(g.Expires)
		if !m.More && len(step.Writes) < maxPartOps && ended {
			step.require(Key{KindGrant, name}, g.revision)
			step.delete(Key{KindGrant, name})
		}
	}
	return len(step.Writes) > before
}
