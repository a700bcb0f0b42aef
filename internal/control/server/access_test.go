package server_test

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/client"
	"github.com/berth/berth/internal/testkit/lab"
	"github.com/berth/berth/internal/testkit/servertest"
)

const hour = api.Duration(time.Hour)

func arena(name, service string) api.Claim {
	return api.Claim{Name: name, Node: "n1", Service: service, Ports: []api.Port{{Name: "debug", Range: "tools"}, {Name: "game"}, {Name: "admin", Range: "vault"}}}
}

// grantable has the claims arena-1 and lobby-1, and returns a client that may grant on the first, in two of its three ranges.
func grantable(t *testing.T) (*servertest.Server, *client.Client) {
	s, _ := cluster(t)
	for name, first := range map[string]api.HostPort{"tools": 7100, "vault": 7200} {
		_, err := s.Client.PutRange(t.Context(), api.Range{Name: name, Ports: api.Spans{{First: first, Last: first + 99}}, Grantable: hour})
		must(t, err)
	}
	for _, c := range []api.Claim{arena("arena-1", "arena"), arena("lobby-1", "lobby")} {
		_, err := s.Client.PutClaim(t.Context(), c)
		must(t, err)
	}
	return s, s.ClientFor(t, s.Token(t, api.Token{Name: "dev", Role: api.RoleAccess, Ranges: []string{"default", "tools"}, Services: []string{"arena"}}))
}

func debugGrant(name string) api.Grant {
	return api.Grant{Name: name, Claim: "arena-1", Port: "debug", From: []api.Source{"198.51.100.7"}, For: hour}
}

func TestRoleAccessIsHeldToItsLimitsAlsoWhenItRepeatsAGrant(t *testing.T) {
	s, dev := grantable(t)
	first, err := dev.PutGrant(t.Context(), debugGrant("made"))
	must(t, err)
	for want, change := range map[string]func(*api.Grant){
		"for at most 1h":                func(g *api.Grant) { g.For += api.Duration(time.Second) },
		"a grant must end":              func(g *api.Grant) { g.For = 0 },
		"198.51.100.0/23 is":            func(g *api.Grant) { g.From = []api.Source{"192.0.2.1", "198.51.100.0/23"} },
		"2001:db8::/55 is":              func(g *api.Grant) { g.From = []api.Source{"2001:db8::/55"} },
		"0.0.0.0/0 is":                  func(g *api.Grant) { g.From = []api.Source{"any"} },
		`"default" is not grantable`:    func(g *api.Grant) { g.Port = "game" },
		`may not open port "game"`:      func(g *api.Grant) { g.Port = "" },
		`is in range "vault"`:           func(g *api.Grant) { g.Port = "admin" },
		"limited to the services":       func(g *api.Grant) { g.Claim = "lobby-1" },
		`has no port "debgu"`:           func(g *api.Grant) { g.Port = "debgu" },
		`there is no claim "arena-9"`:   func(g *api.Grant) { g.Claim = "arena-9" },
		"the name is now another claim": func(g *api.Grant) { g.UID = "earlier" },
	} {
		for _, name := range []string{"new", "made"} {
			g := debugGrant(name)
			change(&g)
			if _, err := dev.PutGrant(t.Context(), g); err == nil || !strings.Contains(err.Error(), want) {
				t.Errorf("grant %s: got %v, want %s", name, err, want)
			}
		}
	}
	grants, err := s.Client.Grants(t.Context(), "")
	if err != nil || len(grants) != 1 || !grants[0].Expires.Equal(first.Expires) {
		t.Errorf("after the refusals the grants are %+v, %v", grants, err)
	}
	for port, want := range map[api.HostPort]api.Code{7100: "", 7101: api.CodeForbidden} {
		if _, err := dev.Explain(t.Context(), api.Question{Node: "n1", Port: port, Protocol: api.TCP, From: netip.MustParseAddr("192.0.2.1")}); api.CodeOf(err) != want {
			t.Errorf("explaining %d: %v", port, err)
		}
	}
	if claims, err := dev.Claims(t.Context(), api.ClaimFilter{}); err != nil || len(claims) != 1 {
		t.Errorf("the token sees %+v, %v", claims, err)
	}
}

func TestManyNarrowGrantsDoNotMakeAWideOne(t *testing.T) {
	_, dev := grantable(t)
	results := make(chan error)
	for i := range 2 * api.MaxGrantSources {
		g := debugGrant(fmt.Sprint("g", i))
		g.From = []api.Source{api.Source(fmt.Sprintf("10.0.%d.0/24", i))}
		go func() {
			_, err := dev.PutGrant(t.Context(), g)
			results <- err
		}()
	}
	codes := map[api.Code]int{}
	for range 2 * api.MaxGrantSources {
		codes[api.CodeOf(<-results)]++
	}
	if codes[api.CodeQuotaExceeded] != api.MaxGrantSources || len(codes) != 2 {
		t.Errorf("the results are %v", codes)
	}
}

func TestAGrantEndsWithItsClaimOrItsTime(t *testing.T) {
	s, dev := grantable(t)
	brief := debugGrant("brief")
	brief.Claim, brief.For = "lobby-1", api.Duration(time.Second)
	_, err := s.Client.PutGrant(t.Context(), brief)
	must(t, err)
	_, err = dev.PutGrant(t.Context(), debugGrant("long"))
	must(t, err)
	must(t, s.Client.Release(t.Context(), "arena-1", ""))
	_, err = s.Client.PutClaim(t.Context(), arena("arena-1", "arena"))
	must(t, err)
	if grants, err := s.Client.Grants(t.Context(), "arena-1"); err != nil || len(grants) > 0 {
		t.Errorf("the next holder of the name has %+v, %v", grants, err)
	}
	lab.Eventually(t, "the store to forget both", func() error {
		backup, err := s.Registry.Backup(t.Context())
		if err == nil && backup.Count("grants") > 0 {
			err = fmt.Errorf("it has %d", backup.Count("grants"))
		}
		return err
	})
}
