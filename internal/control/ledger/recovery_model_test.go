package ledger

import (
	"encoding/json"
	"maps"
	"net/netip"
	"reflect"
	"slices"
	"testing"

	"pgregory.net/rapid"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/node/replica"
)

// story runs the ledger against the real replica of n1's agent, an adapter and an
// admin, while the data is lost again and again. What must hold is kept in plain sets.
type story struct {
	*world
	rt    *rapid.T
	agent replica.State
	// following is set while the agent has a watch, and sent is the state as of its last event.
	following bool
	sent      api.Event
	// lineage names the changes that the data has had, and seen those that the agent has.
	lineage, seen []string
	// noted is the revision of the last commit that lineage has.
	noted   int64
	backups []func()

	// ended has the uids of the claims and grants that the agent has seen end.
	ended map[string]bool
	// shut has the probes that must not get in, since only lost data would let them.
	shut map[probe]bool
	// skipped is set if the data may have claims on n1 that were granted without its agent.
	skipped bool
}

type probe struct {
	source string
	port   api.HostPort
}

var (
	storySources = []string{"10.1.0.7", "10.2.0.7", "192.0.2.7"}
	storyRanges  = map[string]api.Spans{"default": {{First: 100, Last: 107}}, "tools": {{First: 200, Last: 203}}}
)

// admits is the naive reading of a policy.
func admits(ranges []api.Range, bans []api.Ban, p probe) bool {
	source := netip.MustParseAddr(p.source)
	for _, r := range ranges {
		banned := func(b api.Ban) bool { return (b.Range == "" || b.Range == r.Name) && api.Among(b.From, source) }
		if r.Ports.Contains(p.port) {
			return api.Among(r.Allow, source) && !slices.ContainsFunc(bans, banned)
		}
	}
	return true
}

func (s *story) agentAdmits(p probe) bool {
	policy := s.agent.Policy()
	return admits(policy.Ranges, policy.KernelBans(), p)
}

func (s *story) note(change string) { s.lineage = append(slices.Clip(s.lineage), change) }

func (s *story) hasLost() bool {
	if s.noted != s.revision {
		s.noted = s.revision
		s.note("commit " + s.uid())
	}
	return slices.ContainsFunc(s.seen, func(change string) bool { return !slices.Contains(s.lineage, change) })
}

func (s *story) snapshot() api.Event {
	e := api.Event{Type: api.EventSnapshot, Epoch: s.state.Epoch().ID, Revision: s.revision, History: s.state.History(s.revision), Time: s.now}
	e.Ranges, e.Bans, e.Grants = s.state.Ranges(), s.state.Bans(s.now), s.state.Grants("", "n1", s.now)
	if n, ok := s.state.Node("n1"); ok {
		e.Nodes = []api.Node{n}
		e.Claims, _ = s.state.NodeClaims("n1", "").Next(1000, api.ClaimFilter{})
	}
	return e
}

// delta returns what is new or different in is, and what only was has.
func delta[T any](was, is []T, name func(T) string) (put, removed []T) {
	for _, o := range is {
		if !slices.ContainsFunc(was, func(old T) bool { return reflect.DeepEqual(old, o) }) {
			put = append(put, o)
		}
	}
	for _, old := range was {
		if !slices.ContainsFunc(is, func(o T) bool { return name(o) == name(old) }) {
			removed = append(removed, old)
		}
	}
	return put, removed
}

// deliver sends a following agent what has changed, and its heartbeat back, until both are quiet.
func (s *story) deliver() {
	for s.following && s.sent.Revision != s.revision {
		was, is := s.sent, s.snapshot()
		e := api.Event{Type: api.EventChange, Revision: is.Revision, Time: s.now}
		e.Ranges, e.Removed.Ranges = delta(was.Ranges, is.Ranges, func(r api.Range) string { return r.Name })
		e.Nodes, e.Removed.Nodes = delta(was.Nodes, is.Nodes, func(n api.Node) string { return n.Name })
		e.Claims, e.Removed.Claims = delta(was.Claims, is.Claims, func(c api.Claim) string { return c.UID })
		e.Grants, e.Removed.Grants = delta(was.Grants, is.Grants, func(g api.Grant) string { return g.Name })
		e.Bans, e.Removed.Bans = delta(was.Bans, is.Bans, func(b api.Ban) string { return b.Name })
		s.apply(e, is)
	}
}

// apply gives the agent an event, after which it has the data of now.
func (s *story) apply(e, now api.Event) {
	lost, before := s.hasLost(), s.agent.View
	before.Claims, before.Grants = maps.Clone(before.Claims), maps.Clone(before.Grants)
	for _, source := range storySources {
		for _, port := range []api.HostPort{100, 107, 200, 203} {
			p := probe{source, port}
			s.shut[p] = (s.shut[p] || lost && !s.agentAdmits(p)) && admits(now.Ranges, now.Bans, p)
		}
	}
	// An admin's word lifts what is frozen: --force does, a ban under the same name, and taking a number out of a thawed range.
	if !lost && slices.ContainsFunc(s.lineage[len(s.seen):], func(change string) bool { return change[0] == '!' }) {
		clear(s.shut)
	}
	s.agent.Apply(e)
	s.sent, s.seen = now, s.lineage
	for p, shut := range s.shut {
		if shut && s.agentAdmits(p) {
			s.rt.Fatalf("lost data lets %s in at %d", p.source, p.port)
		}
	}
	for name, c := range before.Claims {
		s.ended[c.UID] = s.agent.View.Claims[name].UID != c.UID && !lost
	}
	for name := range before.Grants {
		s.ended[name] = s.agent.View.Grants[name].Name == "" && !lost
	}
	s.beat()
}

func (s *story) beat() {
	if n, _ := s.state.Node("n1"); n.Status.AgentIdentity == nil {
		s.must(s.decide(func(b *Batch) Decision {
			return b.Join(api.Join{Node: s.agent.Node, Agent: api.AgentIdentity{ID: "agent"}}, Contact{})
		}).Err)
	}
	h := api.Heartbeat{Agent: "agent", Position: s.agent.View.Position(), KeptRanges: s.agent.Frozen.Kept()}
	if s.state.HeartbeatWrites("n1", h, true) {
		s.must(s.decide(func(b *Batch) Decision { return b.Heartbeat("n1", h, true) }).Err)
	}
}

// connect has the agent open a watch. It breaks off after so many pages of a report.
func (s *story) connect(pages int) {
	held := maps.Clone(s.agent.View.Claims)
	report, due := s.agent.Report(s.snapshot(), api.Node{Name: "n1", Address: s.agent.Node.Address})
	for rest, more := report.Claims, due; more; pages-- {
		size := min(len(rest), rapid.IntRange(1, 3).Draw(s.rt, "page"))
		page := report
		page.Claims, rest = rest[:size], rest[size:]
		more, page.More = len(rest) > 0, len(rest) > 0
		if more {
			page.KeptRanges, page.Grants, report.After = nil, nil, page.Claims[size-1].Name
		}
		if pages == 0 {
			return
		}
		s.report("n1", page)
	}
	now := s.snapshot()
	if _, again := s.agent.Report(now, s.agent.Node); again {
		s.rt.Fatalf("the agent would report for ever")
	}
	for _, c := range held {
		stored := slices.ContainsFunc(now.Claims, func(o api.Claim) bool { return o.UID == c.UID && o.Ports[0].HostPort == c.Ports[0].HostPort })
		if !stored && !s.skipped && !slices.Contains(s.lineage, "release "+c.UID) {
			s.rt.Fatalf("claim %s is lost", c.Name)
		}
	}
	for _, c := range now.Claims {
		if s.ended[c.UID] {
			s.rt.Fatalf("claim %s has come back", c.Name)
		}
	}
	for _, g := range now.Grants {
		if s.ended[g.Name] {
			s.rt.Fatalf("grant %s has come back", g.Name)
		}
	}
	s.following = true
	s.apply(now, now)
	s.skipped = false
}

func (s *story) lose(how func()) {
	how()
	s.following, s.noted = false, 0
	s.commit(nil, s.state.BeginTimeline(s.uid(), s.revision, "", s.now))
}

func (s *story) pickClaim(rt *rapid.T) api.Claim {
	claims := s.snapshot().Claims
	if len(claims) == 0 {
		rt.Skip("no claim")
	}
	return claims[rapid.IntRange(0, len(claims)-1).Draw(rt, "claim")]
}

func (s *story) actions() map[string]func(*rapid.T) {
	source := rapid.Map(rapid.SampledFrom(storySources), func(text string) api.Source { return api.Source(text) })
	sources, rangeName := rapid.SliceOfN(source, 1, 2), rapid.SampledFrom([]string{"default", "tools"})
	return map[string]func(*rapid.T){
		"claim": func(rt *rapid.T) {
			d := s.put(admin(), s.request(rapid.StringMatching("[a-z]").Draw(rt, "name")+s.uid(), "x,range="+rangeName.Draw(rt, "range")))
			for _, c := range s.agent.View.Claims {
				if d.Err == nil && !s.skipped && c.Ports[0].HostPort == d.Claim.Ports[0].HostPort && !slices.Contains(s.lineage, "release "+c.UID) {
					rt.Fatalf("claim %s got the number of %s", d.Claim.Name, c.Name)
				}
			}
		},
		"release": func(rt *rapid.T) {
			c := s.pickClaim(rt)
			s.release(c.Name)
			s.note("release " + c.UID)
		},
		"grant": func(rt *rapid.T) {
			step, _ := s.state.PutGrant(admin(), api.Grant{Name: s.uid(), Claim: s.pickClaim(rt).Name, From: sources.Draw(rt, "from"), For: api.MaxAccessFor}, s.now)
			s.commit(nil, step.Txn)
		},
		"end a grant": func(*rapid.T) {
			if grants := s.snapshot().Grants; len(grants) > 0 {
				s.commit(nil, s.state.RemoveGrant(admin(), grants[0].Name).Txn)
			}
		},
		"set a range": func(rt *rapid.T) {
			r := api.Range{Name: rangeName.Draw(rt, "range"), Allow: sources.Draw(rt, "allow")}
			r.Ports = slices.Clone(storyRanges[r.Name])
			r.Ports[0].Last -= api.HostPort(rapid.IntRange(0, 1).Draw(rt, "fewer"))
			_ = s.world.apply(api.Apply{Ranges: []api.Range{r}}) // a claim may hold the last number
			if _, frozen := s.agent.Frozen.Ranges.Named(r.Name); !frozen && r.Ports[0] != storyRanges[r.Name][0] {
				s.note("!shrink " + s.uid())
			}
		},
		"ban": func(rt *rapid.T) {
			b := api.Ban{Name: rapid.SampledFrom([]string{"b1", "b2"}).Draw(rt, "name"), Range: rapid.SampledFrom([]string{"", "tools"}).Draw(rt, "range"), From: sources.Draw(rt, "from")}
			step, _ := s.state.PutBan(admin(), b, s.now)
			if s.commit(nil, step.Txn); slices.ContainsFunc(slices.Collect(maps.Values(s.agent.Policy().Bans)), func(had api.Ban) bool { return had.Name == b.Name }) {
				s.note("!ban " + s.uid())
			}
		},
		"back up": func(*rapid.T) {
			if n, _ := s.state.Node("n1"); !s.hasLost() && !n.Status.Recovering {
				restore, lineage, seen := s.backUp(), s.lineage, s.following
				s.backups = append(s.backups, func() {
					restore()
					// A backup does not say when each record was written. So only an agent that
					// has seen all of it can tell a record that has ended from one that it has missed.
					if s.lineage = lineage; !seen {
						clear(s.ended)
					}
				})
			}
		},
		"copy the data": func(*rapid.T) {
			if s.hasLost() {
				return
			}
			records, revision, lineage, seen := maps.Clone(s.records), s.revision, s.lineage, s.following
			s.backups = append(s.backups, func() {
				s.records, s.revision, s.lineage = maps.Clone(records), revision, lineage
				if s.state = s.reloaded(); !seen {
					s.skipped = true
					clear(s.ended)
				}
				s.commit(nil, s.state.AwaitAgents())
				s.commit(nil, s.state.BeginTimeline(s.uid(), revision, "", s.now))
			})
		},
		"go back": func(rt *rapid.T) {
			if len(s.backups) > 0 {
				s.lose(s.backups[rapid.IntRange(0, len(s.backups)-1).Draw(rt, "backup")])
			}
		},
		"lose all": func(*rapid.T) {
			s.lose(func() {
				s.records, s.state, s.lineage = map[Key]Record{}, NewState(), nil
				s.commit(nil, Txn{Writes: []Record{Epoch{ID: s.uid(), Format: Format}.Record()}})
			})
		},
		"connect":             func(*rapid.T) { s.connect(-1) },
		"connect and give up": func(rt *rapid.T) { s.following = false; s.connect(rapid.IntRange(0, 2).Draw(rt, "pages")) },
		"restart the agent": func(*rapid.T) {
			text, err := json.Marshal(s.agent)
			s.agent, s.following = replica.State{}, false
			s.must(err)
			s.must(json.Unmarshal(text, &s.agent))
		},
		"the adapter reports": func(*rapid.T) {
			if _, registered := s.state.Node("n1"); registered {
				s.reportHoldings("n1")
			}
		},
		"recover": func(rt *rapid.T) {
			force, n := rapid.Bool().Draw(rt, "force"), s.state.registeredNode("n1")
			s.skipped = s.skipped || n != nil && n.Recovery.mayLackClaims()
			if s.recoverNode("n1", force) == nil && force {
				s.note("!force " + s.uid())
			}
		},
		"": func(*rapid.T) { s.deliver() },
	}
}

func TestRecoveryAgainstAModel(t *testing.T) {
	for range 10 { // two losses in a row are rare in a hundred stories
		rapid.Check(t, tellStory)
	}
}

func tellStory(rt *rapid.T) {
	s := &story{world: newWorld(rt, "default=100-107", "tools=200-203"), rt: rt, ended: map[string]bool{}, shut: map[probe]bool{}}
	s.agent.Node, _ = s.state.Node("n1")
	s.connect(-1)
	s.deliver()
	rt.Repeat(s.actions())

	// Whatever has happened, applying what the node enforces lets it go on.
	s.connect(-1)
	ranges := s.agent.Ranges()
	for i, r := range ranges {
		ranges[i].Ports = storyRanges[r.Name]
	}
	s.must(s.world.apply(api.Apply{Ranges: ranges}))
	s.deliver()
	if n, _ := s.state.Node("n1"); n.Status.Recovering || len(s.agent.Frozen.Ranges) > 0 {
		rt.Fatalf("the node is %+v, and the agent has frozen %+v", n.Status, s.agent.Frozen)
	}
}
