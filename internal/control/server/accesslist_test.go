package server_test

import (
	"encoding/json"
	"net/http"
	"strings"
	"testing"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/testkit/servertest"
)

// listed returns "name=state" for each item that the admin gets.
func listed(t *testing.T, s *servertest.Server, path string) string {
	t.Helper()
	var list api.List[struct {
		Name   string
		Status api.AccessStatus
	}]
	must(t, json.Unmarshal([]byte(send(t, s, "GET "+path, "Authorization", "Bearer "+adminSecret).body), &list))
	var items []string
	for _, item := range list.Items {
		items = append(items, item.Name+"="+string(item.Status.State))
	}
	return strings.Join(items, " ")
}

func TestGrantsAndBansAreFoundBySourceAndHaveAStatus(t *testing.T) {
	s, _ := grantable(t)
	ban := func(b api.Ban) {
		_, err := s.Client.PutBan(t.Context(), b)
		must(t, err)
	}
	expect := func(path, want string) {
		t.Helper()
		if got := listed(t, s, path); got != want {
			t.Errorf("%s lists %q, want %q", path, got, want)
		}
	}
	confirm := func() {
		for _, node := range []string{"n1", "n2"} {
			s.Heartbeat(t, node, api.Heartbeat{AgentStatus: api.AgentStatus{Firewall: true, Protocol: api.ProtocolVersion}, Position: s.Position(t)})
		}
	}
	_, err := s.Client.PutSource(t.Context(), api.NamedSource{Name: "feed", Networks: api.NewNetworkSet(api.Networks([]api.Source{"2001:db8::/32"})...)})
	must(t, err)
	for name, from := range map[string]api.Source{"one": "198.51.100.7", "wide": "198.51.100.0/24", "six": "2001:db8::7"} {
		g := debugGrant(name)
		g.From = []api.Source{from}
		_, err := s.Client.PutGrant(t.Context(), g)
		must(t, err)
	}
	ban(api.Ban{Name: "a", From: []api.Source{"192.0.2.0/24", "198.51.100.7"}})
	ban(api.Ban{Name: "b", Source: "feed", Range: "vault"})
	expect("/v1/bans", "a=unguarded b=unguarded")
	confirm()
	confirm()
	expect("/v1/grants", "one=banned six=enforced wide=enforced")
	if grants, err := s.Client.Grants(t.Context(), ""); err != nil || !strings.Contains(grants[2].Status.Reason, `ban "a" shuts 198.51.100.7/32 out`) {
		t.Errorf("a grant that is partly banned does not say so: %+v, %v", grants[2].Status, err)
	}
	expect("/v1/grants?source=198.51.100.8", "wide=enforced")
	expect("/v1/grants?source=::ffff:198.51.100.7", "one=banned wide=enforced")
	expect("/v1/grants?source=198.51.100.0/23", "")
	expect("/v1/bans?source=192.0.2.128/25", "a=enforced")
	expect("/v1/bans?source=2001:db8::7", "b=enforced")
	expect("/v1/bans?search=FEE", "b=enforced")
	expect("/v1/bans?limit=1&after=a", "b=enforced")

	t.Log("a ban that is replaced is found by its new sources only, and is pending")
	ban(api.Ban{Name: "a", From: []api.Source{"203.0.113.9"}})
	expect("/v1/bans?source=192.0.2.1", "")
	expect("/v1/bans", "a=pending b=enforced")

	t.Log("a ban without its range is idle")
	s.AddRange(t, "brief", "9000")
	ban(api.Ban{Name: "c", From: []api.Source{"192.0.2.1"}, Range: "brief"})
	_, err = s.Client.Apply(t.Context(), api.Apply{Remove: []string{"brief"}})
	must(t, err)
	expect("/v1/bans?source=192.0.2.1", "c=idle")

	for _, query := range []string{"bans?source=", "bans?source=any", "grants?source=10.0.0.256", "grants?source=10.0.0.1/8", "overview/address?source=10.0.0.0/8"} {
		send(t, s, "GET /v1/"+query, "Authorization", "Bearer "+adminSecret).expect(t, query, http.StatusUnprocessableEntity, `"source"`)
	}
}

func TestAnIdleGrantForAServiceSaysWhy(t *testing.T) {
	s, dev := grantable(t)
	other := s.ClientFor(t, s.Token(t, api.Token{Name: "other", Role: api.RoleWorkload}))
	_, err := dev.PutGrant(t.Context(), serviceGrant())
	must(t, err)
	says := func(want string) {
		t.Helper()
		if grants, err := s.Client.Grants(t.Context(), ""); err != nil || grants[0].Status.State != api.AccessIdle || !strings.Contains(grants[0].Status.Reason, want) {
			t.Errorf("got %+v, %v, want %s", grants[0].Status, err, want)
		}
	}
	must(t, s.Client.Release(t.Context(), "arena-1", ""))
	says("has no claim now")
	_, err = other.PutClaim(t.Context(), arena("squatter", "arena"))
	must(t, err)
	says("only claims of other owners")
	for _, c := range []struct {
		port api.Port
		want string
	}{{api.Port{Name: "game"}, `has a port "debug"`}, {api.Port{Name: "debug", Range: "vault"}, "is in its ranges, tools"}} {
		_, err = s.Client.PutClaim(t.Context(), api.Claim{Name: c.port.Name, Node: "n1", Service: "arena", Ports: []api.Port{c.port}})
		must(t, err)
		says(c.want)
	}
}

func TestBansThatOnlyANodeKeepsAreNamed(t *testing.T) {
	s, dev := grantable(t)
	_, err := dev.PutGrant(t.Context(), debugGrant("one"))
	must(t, err)
	for range 2 {
		s.Heartbeat(t, "n1", api.Heartbeat{AgentStatus: api.AgentStatus{Firewall: true, Protocol: api.ProtocolVersion, KeptBans: "flood"}, Position: s.Position(t)})
	}
	for _, path := range []string{"/v1/grants", "/v1/wait?claim=arena-1", "/v1/wait"} {
		if body := send(t, s, "GET "+path, "Authorization", "Bearer "+adminSecret).body; !strings.Contains(body, "bans that the servers have lost: flood") {
			t.Errorf("%s gives %s", path, body)
		}
	}
}

func TestGrantsAndBansAreFoundInsideANetwork(t *testing.T) {
	s, dev := grantable(t)
	_, err := dev.PutGrant(t.Context(), debugGrant("one"))
	must(t, err)
	_, err = s.Client.PutSource(t.Context(), api.NamedSource{Name: "feed", Networks: api.NewNetworkSet(api.Networks([]api.Source{"198.51.100.9"})...)})
	must(t, err)
	for _, b := range []api.Ban{{Name: "feed", Source: "feed"}, {Name: "in", From: []api.Source{"198.51.100.8"}}, {Name: "out", From: []api.Source{"198.51.101.0"}}, {Name: "round", From: []api.Source{"198.51.0.0/16"}}} {
		_, err := s.Client.PutBan(t.Context(), b)
		must(t, err)
	}
	for path, want := range map[string]string{"bans": "feed=unguarded in=unguarded round=unguarded", "grants": "one=unguarded"} {
		if got := listed(t, s, "/v1/"+path+"?source=198.51.100.0/24&inside=true"); got != want {
			t.Errorf("the %s are %q, want %q", path, got, want)
		}
	}
}
