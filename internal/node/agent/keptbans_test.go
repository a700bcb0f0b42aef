package agent

import (
	"testing"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/control/store"
	"github.com/berth/berth/internal/node/firewall"
)

func keepsBans(names string) func(api.Node) bool {
	return func(n api.Node) bool { return n.Status.KeptBans == names && recovered(n) }
}

func TestARestoreDoesNotNarrowABan(t *testing.T) {
	t.Parallel()
	s, _, r := private(t)
	put := func(name string, lasts time.Duration, from ...api.Source) {
		must(s.Client.PutBan(t.Context(), api.Ban{Name: name, From: from, For: api.Duration(lasts)}))(t)
	}
	put("list", 0, "203.0.113.7")
	put("longer", time.Hour, "203.0.113.8")
	put("shorter", 0, "203.0.113.0/24")
	backup := must(s.Registry.Backup(t.Context()))(t)
	put("longer", 5*time.Hour, "203.0.113.8")
	put("shorter", time.Hour, "203.0.113.9")
	put("list", 0, "203.0.113.7", "192.0.2.9")
	r.decides(17000, firewall.ReasonBanned)

	s = replace(t, s, restored(t, backup))
	awaitNode(t, s, "the kept bans", keepsBans("list, longer"))
	r.decides(17000, firewall.ReasonBanned)
	s = replace(t, s, s.Store.(*store.Store))
	check(t, s.Client.RemoveBan(t.Context(), "shorter"))
	r.until("the next snapshot", func() bool {
		return r.rules.Verdict(firewall.Packet{Source: ip("203.0.113.9"), Protocol: api.TCP, Port: 17000}).Reason != firewall.ReasonBanned
	})
	r.decides(17000, firewall.ReasonBanned)

	// An admin's word on a name ends the keeping.
	put("list", 0, "203.0.113.7")
	r.decides(17000, firewall.ReasonSource)
	check(t, s.Client.RemoveBan(t.Context(), "longer"))
	awaitNode(t, s, "no ban to be kept", keepsBans(""))
}

func TestAKeptBanOutlastsTheOlderOneOfItsName(t *testing.T) {
	noon := time.Date(1999, 1, 1, 12, 0, 0, 0, time.UTC)
	m := memory{View: api.View{Bans: map[string]api.Ban{"b": {Name: "b", Expires: noon}}}, KeptBans: map[string]api.Ban{"b": {Name: "b"}}}
	m.keepBans(api.Event{Type: api.EventChange, Time: noon, Removed: api.Objects{Bans: []api.Ban{{Name: "b"}}}})
	if len(m.KeptBans) != 1 {
		t.Error("it ended with the older one")
	}
}

func TestAnAgentWithOnlyItsTableKeepsItsBansAndLetsNoGrantReturn(t *testing.T) {
	t.Parallel()
	s, cfg, r := private(t)
	grant(t, s, "a", time.Hour)
	must(s.Client.PutBan(t.Context(), api.Ban{Name: "old", From: []api.Source{"203.0.113.7"}}))(t)
	backup := must(s.Registry.Backup(t.Context()))(t)
	r.stop()

	s = replace(t, s, restored(t, backup))
	cfg.DataDir = t.TempDir()
	table := &firewall.Found{Stamp: 1, Bans: []api.Ban{
		{Name: "new by admin: floods", From: []api.Source{"192.0.2.0/24"}, Expires: time.Now().Add(time.Hour)},
		{Name: "old by admin", From: []api.Source{"203.0.113.7/32"}},
	}}
	r = startOn(t, cfg, table)
	awaitNode(t, s, "the kept ban", keepsBans("new"))
	r.decides(17000, firewall.ReasonBanned)
	if grants := must(s.Client.Grants(t.Context(), ""))(t); len(grants) > 0 {
		t.Errorf("nobody can vouch for %+v", grants)
	}

	// The servers still name the kept ban when the saved state is lost once more.
	r.stop()
	cfg.DataDir = t.TempDir()
	startOn(t, cfg, table).awaitReady().decides(17000, firewall.ReasonBanned)
}

func TestAKeptBanWhoseRangeIsGoneIsNotSaidToBeEnforced(t *testing.T) {
	a := newAgent(Config{Node: "n1", Address: ip("10.0.0.5")})
	a.View.Ranges = map[string]api.Range{"default": officeRange()}
	a.KeptBans = map[string]api.Ban{"a": {Name: "a"}, "b": {Name: "b", Range: "default"}, "c": {Name: "c", Range: "game"}}
	if got, want := a.keptBanNames(), "a, b, c (without effect: the node has no range game)"; got != want {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestKeptPartsEndWithTheirList(t *testing.T) {
	list := []api.Ban{{Name: "list"}}
	for what, e := range map[string]api.Event{
		"loaded again": {Type: api.EventChange, Objects: api.Objects{Bans: list}},
		"removed":      {Type: api.EventChange, Removed: api.Objects{Bans: list}},
	} {
		var m memory
		m.keep(map[string]api.Ban{"list": list[0], "list.part2": {Name: "list.part2"}, "other.part2": {Name: "other.part2"}})
		m.keepBans(e)
		if _, other := m.KeptBans["other.part2"]; !other || len(m.KeptBans) != 1 {
			t.Errorf("after the list was %s, these are kept: %v", what, m.KeptBans)
		}
	}
}
