package server_test

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/control/ledger"
	"github.com/berth/berth/internal/testkit/lab"
)

func serviceGrant() api.Grant {
	return api.Grant{Name: "fleet", Service: "arena", Port: "debug", From: []api.Source{"198.51.100.7"}, For: hour}
}

func TestAGrantForAServiceIsHeldToTheCallersLimits(t *testing.T) {
	_, dev := grantable(t)
	for want, change := range map[string]func(*api.Grant){
		"for at most 1h":             func(g *api.Grant) { g.For++ },
		"connections are kept open":  func(g *api.Grant) { g.KeepOpen = api.Duration(time.Second) },
		`"default" is not grantable`: func(g *api.Grant) { g.Port = "game" },
		`is in range "vault"`:        func(g *api.Grant) { g.Port = "admin" },
		"limited to the services":    func(g *api.Grant) { g.Service = "lobby" },
		`has no port "debgu"`:        func(g *api.Grant) { g.Port = "debgu" },
		"0.0.0.0/0 is":               func(g *api.Grant) { g.From = []api.Source{"any"} },
		"give one of them":           func(g *api.Grant) { g.Claim = "arena-1" },
	} {
		g := serviceGrant()
		change(&g)
		if _, err := dev.PutGrant(t.Context(), g); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %s", err, want)
		}
	}
	g := serviceGrant()
	g.Port, g.Ranges, g.Tenants = "", []string{"vault"}, []string{"other"}
	for i := range api.MaxGrantSources + 1 {
		g.Name = fmt.Sprint("g", i)
		made, err := dev.PutGrant(t.Context(), g)
		if i == api.MaxGrantSources {
			if api.CodeOf(err) != api.CodeQuotaExceeded {
				t.Errorf("one network too many: %v", err)
			}
		} else if err != nil || fmt.Sprint(made.Ranges, made.Tenants) != "[tools] [admin]" {
			t.Fatalf("got %+v, %v", made, err)
		}
	}
}

func TestTheHistoryHasAServicesGrantAtThePortsOfItsClaims(t *testing.T) {
	s, dev := grantable(t)
	_, err := dev.PutGrant(t.Context(), serviceGrant())
	must(t, err)
	must(t, s.Client.RevokeTokenAndGrants(t.Context(), "dev"))
	claim, err := s.Client.Claim(t.Context(), "arena-1")
	must(t, err)
	page, err := s.Registry.History(t.Context(), ledger.PastQuery{Caller: api.Token{Role: api.RoleAdmin}, Port: claim.Ports[0].HostPort, Since: time.Now().Add(-time.Hour), Limit: 10})
	must(t, err)
	if e := page.Items[0]; !strings.HasPrefix(e.Where(), "service arena:debug") || e.By != "dev" || e.How != "removed" || e.EndedBy != api.AdminToken {
		t.Errorf("the latest entry is %+v", e)
	}
}

func TestANodeHasAServicesGrantWhileItHasAClaimThatItCovers(t *testing.T) {
	s, _ := grantable(t)
	host := s.ClientFor(t, s.Token(t, api.Token{Name: api.HostToken("n2"), Role: api.RoleHost, Nodes: []string{"n2"}}))
	other := s.ClientFor(t, s.Token(t, api.Token{Name: "other", Role: api.RoleWorkload}))
	events := make(chan api.Event, 100)
	go func() {
		_ = s.Registry.Watch(t.Context(), api.Token{Role: api.RoleAdmin}, api.WatchFilter{Node: "n2", Access: true}, func(some ...api.Event) error {
			for _, e := range some {
				events <- e
			}
			return nil
		}) // it ends with the test
	}()
	var view api.View
	has := func(claims int, grants string) {
		t.Helper()
		for view.Apply(<-events); len(view.Claims) != claims; {
			view.Apply(<-events)
		}
		if got := strings.Join(slices.Collect(maps.Keys(view.Grants)), " "); got != grants {
			t.Errorf("with the claims %v, the node has the grants %q, want %q", slices.Collect(maps.Keys(view.Claims)), got, grants)
		}
	}
	onN2 := func(name string) api.Claim {
		c := arena(name, "arena")
		c.Node = "n2"
		return c
	}
	has(0, "")
	_, err := s.Client.PutGrant(t.Context(), serviceGrant())
	must(t, err)
	_, err = other.PutClaim(t.Context(), onN2("squatter"))
	must(t, err)
	has(1, "")
	for i, name := range []string{"a", "b"} {
		_, err = host.PutClaim(t.Context(), onN2(name))
		must(t, err)
		has(2+i, "fleet")
	}
	must(t, host.Release(t.Context(), "a", ""))
	has(2, "fleet")
	must(t, host.Release(t.Context(), "b", ""))
	has(1, "")
}

func TestMeIsTakenFromAHeaderOnlyForTrustedProxies(t *testing.T) {
	s, _ := grantable(t)
	for _, c := range []struct {
		trusted         []api.Source
		forwarded, want string
	}{
		{nil, "", `\["127.0.0.1"\].*loopback`},
		{nil, "198.51.100.7", `\["127.0.0.1"\].*not among trustedProxies`},
		{[]api.Source{"127.0.0.1"}, "198.51.100.7", `\["198.51.100.7"\] \[\]`},
		{[]api.Source{"127.0.0.1"}, "192.0.2.1, 198.51.100.7:4711", `\["198.51.100.7"\]`},
		{[]api.Source{"127.0.0.1", "10.9.0.0/24"}, "198.51.100.7, 10.9.0.2", `\["198.51.100.7"\] \[\]`},
		{[]api.Source{"127.0.0.1"}, "2001:db8::7", `\["2001:db8::7"\].*IP family`},
		{[]api.Source{"127.0.0.1"}, "", "gave no address"},
		{[]api.Source{"127.0.0.1"}, "198.51.100.7, unknown", "gave no address"},
	} {
		_, err := s.Client.Apply(t.Context(), api.Apply{Settings: api.Settings{TrustedProxies: c.trusted}})
		must(t, err)
		request, err := http.NewRequestWithContext(t.Context(), http.MethodPut, s.URL+"/v1/grants/me", strings.NewReader(`{"claim":"arena-1","from":["me"],"for":"7d"}`))
		must(t, err)
		request.Header = http.Header{"Authorization": {"Bearer " + adminSecret}, "X-Forwarded-For": {c.forwarded}}
		reply, err := http.DefaultClient.Do(request)
		must(t, err)
		body, err := io.ReadAll(reply.Body)
		var g struct{ From, Warnings []string }
		must(t, errors.Join(err, reply.Body.Close(), json.Unmarshal(body, &g)))
		if got := fmt.Sprintf("%q %q %s", g.From, g.Warnings, body); !regexp.MustCompile(c.want).MatchString(got) {
			t.Errorf("trusting %v, with the header %q: got %s, want %s", c.trusted, c.forwarded, got, c.want)
		}
	}
}

func TestAWatchEndsWithItsToken(t *testing.T) {
	s, _ := cluster(t)
	secret := s.Token(t, api.Token{Name: "brief", Role: api.RoleReader, For: api.Duration(time.Second)})
	ctx, cancel := context.WithTimeout(t.Context(), 3*api.PingInterval)
	defer cancel()
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, s.URL+"/v1/watch", nil)
	must(t, err)
	request.Header.Set("Authorization", "Bearer "+secret)
	reply, err := http.DefaultClient.Do(request)
	must(t, err)
	body, err := io.ReadAll(reply.Body)
	if err := errors.Join(err, reply.Body.Close()); err != nil || !strings.Contains(string(body), "snapshot") {
		t.Errorf("the watch gave %.100s, and ended with %v", body, err)
	}
	lab.Eventually(t, "the token to be forgotten", func() error {
		tokens, err := s.Client.Tokens(t.Context())
		if slices.ContainsFunc(tokens, func(token api.Token) bool { return token.Name == "brief" }) {
			return errors.New("it is listed")
		}
		return err
	})
}
