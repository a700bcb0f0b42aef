package replica

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/berth/berth/api"
)

var noon = time.Date(1999, 1, 1, 12, 0, 0, 0, time.UTC)

func office(name string, first, last api.HostPort) api.Range {
	return api.Range{Name: name, Ports: api.Spans{{First: first, Last: last}}, Allow: []api.Source{"10.1.0.0/24"}, Open: api.OpenClaimed, GuardTarget: new(true)}
}

func banOf(name string, from ...api.Source) api.Ban { return api.Ban{Name: name, From: from} }

// snapshot is the first of an epoch, with node n1.
func snapshot(epoch string, objects api.Objects) api.Event {
	objects.Nodes = []api.Node{{Name: "n1"}}
	return api.Event{Type: api.EventSnapshot, Epoch: epoch, Revision: 1, History: api.History{{ID: epoch, Epoch: epoch, Until: 1}}, Time: noon, Objects: objects}
}

func change(put, removed api.Objects) api.Event {
	return api.Event{Type: api.EventChange, Revision: 1, Time: noon, Objects: put, Removed: removed}
}

// afterLoss returns the state of a node that had one policy, when the servers come back with another.
func afterLoss(had, older api.Objects) *State {
	s := &State{Node: api.Node{Name: "n1"}}
	s.Apply(snapshot("first", had))
	s.Apply(snapshot("second", older))
	return s
}

func frozen(s *State) string { return fmt.Sprint(s.Frozen.Ranges.Names(), " ", s.Frozen.BanNames()) }

func TestLostDataLoosensARangeInNoWay(t *testing.T) {
	for name, c := range map[string]struct {
		older func(*api.Range)
		kept  bool
	}{
		"the same":           {func(*api.Range) {}, false},
		"fewer sources":      {func(r *api.Range) { r.Allow = []api.Source{"10.1.0.0/25"} }, false},
		"more sources":       {func(r *api.Range) { r.Allow = []api.Source{"10.1.0.0/23"} }, true},
		"fewer numbers":      {func(r *api.Range) { r.Ports = api.Spans{{First: 100, Last: 108}} }, true},
		"always open":        {func(r *api.Range) { r.Open = api.OpenAlways }, true},
		"unguarded targets":  {func(r *api.Range) { r.GuardTarget = new(false) }, true},
		"one network only":   {func(r *api.Range) { r.Network = netip.MustParsePrefix("10.2.0.0/24") }, true},
		"other nodes' range": {func(r *api.Range) { r.Nodes = api.Labels{"pool": "edge"} }, true},
		"an earlier name":    {func(r *api.Range) { r.Name = "earlier" }, true},
	} {
		older := office("db", 100, 109)
		c.older(&older)
		s := afterLoss(api.Objects{Ranges: []api.Range{office("db", 100, 109)}}, api.Objects{Ranges: []api.Range{older}})
		if len(s.Frozen.Ranges) > 0 != c.kept || len(s.Ranges()) != 1 {
			t.Errorf("%s: the node has frozen %v, and enforces %v", name, s.Frozen, s.Ranges())
		}
	}
}

func TestWhatThawsAFrozenPolicy(t *testing.T) {
	brief, scoped := banOf("brief", "192.0.2.1"), banOf("scoped", "192.0.2.2")
	brief.Expires, scoped.Range = noon.Add(time.Hour), "db"
	had := api.Objects{Ranges: []api.Range{office("db", 100, 109), office("web", 200, 209)}, Bans: []api.Ban{brief, scoped, banOf("list", "192.0.2.3"), banOf("list.part2", "192.0.2.4")}}
	open := office("half", 205, 209)
	open.Allow = []api.Source{"any"}
	ranges := func(all ...api.Range) api.Event { return change(api.Objects{Ranges: all}, api.Objects{}) }
	for name, c := range map[string]struct {
		event api.Event
		want  string
	}{
		"a range as it was":            {ranges(office("db", 100, 109)), "[web] brief, list, scoped"},
		"others that cover it":         {ranges(office("a", 190, 204), office("b", 205, 209)), "[db] brief, list, scoped"},
		"others, of which one is open": {ranges(office("a", 200, 204), open), "[db web] brief, list, scoped"},
		"another name under a ban":     {ranges(office("a", 100, 109)), "[db web] brief, list, scoped"},
		"a list that is loaded again":  {change(api.Objects{Bans: []api.Ban{banOf("list", "192.0.2.9")}}, api.Objects{}), "[db web] brief, scoped"},
		"a list that is removed":       {change(api.Objects{}, api.Objects{Bans: []api.Ban{{Name: "list"}}}), "[db web] brief, scoped"},
		// No snapshot has a ban that ran out before it, but the servers remove that one too.
		"an older ban that has run out": {change(api.Objects{}, api.Objects{Bans: []api.Ban{{Name: "scoped"}}}), "[db web] brief, list, scoped"},
		"another ban":                   {change(api.Objects{Bans: []api.Ban{banOf("wide", "192.0.2.0/24")}}, api.Objects{}), "[db web] brief, list, scoped"},
		"a ban's end":                   {api.Event{Type: api.EventPing, Revision: 1, Time: brief.Expires}, "[db web] list, scoped"},
		"a second loss":                 {snapshot("third", api.Objects{}), "[db web] brief, list, scoped"},
		"the node's removal":            {change(api.Objects{}, api.Objects{Nodes: []api.Node{{Name: "n1"}}}), "[] brief, list, scoped"},
		"an admin":                      {change(api.Objects{Nodes: []api.Node{{Name: "n1", Status: api.NodeStatus{GivenUp: noon}}}}, api.Objects{}), "[] "},
	} {
		s := afterLoss(had, api.Objects{Bans: []api.Ban{banOf("list", "203.0.113.1")}})
		before := frozen(s)
		if got := s.Apply(c.event); frozen(s) != c.want || frozen(s) != before && !got.Anew {
			t.Errorf("after %s the node has frozen %q, want %q; the change is %+v", name, frozen(s), c.want, got)
		}
	}
}

func TestAnOldDecisionOfAnAdminGivesNothingUp(t *testing.T) {
	s := &State{Node: api.Node{Name: "n1"}}
	s.Apply(snapshot("first", api.Objects{Ranges: []api.Range{office("db", 100, 109)}}))
	older := snapshot("second", api.Objects{})
	older.Nodes[0].Status.GivenUp = noon
	s.Apply(older)
	if s.Apply(change(api.Objects{Nodes: older.Nodes}, api.Objects{})); frozen(s) != "[db] " {
		t.Errorf("the node has frozen %q", frozen(s))
	}
}

func TestOlderBansOfTheSameNameNarrowNothing(t *testing.T) {
	older := banOf("b", "192.0.2.0/24")
	older.Expires = noon.Add(time.Hour)
	s := afterLoss(api.Objects{Bans: []api.Ban{banOf("b", "192.0.2.1")}}, api.Objects{Bans: []api.Ban{older}})
	ranOut := change(api.Objects{}, api.Objects{Bans: []api.Ban{{Name: "b"}}})
	ranOut.Time = older.Expires
	s.Apply(ranOut)
	s.View.Bans["b"] = banOf("b", "203.0.113.7")
	s.Apply(snapshot("third", api.Objects{}))
	var banned []api.Source
	for _, b := range s.Policy().KernelBans() {
		banned = append(banned, b.From...)
	}
	if slices.Sort(banned); fmt.Sprint(banned) != "[192.0.2.1 203.0.113.7]" {
		t.Errorf("the node bans %v", banned)
	}
}

func TestABanOfOneRangeDoesNotStandForOneOfAll(t *testing.T) {
	older, ranges := banOf("b", "192.0.2.1"), []api.Range{office("db", 100, 109)}
	older.Range = "db"
	if s := afterLoss(api.Objects{Ranges: ranges, Bans: []api.Ban{banOf("b", "192.0.2.1")}}, api.Objects{Ranges: ranges, Bans: []api.Ban{older}}); frozen(s) != "[] b" {
		t.Errorf("the node has frozen %q", frozen(s))
	}
}

func TestANodeWithAFileOfItsOwnFreezesOnlyBans(t *testing.T) {
	s := &State{Node: api.Node{Name: "n1"}, FreezesNoRanges: true}
	s.Apply(snapshot("first", api.Objects{Ranges: []api.Range{office("db", 100, 109)}, Bans: []api.Ban{banOf("b", "192.0.2.1")}}))
	empty := snapshot("second", api.Objects{})
	report, due := s.Report(empty, s.Node)
	if s.Apply(empty); !due || len(report.KeptRanges) > 0 || frozen(s) != "[] b" {
		t.Errorf("it reports %+v, and has frozen %q", report, frozen(s))
	}
}

func TestAReportLeavesOutOnlyClaimsThatTheServersKnowToHaveEnded(t *testing.T) {
	s := &State{Node: api.Node{Name: "n1"}}
	kept, ended, lost := api.Claim{Name: "kept", UID: "1"}, api.Claim{Name: "ended", UID: "2"}, api.Claim{Name: "lost", UID: "3"}
	s.Apply(snapshot("first", api.Objects{Claims: []api.Claim{kept, ended}}))
	later := change(api.Objects{Claims: []api.Claim{lost}}, api.Objects{})
	later.Revision = 5
	s.Apply(later)
	report, _ := s.Report(snapshot("first", api.Objects{Claims: []api.Claim{kept}}), s.Node)
	if got := report.Claims; len(got) != 2 || got[0].Name != "kept" || got[1].Name != "lost" {
		t.Errorf("it reports %+v", got)
	}
}

// onEdge returns a range for the nodes with a label, and a node that has it.
func onEdge() (api.Range, []api.Node) {
	r := office("db", 100, 109)
	r.Nodes = api.Labels{"pool": "edge"}
	return r, []api.Node{{Name: "n1", Labels: r.Nodes}}
}

func TestAFrozenRangeOutlastsTheLabelThatSelectedIt(t *testing.T) {
	r, labelled := onEdge()
	s, had := &State{Node: api.Node{Name: "n1"}}, snapshot("first", api.Objects{Ranges: []api.Range{r}})
	had.Nodes = labelled
	s.Apply(had)
	s.Apply(snapshot("second", api.Objects{Ranges: []api.Range{r}}))
	if ranges := s.Ranges(); len(ranges) != 1 || !ranges[0].AppliesTo(s.Node.Labels) {
		t.Errorf("node %+v enforces %+v", s.Node, ranges)
	}
}

func TestANewLabelRemakesTheRules(t *testing.T) {
	r, labelled := onEdge()
	s := &State{Node: api.Node{Name: "n1"}}
	s.Apply(snapshot("first", api.Objects{Ranges: []api.Range{r}}))
	if got := s.Apply(change(api.Objects{Nodes: labelled}, api.Objects{})); !got.Anew || len(s.Ranges()) != 1 {
		t.Errorf("the change is %+v, and the node enforces %+v", got, s.Ranges())
	}
}

func TestALostSourceKeepsItsValueUntilTheServersHaveANewerOne(t *testing.T) {
	web := office("web", 443, 443)
	web.Allow = []api.Source{"cdn"}
	sourceAt := func(name, network string, refreshed time.Time) api.Objects {
		return api.Objects{
			Sources: []api.NamedSource{{Name: name, Status: api.SourceStatus{Refreshed: refreshed}}},
			Entries: []api.Entries{{Source: name, Networks: []netip.Prefix{netip.MustParsePrefix(network)}}},
		}
	}
	had, older := sourceAt("cdn", "192.0.2.0/24", noon), sourceAt("cdn", "203.0.113.0/24", noon.Add(-time.Hour))
	had.Append(sourceAt("unused", "10.0.0.0/8", noon))
	had.Ranges, older.Ranges = []api.Range{web}, []api.Range{web}
	s := afterLoss(had, older)
	has := func(address string) bool {
		return s.Sources().Find([]string{"cdn"}, api.Caller{Address: netip.MustParseAddr(address)}).Found()
	}
	failed := api.Objects{Sources: older.Sources}
	if c := s.Apply(change(failed, api.Objects{})); !c.Empty() || !has("192.0.2.7") || has("203.0.113.7") || s.Frozen.SourceNames() != "cdn" {
		t.Fatalf("the change is %+v, and the node has frozen %q", c, s.Frozen.SourceNames())
	}
	if c := s.Apply(change(sourceAt("cdn", "198.51.100.0/24", noon.Add(time.Minute)), api.Objects{Entries: older.Entries})); !c.Sources || has("192.0.2.7") || !has("198.51.100.7") {
		t.Errorf("the change is %+v, and the node has frozen %q", c, s.Frozen.SourceNames())
	}
}

func TestAllLostBansAreCounted(t *testing.T) {
	var had api.Objects
	for i := range 12 {
		had.Bans = append(had.Bans, banOf(fmt.Sprint("b", i), "192.0.2.1"))
	}
	if got := frozen(afterLoss(had, api.Objects{})); !strings.Contains(got, "and 4 more") {
		t.Errorf("got %q", got)
	}
}

func TestAFrozenRangeLeavesItsNumbersToTheOtherProtocol(t *testing.T) {
	console, game := office("console", 100, 100), office("game", 100, 100)
	console.Protocol, game.Protocol = api.TCP, api.UDP
	s := afterLoss(api.Objects{Ranges: []api.Range{console, game}}, api.Objects{Ranges: []api.Range{game}})
	if frozen(s) != "[console] " || len(s.Ranges()) != 2 {
		t.Errorf("the node has frozen %s, and enforces %v", frozen(s), s.Ranges())
	}
}
