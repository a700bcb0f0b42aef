package traefik

import (
	"context"
	"encoding/json"
	"log/slog"
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/testkit/discoverytest"
)

// labelled returns an enabled claim with labels given as lines of key=value,
// less the leading "traefik.".
func labelled(name string, lines ...string) api.Claim {
	c := discoverytest.Claim(name, "n1",
		api.Port{Name: "game", Protocol: api.UDP, HostPort: 7000},
		api.Port{Name: "http", HostPort: 31000, TargetPort: 80, ServicePort: 10001},
		api.Port{Name: "admin", Aliases: []string{"metrics"}, HostPort: 31001},
		api.Port{Name: "peer", Policy: api.PolicyNone, TargetPort: 9000})
	c.TargetAddress = netip.MustParseAddr("192.168.7.4")
	c.Labels = api.Labels{EnableLabel: "true"}
	for _, line := range lines {
		key, value, _ := strings.Cut(line, "=")
		c.Labels["traefik."+key] = value
	}
	return c
}

func provide(t *testing.T, claims ...api.Claim) (*discoverytest.Source, *Provider) {
	src := discoverytest.New()
	src.Put(claims...)
	p := NewProvider(src, View{}, slog.New(slog.DiscardHandler))
	t.Cleanup(p.Close)
	return src, p
}

func poll(t *testing.T, p *Provider, poller string, wait time.Duration) string {
	t.Helper()
	body, err := p.Poll(context.Background(), poller, wait)
	if err != nil {
		t.Error(err)
	}
	return strings.TrimSpace(string(body))
}

func TestLabels(t *testing.T) {
	const port, use = "http.services.s.loadbalancer.server.port=", "http.routers.r.middlewares="
	for _, c := range []struct {
		name          string
		labels        []string
		want, problem string // parts of the JSON and of the report; no want means no routes
	}{
		{"no more than enable", nil, `{"http":{"routers":{"my_web:default":{"rule":"Host(` + "`my-web`" + `)","service":"my_web:default"}},"services":{"my_web:default":{"loadBalancer":{"servers":[{"url":"http://10.0.0.1:31000"}]}}}}}`, ""},
		{"disabled", []string{"enable=false", "port=80"}, "", ""},
		{"enable is no boolean", []string{"enable=yes"}, "", "not true or false"},
		{"a container port means its host port", []string{port + "80"}, "http://10.0.0.1:31000", ""},
		{"a service port means its host port", []string{port + "10001"}, "http://10.0.0.1:31000", ""},
		{"a port without a host port", []string{port + "9000"}, "http://192.168.7.4:9000", ""},
		{"by index", []string{port + "index:2"}, ":31001", ""},
		{"by alias", []string{port + "name:metrics"}, ":31001", ""},
		{"a number that the claim lacks", []string{port + "22"}, "", "no tcp port with the number 22"},
		{"a port of the wrong protocol", []string{port + "game"}, "", "no tcp port named game"},
		{"an index past the end", []string{port + "index:9"}, "", "index 9"},
		{"an address of its own", []string{"http.services.s.loadbalancer.server.url=http://192.0.2.1"}, "", "comes from its claim"},
		{"a whole router", []string{"http.routers.R.rule=Path(`/a`)", "HTTP.Routers.R.entryPoints=web, websecure", "http.routers.R.priority=7", "http.routers.R.middlewares=auth@file", "http.routers.R.tls=true"},
			`"my_web:R":{"rule":"Path(` + "`/a`" + `)","entryPoints":["web","websecure"],"priority":7,"middlewares":["auth@file"],"service":"my_web:default","tls":{}}`, ""},
		{"domains leave no empty object", []string{"http.routers.r.tls.domains[1].main=*.example.com"}, `"tls":{"domains":[{"main":"*.example.com"}]}`, ""},
		{"scheme and sticky", []string{"http.services.s.loadbalancer.server.scheme=h2c", "http.services.s.loadbalancer.sticky.cookie.name=id"}, `[{"url":"h2c://10.0.0.1:31000"}],"sticky":{"cookie":{"name":"id"}}`, ""},
		{"TCP alone", []string{"tcp.routers.r.rule=HostSNI(`*`)", "tcp.routers.r.entrypoints=db"}, `{"tcp":{"routers"`, ""},
		{"TCP for one host name", []string{"tcp.routers.r.rule=HostSNI(`db.example.com`)", "tcp.routers.r.tls=true"}, `{"tcp":{"routers"`, ""},
		{"TCP that would take every entry point", []string{"tcp.routers.r.rule=HostSNI(`*`)"}, "", "name its entrypoints"},
		{"the same with TLS", []string{"tcp.routers.r.rule=HostSNI(`*`)", "tcp.routers.r.tls=true"}, "", "name its entrypoints"},
		{"the same by the caller's address", []string{"tcp.routers.r.rule=ClientIP(`10.0.0.0/8`)"}, "", "name its entrypoints"},
		{"UDP that would take every entry point", []string{"udp.routers.r.service=s", "udp.services.s.loadbalancer.server.port=game"}, "", "name its entrypoints"},
		{"Consul's mesh is not gone round", []string{"consulcatalog.connect=true"}, "", "would go round the mesh"},
		{"by no kind of router", []string{"consulCatalog.Connect=True", "http.routers.r.rule=Host(`a`)", "tcp.routers.r.rule=HostSNI(`a`)", "tcp.routers.r.entrypoints=db", "udp.routers.r.entrypoints=game"}, "", "would go round the mesh"},
		{"nor by a Traefik 1 segment", []string{"consulcatalog.connect=true", "a.port=80"}, "", "would go round the mesh"},
		{"a wish for the mesh that is no boolean", []string{"consulcatalog.connect=yes"}, "", "not true or false"},
		{"a misspelt wish for the mesh", []string{"consulcatalog.conect=true"}, "", "every route is left out"},
		{"one under the wrong provider", []string{"nomad.connect=true"}, "", "would go round the mesh"},
		{"no wish for the mesh", []string{"consulcatalog.connect=false"}, "http://10.0.0.1:31000", ""},
		{"Traefik 1's redirect to HTTPS is not dropped", []string{"frontend.redirect.entryPoint=https"}, "", "restricts access"},
		{"nor its other spelling", []string{"frontend.headers.SSLRedirect=true"}, "", "restricts access"},
		{"nor its list of hosts", []string{"frontend.headers.allowedHosts=a"}, "", "restricts access"},
		{"TCP without a rule", []string{"tcp.routers.r.entrypoints=db"}, "", "needs a rule"},
		{"UDP takes the first UDP port", []string{"udp.routers.r.entrypoints=game"}, `{"address":"10.0.0.1:7000"}`, ""},
		{"a Traefik 2 rule", []string{"http.routers.r.rule=Host(`a`,`b`)"}, `"ruleSyntax":"v2"`, ""},
		{"a repeat in a pattern is not Traefik 2's", []string{"http.routers.r.rule=HostRegexp(`a{2,3}`)"}, "`)\",\"service\"", ""},
		{"a Traefik 1 rule", []string{"frontend.rule=Host:a,b; PathPrefixStrip:/x"}, "(Host(`a`) || Host(`b`)) && PathPrefix(`/x`)\",\"middlewares\":[\"my_web:default:0\"]", ""},
		{"Traefik 1's port wins over its index", []string{"portIndex=2", "port=80", "protocol=https"}, "https://10.0.0.1:31000", ""},
		{"Traefik 1's segments", []string{"protocol=https", "a.portIndex=1", "b.portIndex=2", "b.frontend.rule=Host:b"}, `"my_web:b":{"loadBalancer":{"servers":[{"url":"https://10.0.0.1:31001"}]}}`, ""},
		{"Traefik 1's authentication is not dropped", []string{"frontend.auth.basic=a:b"}, "", "restricts access"},
		{"a value cannot leave its rule", []string{"frontend.rule=Host:a`) || PathPrefix(`/"}, "", "without backticks"},
		{"an unbalanced rule", []string{"http.routers.r.rule=Host(`a`"}, "", "does not parse"},
		{"an unknown matcher", []string{"http.routers.r.rule=Hots(`a`)"}, "", "Hots is not a matcher"},
		{"a character that YAML refuses", []string{"http.routers.r.rule=Host(`a\u007f`)"}, "", "U+007F"},
		{"a router's name", []string{"http.routers.a@file.rule=Host(`a`)"}, "", "must be 1 to"},
		{"a wrong priority", []string{"http.routers.r.priority=high"}, "", "not a number"},
		{"a misspelt restriction", []string{"http.routers.r.middleware=auth@file"}, "", "a router takes"},
		{"a misspelt collection", []string{"http.routers.r.rule=Host(`a`)", "http.router.r.middlewares=auth@file"}, "", "every http route"},
		{"a restriction without its router's name", []string{"http.routers.middlewares=auth@file"}, "", "every http route"},
		{"a name in two letter cases is one router", []string{"http.routers.Web.rule=Host(`a`)", "http.routers.web.middlewares=auth@file"}, "Host(`a`)\",\"middlewares\":[\"auth@file\"]", ""},
		{"a router names its service in any case", []string{"http.routers.r.service=S", port + "80"}, `"service":"my_web:s"`, ""},
		{"a Traefik 1 segment does not mend a router", []string{"http.routers.r.middleware=auth@file", "r.port=80"}, "", "a router takes"},
		{"Traefik's own services", []string{"http.routers.r.service=api@internal"}, "", "claim's own labels"},
		{"a middleware of the labels", []string{use + "M", "http.middlewares.m.compress=true"}, `{"compress":{}}`, ""},
		{"named as Marathon's provider had it", []string{use + "m@marathon", "http.middlewares.m.headers.customRequestHeaders.X-Team="}, `{"X-Team":""}`, ""},
		{"one that only Marathon's provider had", []string{use + "auth@marathon"}, "", `do not define middleware "auth@marathon"`},
		{"one that Traefik may get from Nomad", []string{use + "auth@nomad"}, `["auth@nomad"]`, "only if Traefik itself has the provider nomad"},
		{"a misspelt option of it", []string{use + "m", "http.middlewares.m.ipallowlist.sourcerang=10.0.0.0/8"}, "", "no option of a Traefik"},
		{"two types in one", []string{use + "m", "http.middlewares.m.compress=true", "http.middlewares.m.retry.attempts=2"}, "", "has one type"},
		{"one with no value", []string{use + "m", "http.middlewares.m.stripprefix.prefixes="}, "", "no value"},
		{"one that is turned off", []string{use + "m", "http.middlewares.m.compress=false"}, "", "no value"},
		{"a chain that leads to itself", []string{use + "m", "http.middlewares.m.chain.middlewares=m"}, "", "leads to itself"},
		{"one that reads a file", []string{use + "c", "http.middlewares.c.chain.middlewares=m", "http.middlewares.m.basicauth.usersfile=/etc/shadow"}, "", "allow=usersfile"},
		{"a plugin", []string{use + "m", "http.middlewares.m.plugin.p.x=y"}, "", "only Traefik's own files"},
		{"a service's middleware is not dropped", []string{"http.services.s.middlewares=auth@file"}, "", "only on routers"},
		{"a health check's port is the claim's", []string{"http.services.s.loadbalancer.healthcheck.port=name:admin"}, `"healthCheck":{"port":31001}`, ""},
		{"and no other", []string{"http.services.s.loadbalancer.healthcheck.port=22"}, "", "healthcheck.port: the claim has no"},
		{"a Unicode class is not Traefik 2's", []string{"http.routers.r.rule=HostRegexp(`^\\p{L}+\\x{e9}`)"}, "`)\",\"service\"", ""},
		{"an unsupported option", []string{"backend.maxconn.amount=3"}, ":31000", "is ignored"},
	} {
		t.Run(c.name, func(t *testing.T) {
			claim := labelled("my_web-1", c.labels...)
			_, p := provide(t, claim)
			if got := poll(t, p, "", 0); !strings.Contains(got, c.want) || c.want == "" && got != "{}" {
				t.Errorf("got %s\nwant %s", got, c.want)
			}
			if got := strings.Join(Check(claim), "\n"); !strings.Contains(got, c.problem) || c.problem == "" && got != "" {
				t.Errorf("reported %q, want %q", got, c.problem)
			}
		})
	}
}

func TestNothingIsRoutedUnasked(t *testing.T) {
	unasked, idle, hostile := labelled("a-1", "port=80"), labelled("b-1"), labelled("c-1")
	delete(unasked.Labels, EnableLabel)
	idle.Ready = new(false)
	hostile.Labels[HostLabel] = "x`) || PathPrefix(`/"
	_, p := provide(t, unasked, idle, hostile)
	if got := poll(t, p, "", 0); got != "{}" {
		t.Errorf("got %s", got)
	}
	if len(Check(unasked)) != 1 || len(Check(hostile)) != 1 {
		t.Errorf("reported %q and %q", Check(unasked), Check(hostile))
	}
}

func TestServicesKeepApartAndTheNewestClaimWins(t *testing.T) {
	older, newer := labelled("a-1", "http.routers.web.rule=Host(`old`)"), labelled("a-2", "http.routers.web.rule=Host(`new`)")
	newer.Node, newer.Created = "n6", time.Now()
	_, p := provide(t, older, newer, labelled("b-1", "http.routers.web.rule=Host(`b`)"), labelled("c-1", "http.routers.web.rule=("))
	var got Config
	if err := json.Unmarshal([]byte(poll(t, p, "", 0)), &got); err != nil {
		t.Fatal(err)
	}
	routers, servers := got.HTTP.Routers, got.HTTP.Services["a:default"].LoadBalancer.Servers
	if len(routers) != 2 || routers["a:web"].Rule != "Host(`new`)" || routers["b:web"].Rule != "Host(`b`)" || len(servers) != 2 || servers[0].URL != "http://[fd00::6]:31000" {
		t.Errorf("got %+v", got)
	}
}

func TestLongPoll(t *testing.T) {
	src, p := provide(t, labelled("a-1"))
	first := poll(t, p, "one", time.Hour)
	if other := poll(t, p, "two", time.Hour); other != first {
		t.Fatalf("a new poller got %s", other)
	}
	if again := poll(t, p, "one", time.Millisecond); again != first {
		t.Fatalf("a poll that timed out got %s", again)
	}
	held := make(chan string)
	go func() { held <- poll(t, p, "one", time.Hour) }()
	reads := src.Reads()
	src.Put(discoverytest.Claim("unrouted-1", "n1"))
	for src.Reads() == reads {
		time.Sleep(time.Millisecond)
	}
	src.Put(labelled("b-1"))
	if got := <-held; !strings.Contains(got, "b:default") {
		t.Fatalf("the poll ended before the routes changed: %s", got)
	}
	if got := src.Reads() - reads; got != 2 {
		t.Errorf("two changes read %d services", got)
	}
	if got := poll(t, p, "two", time.Hour); !strings.Contains(got, "b:default") {
		t.Errorf("a change between two polls was missed: %s", got)
	}
}

func TestAnErrorInsteadOfNoRoutes(t *testing.T) {
	src, p := provide(t, labelled("a-1"))
	for _, lose := range []func(){src.Unload, src.CutOff} {
		lose()
		if _, err := p.Poll(context.Background(), "", 0); api.CodeOf(err) != api.CodeUnavailable {
			t.Errorf("got %v", err)
		}
	}
	if src.Reads() != 0 {
		t.Error("services were read before anybody could be answered")
	}
}

func FuzzLabels(f *testing.F) {
	f.Add("http.routers.r.rule", "Host(`a`)", "a.frontend.rule", "PathStrip:/a")
	f.Add("http.routers.r.tls.domains[2].sans", "", "tcp.services.s.loadbalancer.server.port", "index:1")
	f.Add("http.routers.r.middlewares", "m", "http.middlewares.m.rateLimit.sourceCriterion.ipStrategy.depth", "1")
	f.Fuzz(func(t *testing.T, k1, v1, k2, v2 string) {
		_, p := provide(t, labelled("a-1", k1+"="+v1, k2+"="+v2))
		got := poll(t, p, "", 0)
		var config Config
		if err := json.Unmarshal([]byte(got), &config); err != nil || checkText(got) != nil {
			t.Fatalf("unreadable: %q", got)
		}
		for name, r := range config.HTTP.Routers {
			if !strings.HasPrefix(name, "a:") || len(config.HTTP.Services[r.Service].LoadBalancer.Servers) == 0 {
				t.Fatalf("router %q leads nowhere: %s", name, got)
			}
		}
	})
}
