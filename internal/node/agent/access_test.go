package agent

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"testing"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/control/store"
	"github.com/berth/berth/internal/node/firewall"
	"github.com/berth/berth/internal/testkit/lab"
	"github.com/berth/berth/internal/testkit/servertest"
)

// private returns a cluster whose claim "a" has 17000, closed to the caller that decides asks about.
func private(t *testing.T) (*servertest.Server, Config, *running) {
	s, cfg := cluster(t)
	must(s.Client.PutRange(t.Context(), api.Range{Name: "default", Ports: api.Spans{{First: 17000, Last: 17099}}, Cooldown: new(api.Duration)}))(t)
	r := start(t, cfg).awaitReady()
	fixed(t, s, "a", 17000)
	r.decides(17000, firewall.ReasonSource)
	return s, cfg, r
}

func grant(t *testing.T, s *servertest.Server, claim string, lasts time.Duration) api.Grant {
	return must(s.Client.PutGrant(t.Context(), api.Grant{Name: claim, Claim: claim, From: []api.Source{"192.0.2.9"}, For: api.Duration(lasts)}))(t)
}

func ban(t *testing.T, s *servertest.Server) {
	must(s.Client.PutBan(t.Context(), api.Ban{Name: "b", From: []api.Source{"192.0.2.0/24"}, For: api.Duration(time.Hour)}))(t)
}

func TestTheNextHolderOfANameAndNumberInheritsNoGrant(t *testing.T) {
	t.Parallel()
	s, _, r := private(t)
	grant(t, s, "a", time.Hour)
	r.decides(17000, firewall.ReasonGranted)
	check(t, s.Client.Release(t.Context(), "a", ""))
	must(s.Client.PutClaim(t.Context(), api.Claim{Name: "a", Node: "n1", Ports: []api.Port{{Name: "successor", HostPort: 17000}}}))(t)
	r.until("the successor", func() bool {
		v := r.rules.Verdict(firewall.Packet{Source: ip("192.0.2.9"), Protocol: api.TCP, Port: 17000})
		if v.Port == "successor" && v.Allowed {
			t.Fatal(v)
		}
		return v.Port == "successor"
	})
}

func TestARestoreKeepsGrantsAndBansButRevivesAndLiftsNone(t *testing.T) {
	t.Parallel()
	s, _, r := private(t)
	fixed(t, s, "removed", 17001)
	fixed(t, s, "shortened", 17002)
	kept := grant(t, s, "a", time.Hour)
	grant(t, s, "removed", time.Hour)
	grant(t, s, "shortened", time.Hour)
	must(s.Client.PutBan(t.Context(), api.Ban{Name: "old", From: []api.Source{"203.0.113.7"}}))(t)
	backup := must(s.Registry.Backup(t.Context()))(t)
	check(t, s.Client.RemoveGrant(t.Context(), "removed"))
	grant(t, s, "shortened", time.Minute)
	ban(t, s)
	r.decides(17000, firewall.ReasonBanned)

	s = replace(t, s, restored(t, backup))
	awaitNode(t, s, "the report", recovered)
	if grants := must(s.Client.Grants(t.Context(), ""))(t); len(grants) != 1 || !grants[0].Expires.Equal(kept.Expires) {
		t.Errorf("the grants are %+v, want only %+v", grants, kept)
	}
	if bans := must(s.Client.Bans(t.Context()))(t); len(bans) != 1 || bans[0].Name != "old" {
		t.Errorf("the bans are %+v", bans)
	}
	awaitNode(t, s, "the lost ban to be named", func(n api.Node) bool { return n.Status.KeptBans == "b" })
	r.decides(17000, firewall.ReasonBanned)

	ban(t, s)
	check(t, s.Client.RemoveBan(t.Context(), "b"))
	r.decides(17000, firewall.ReasonGranted)
	r.decides(17001, firewall.ReasonSource)
}

func TestAfterARebootGrantsWaitForTheServersTimeAndBansDoNot(t *testing.T) {
	t.Parallel()
	s, cfg, r := private(t)
	s.AddRange(t, "public", "17100-17199", "any")
	fixed(t, s, "public", 17100)
	must(s.Client.PutBan(t.Context(), api.Ban{Name: "b", Range: "public", From: []api.Source{"192.0.2.9"}, For: api.Duration(time.Hour)}))(t)
	grant(t, s, "a", time.Hour)
	r.decides(17000, firewall.ReasonGranted)
	r.stop()
	s.Stop()

	r = start(t, cfg)
	r.decides(17000, firewall.ReasonGranted)
	r.stop()

	path := filepath.Join(cfg.DataDir, stateFile)
	saved := regexp.MustCompile(`"clock":\{"boot":"`).ReplaceAll(must(os.ReadFile(path))(t), []byte("${0}another-"))
	check(t, os.WriteFile(path, saved, 0o600))
	r = start(t, cfg)
	r.decides(17000, firewall.ReasonSource)
	r.decides(17100, firewall.ReasonBanned)
	replace(t, s, s.Store.(*store.Store))
	r.decides(17000, firewall.ReasonGranted)
}

func TestTheServersClockIsSetBackOnlyByAFreshEvent(t *testing.T) {
	t.Parallel()
	noon, up := time.Date(1999, 1, 1, 12, 0, 0, 0, time.UTC), time.Minute
	c := serverClock{uptime: func() time.Duration { return up }}
	for _, step := range []struct {
		after      time.Duration
		kind       api.EventType
		says, want time.Duration
	}{
		{0, api.EventSnapshot, 0, 0},
		{time.Hour, api.EventPing, 10 * time.Second, time.Hour}, // it waited for a frozen agent,
		{0, api.EventPing, 20 * time.Second, time.Hour},         // as did the next
		{0, api.EventSnapshot, time.Minute, time.Hour},
		{0, api.EventChange, 2 * time.Hour, 2 * time.Hour},
		{2 * time.Second, api.EventPing, time.Hour, 2*time.Hour + 2*time.Second},               // one ping may have been slow
		{2 * time.Second, api.EventPing, time.Hour + 2*time.Second, time.Hour + 2*time.Second}, // the servers' clock was corrected
	} {
		up += step.after
		c.hear(api.Event{Type: step.kind, Time: noon.Add(step.says)})
		if got := c.now().Sub(noon); got != step.want {
			t.Errorf("after %+v the clock says %s", step, got)
		}
	}
}

func TestAfterAnAgentStopsItsRulesAreNotVouchedFor(t *testing.T) {
	t.Parallel()
	s, _, r := private(t)
	ban(t, s)
	status := func() api.FirewallState { return must(s.Client.Claim(t.Context(), "a"))(t).Status.Firewall }
	r.until("the confirmation", func() bool { return status() == api.Enforced })
	r.stop()
	lab.Eventually(t, "the last heartbeat", func() error {
		if n := must(s.Client.Node(t.Context(), "n1"))(t); !n.Status.Stopped || status() != api.Unknown {
			return fmt.Errorf("the node is %+v", n)
		}
		return nil
	})
}
