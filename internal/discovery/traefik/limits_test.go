package traefik

import (
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"strings"
	"testing"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/discovery"
	"github.com/berth/berth/internal/testkit/discoverytest"
)

func routesFor(view View, claims ...api.Claim) (*Config, []string) {
	src := discoverytest.New()
	src.Put(claims...)
	return render(discovery.Instances(src, claims[0].Service), view)
}

func TestAViewChoosesClaims(t *testing.T) {
	claim := labelled("a-1", "tags=Internal, eu", "team=games")
	for view, want := range map[View]bool{
		{}: true, {Tags: "public,eu"}: true, {Tags: "public"}: false, {WithoutTags: "internal"}: false, {WithoutTags: "us"}: true,
		{Labels: "traefik.team=games"}: true, {Labels: "traefik.team=games,zone=a"}: false, {Labels: "traefik.team!=games"}: false, {Labels: "zone!=a"}: true,
	} {
		if routes, _ := routesFor(view, claim); routes.empty() == want {
			t.Errorf("%+v shows the claim: %t", view, !want)
		}
	}
}

func TestTheViewsAreBounded(t *testing.T) {
	providers := Providers{Source: discoverytest.New(), Log: slog.New(slog.DiscardHandler)}
	defer providers.Close()
	for i := range maxViews + 1 {
		if _, err := providers.For(View{Tags: fmt.Sprint(i)}); (api.CodeOf(err) == api.CodeQuotaExceeded) != (i == maxViews) {
			t.Errorf("view %d: %v", i, err)
		}
	}
	for view, want := range map[View]api.Code{{Tags: "0"}: "", {Labels: "team"}: api.CodeInvalid, {Allow: "all"}: api.CodeInvalid} {
		if _, err := providers.For(view); api.CodeOf(err) != want {
			t.Errorf("%+v: got %v, want %q", view, err, want)
		}
	}
}

func TestACanaryWithTheStableRuleGetsNoTraffic(t *testing.T) {
	stable, canary := labelled("a-1"), labelled("a-2", "nomad.canary=true")
	canary.Node = "n6"
	routes, problems := routesFor(View{}, stable, canary)
	if got := slices.Collect(maps.Keys(routes.HTTP.Routers)); len(got) != 1 || len(routes.HTTP.Services["a:default"].LoadBalancer.Servers) != 1 || len(problems) != 1 {
		t.Errorf("got %+v with %q", routes, problems)
	}
}

func TestATokenKeepsToItsHostNames(t *testing.T) {
	token := api.Token{Name: "shop", Hosts: []string{"shop.example.com", "*.team.example.com"}}
	const rule = "http.routers.r.rule="
	for label, want := range map[string]bool{
		rule + "Host(`Shop.example.com`) && PathPrefix(`/a`)":                           true,
		rule + "Path(`/a`) && (Host(`shop.example.com`) || Host(`a.team.example.com`))": true,
		"tcp.routers.r.rule=HostSNI(`shop.example.com`)":                                true,
		"frontend.rule=Host:shop.example.com":                                           true,
		"enable=false":                                                                  true,
		"enable=true":                                                                   false, // the host is the service's name
		rule + "Host(`bank.example.com`)":                                               false,
		rule + "Host(`myteam.example.com`)":                                             false,
		rule + "Host(`shop.example.com`, `bank.example.com`)":                           false,
		rule + "Host(`shop.example.com`) || Path(`/`)":                                  false,
		rule + "!Host(`shop.example.com`)":                                              false,
		rule + "Host(`shop.example.com`) && !Host(`bank.example.com`)":                  false,
		rule + "HostRegexp(`shop.example.com`)":                                         false,
		"tcp.routers.r.rule=HostSNI(`*`)\ntcp.routers.r.entrypoints=db":                 false,
		"udp.routers.r.entrypoints=dns":                                                 false,
	} {
		if err := CheckHosts(token, labelled("a-1", strings.Split(label, "\n")...)); (err == nil) != want {
			t.Errorf("%s: got %v", label, err)
		}
	}
	if CheckHosts(token, labelled("a-1", rule+"Host(`shop.example.com`)", "http.routers.r.tls.domains[0].sans=bank.example.com")) == nil {
		t.Error("it may ask for another's certificate")
	}
}

func TestAHealthCheckAtAnotherAddressIsRefused(t *testing.T) {
	routes, problems := routesFor(View{}, labelled("a-1", "http.services.s.loadbalancer.healthcheck.port=name:peer"))
	if !routes.empty() || !strings.Contains(fmt.Sprint(problems), "only at the server's address") {
		t.Errorf("got %+v with %q", routes, problems)
	}
}
