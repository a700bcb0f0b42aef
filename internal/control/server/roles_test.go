package server_test

import (
	"encoding/json"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/berth/berth/api"
	"github.com/berth/berth/client"
	"github.com/berth/berth/internal/testkit/servertest"
)

const adminSecret = "the-admin-secret"

// cluster has the nodes n1 and n2, and a token of each role, named after it.
// The node and workload tokens are limited to n1, as is docker, which may make Docker's claims.
func cluster(t *testing.T) (*servertest.Server, map[string]string) {
	s := servertest.StartWith(t, servertest.Options{AdminSecret: adminSecret})
	s.AddRange(t, "default", "7000-7099")
	s.AddNode(t, "n1", "10.0.0.1")
	s.AddNode(t, "n2", "10.0.0.2")
	return s, map[string]string{
		"admin":    adminSecret,
		"adapter":  s.Token(t, api.Token{Name: "adapter", Role: api.RoleAdapter}),
		"workload": s.Token(t, api.Token{Name: "workload", Role: api.RoleWorkload, Nodes: []string{"n1"}}),
		"docker":   s.Token(t, api.Token{Name: "docker", Role: api.RoleWorkload, Nodes: []string{"n1"}, ManagedBy: api.ManagedByDocker}),
		"node":     s.Token(t, api.Token{Name: "node", Role: api.RoleNode, Nodes: []string{"n1"}}),
		"access":   s.Token(t, api.Token{Name: "access", Role: api.RoleAccess}),
		"reader":   s.Token(t, api.Token{Name: "reader", Role: api.RoleReader}),
	}
}

const (
	anyone   = "nobody " + anyToken
	anyToken = "access " + mostTokens
	// mostTokens are all but those of role access.
	mostTokens = "adapter workload docker node reader"
)

// access says who, besides the admin, is let through. ROLE stands for the caller.
func access() [][3]string {
	return [][3]string{
		{"GET /healthz", "", anyone},
		{"GET /readyz", "", anyone},
		{"GET /openapi.json", "", anyToken},
		{"GET /metrics", "", "adapter reader"},
		{"GET /v1/info", "", anyToken},
		{"GET /v1/sign-in", "", anyone},
		{"POST /v1/sign-in", " {}", anyone},
		{"DELETE /v1/sign-in", "", "access reader"},
		{"POST /v1/sign-ins", " {}", anyone},
		{"GET /v1/sign-ins", "", ""},
		{"DELETE /v1/sign-ins/{name}", "dev@example.com", ""},
		{"GET /v1/servers", "", "adapter reader"},
		{"GET /v1/backup", "", ""},
		{"GET /v1/cluster", "", anyToken},
		{"POST /v1/cluster/ca", "", ""},
		{"POST /v1/cluster/recover", "", ""},
		{"POST /v1/hosts", " {}", ""},
		{"POST /v1/servers", " {}", ""},
		{"DELETE /v1/servers/{name}", "n1", ""},
		{"GET /v1/watch", "", mostTokens},
		{"GET /v1/watch", "?node=n2", "adapter reader"},

		{"GET /v1/ranges", "", anyToken},
		{"GET /v1/ranges/{name}", "default", anyToken},
		{"PUT /v1/ranges/{name}", `new {"ports":"9000"}`, ""},
		{"DELETE /v1/ranges/{name}", "new", ""},
		{"POST /v1/apply", ` {"dryRun":true}`, ""},
		{"GET /v1/usage", "?node=n1", mostTokens},
		{"GET /v1/usage", "", "adapter reader"},
		{"GET /v1/reservations", "", "adapter reader"},
		{"PUT /v1/reservations/{name}", `ROLE {"range":"default"}`, "adapter"},
		{"POST /v1/reservations", ` {"items":[]}`, "adapter"},
		{"POST /v1/reservations/{name}/preview", `ROLE {"range":"default"}`, "adapter reader"},
		{"DELETE /v1/reservations/{name}", "admin", ""},
		{"DELETE /v1/reservations/{name}", "ROLE", "adapter"},

		{"GET /v1/claims", "", anyToken},
		{"GET /v1/claims", "?node=n2", "access adapter reader"},
		{"PUT /v1/claims/{name}", `ROLE {"node":"n1","ports":[{}]}`, "adapter workload"},
		{"PUT /v1/claims/{name}", `ROLE-2 {"node":"n2","ports":[{}]}`, "adapter"},
		{"PUT /v1/claims/{name}", `ROLE-observed {"node":"n1","managedBy":"nomad","ports":[{"hostPort":80}]}`, "adapter"},
		{"PUT /v1/claims/{name}", `ROLE-forward {"node":"n1","targetAddress":"10.9.0.1","ports":[{}]}`, "adapter"},
		{"PUT /v1/claims/{name}", `ROLE.n1 {"node":"n1","managedBy":"docker","ports":[{"hostPort":80}]}`, "adapter docker"},
		{"PUT /v1/claims/{name}", `ROLE.n2 {"node":"n2","managedBy":"docker","ports":[{"hostPort":80}]}`, "adapter"},
		// The name is one that n2 may need.
		{"PUT /v1/claims/{name}", `ROLE-named.n2 {"node":"n1","managedBy":"docker","ports":[{"hostPort":80}]}`, "adapter"},
		{"PUT /v1/claims/{name}", `ROLE-nomad.n1 {"node":"n1","managedBy":"nomad","ports":[{"hostPort":80}]}`, "adapter"},
		{"PUT /v1/claims/{name}", `ROLE-granted.n1 {"node":"n1","ports":[{}]}`, "adapter workload"},
		{"PUT /v1/claims/{name}", `ROLE-local.n1 {"node":"n1","managedBy":"docker","ports":[{"hostPort":81,"hostAddress":"127.0.0.1"}]}`, "adapter docker"},
		{"PUT /v1/claims/{name}", `ROLE-at-n2.n1 {"node":"n1","managedBy":"docker","ports":[{"hostPort":80,"hostAddress":"10.0.0.2"}]}`, "adapter"},
		{"PUT /v1/claims/{name}", `ROLE-to-n2.n1 {"node":"n1","managedBy":"docker","targetAddress":"10.0.0.2","ports":[{"policy":"none","targetPort":80}]}`, "adapter"},
		{"PUT /v1/claims/{name}", `ROLE.n1 {"node":"n1","managedBy":"docker","targetAddress":"10.0.0.2","ports":[{"hostPort":80}]}`, "adapter"},
		{"PUT /v1/claims/{name}", `ROLE-twin.n1 {"node":"n1","managedBy":"docker","ports":[{"hostPort":80,"twinPort":22}]}`, "adapter"},
		{"GET /v1/claims/{name}", "workload", "access adapter workload node reader"},
		{"GET /v1/claims/{name}", "adapter.n2", "access adapter reader"},
		{"PUT /v1/claims/{name}", `adapter.n2 {"node":"n2","managedBy":"docker","ready":false,"ports":[{"hostPort":80}]}`, "adapter"},
		{"DELETE /v1/claims/{name}", "admin.n2", ""},
		// Another owner's claims.
		{"GET /v1/claims/{name}", "admin", "access adapter node reader"},
		{"GET /v1/claims/{name}/access", "admin", "access adapter node reader"},
		{"GET /v1/wait", "?claim=admin", "access adapter node reader"},
		{"GET /v1/claims/{name}", "admin-2", "access adapter reader"},
		{"PUT /v1/claims/{name}", `admin {"node":"n1","ready":false,"ports":[{}]}`, ""},
		{"PUT /v1/claims/{name}", `workload {"node":"n1","ready":false,"ports":[{}]}`, "workload"},
		{"PUT /v1/ranges/{name}", `default {"ports":"7000-7099","grantable":"1h"}`, ""},
		{"PUT /v1/grants/{name}", `ROLE {"claim":"admin","from":["192.0.2.7"],"for":"1h"}`, "access"},
		{"GET /v1/grants", "", "access adapter node reader"},
		{"GET /v1/watch", "?access=true", "adapter node reader"},
		// Another owner's grant.
		{"PUT /v1/grants/{name}", `admin {"claim":"admin","from":["192.0.2.8"],"for":"1h"}`, ""},
		{"DELETE /v1/grants/{name}", "admin", ""},
		{"DELETE /v1/grants/{name}", "ROLE", "access"},
		{"PUT /v1/sources/{name}", `ROLE {"networks":["192.0.2.7"]}`, ""},
		{"GET /v1/sources", "", "adapter docker node reader"},
		{"GET /v1/sources/{name}", "admin", "adapter docker node reader"},
		{"DELETE /v1/sources/{name}", "admin", ""},
		{"PUT /v1/bans/{name}", `ROLE {"from":["192.0.2.7"]}`, ""},
		{"GET /v1/bans", "", "adapter node reader"},
		{"DELETE /v1/bans/{name}", "admin", ""},
		{"DELETE /v1/claims/{name}", "admin-2", ""},
		{"DELETE /v1/claims/{name}", "admin", "node"},
		{"DELETE /v1/claims/{name}", "ROLE.n1", "adapter workload docker node"},
		{"DELETE /v1/claims/{name}", "ROLE", "adapter workload docker node"},

		{"GET /v1/wait", "?node=n1", anyToken},
		{"GET /v1/wait", "?node=n2", "access adapter reader"},
		{"GET /v1/explain", "?node=n1&port=7099&from=10.1.0.7", "adapter node reader"},
		{"GET /v1/explain", "?node=10.0.0.2&port=7099&from=10.1.0.7", "adapter reader"},
		{"GET /v1/history", "", anyToken},
		{"GET /v1/history", "?node=n2", "access adapter reader"},
		{"GET /v1/overview/doors", "", "access"},
		{"GET /v1/overview", "", mostTokens},
		{"GET /v1/overview/services", "", mostTokens},
		{"GET /v1/overview/address", "?source=10.1.0.7", "adapter node reader"},
		{"GET /v1/overview/visitor", "", anyToken},
		{"GET /v1/nodes", "", mostTokens},
		{"GET /v1/nodes/{name}", "n1", mostTokens},
		{"GET /v1/nodes/{name}", "n2", "adapter reader"},
		{"GET /v1/nodes/{name}/ports", "n1", "adapter node reader"},
		{"GET /v1/nodes/{name}/ports", "n2", "adapter reader"},
		{"PUT /v1/nodes/{name}", `n1 {"address":"10.0.0.1"}`, "adapter"},
		{"PUT /v1/nodes/{name}", `n2 {"address":"10.0.0.2"}`, "adapter"},
		{"POST /v1/nodes/{name}/join", `n1 {"node":{"address":"10.0.0.1"},"agent":{"id":"a"}}`, "adapter node"},
		{"POST /v1/nodes/{name}/join", `n2 {"node":{"address":"10.0.0.2"},"agent":{"id":"a"}}`, "adapter"},
		{"POST /v1/nodes/{name}/heartbeat", `n1 {"agent":"a"}`, "adapter node"},
		{"POST /v1/nodes/{name}/heartbeat", `n2 {"agent":"a"}`, "adapter"},
		{"POST /v1/nodes/{name}/report", `n1 {"id":"r","agent":"a"}`, "adapter node"},
		{"POST /v1/nodes/{name}/report", `n2 {"id":"r","agent":"a"}`, "adapter"},
		{"POST /v1/nodes/{name}/holdings", "n1 {}", "adapter"},
		{"POST /v1/nodes/{name}/recover", "n1", ""},
		{"PUT /v1/nodes/{name}/drain", "n1", "adapter"},
		{"DELETE /v1/nodes/{name}/drain", "n1", "adapter"},
		{"DELETE /v1/nodes/{name}", "n1", "adapter"},

		{"PUT /v1/adapters/{name}", `ROLE {"within":"1m"}`, "adapter"},
		{"PUT /v1/adapters/{name}", `admin {"within":"1m"}`, ""},
		{"GET /v1/adapters", "", "adapter node reader"},
		{"DELETE /v1/adapters/{name}", "adapter", ""},

		{"GET /v1/services", "", mostTokens},
		{"GET /v1/services/{name}", "web", mostTokens},
		{"GET /v1/traefik", "", "adapter reader"},
		{"GET /v1/prometheus", "", "adapter reader"},

		{"POST /v1/identities", ` {"service":"web","csr":` + strconv.Quote(csr) + `}`, "adapter workload"},

		{"GET /v1/tokens", "", ""},
		{"POST /v1/tokens", ` {"name":"new","role":"admin"}`, ""},
		{"PUT /v1/tokens/{name}", `own {"role":"admin","secret":"0123456789-0123456789-0123456789"}`, ""},
		{"DELETE /v1/tokens/{name}", "new", ""},
	}
}

func TestEveryRouteWithEveryRole(t *testing.T) {
	s, secrets := cluster(t)
	secrets["stranger"] = "berth_UNKNOWN"
	tried := map[string]bool{}
	for _, row := range access() {
		route, allowed := row[0], strings.Fields(row[2]+" admin")
		tried[route] = true
		request := route + row[1]
		if name, body, _ := strings.Cut(row[1], " "); strings.Contains(route, "{name}") {
			request = strings.Replace(route, "{name}", name, 1) + " " + body
		}
		for _, role := range []string{"nobody", "stranger", "reader", "access", "docker", "workload", "adapter", "node", "admin"} {
			got := send(t, s, strings.ReplaceAll(request, "ROLE", role), "Authorization", "Bearer "+secrets[role])
			want := http.StatusForbidden
			if role == "nobody" || role == "stranger" {
				want = http.StatusUnauthorized
			}
			if slices.Contains(allowed, role) || role == "stranger" && slices.Contains(allowed, "nobody") {
				if got.status == http.StatusNotFound && strings.Contains(got.body, "berth up --cluster") {
					continue // it was let through, to a server that is in no cluster
				}
				if strings.Contains(got.body, "nobody can sign in here") || strings.Contains(got.body, "is a token, and no sign-in") {
					continue // or to one that has no provider
				}
				want, got.status = http.StatusOK, got.status/100*100
			}
			got.expect(t, role+": "+request, want, "")
		}
	}

	var document struct {
		Paths map[string]map[string]json.RawMessage
	}
	must(t, json.Unmarshal([]byte(send(t, s, "GET /openapi.json", "Authorization", "Bearer "+adminSecret).body), &document))
	for path, methods := range document.Paths {
		for method := range methods {
			if route := strings.ToUpper(method) + " " + path; !tried[route] {
				t.Errorf("%s is missing from the table", route)
			} else {
				delete(tried, route)
			}
		}
	}
	if len(tried) > 0 {
		t.Errorf("the OpenAPI document lacks %v", tried)
	}
}

func TestListingsAndWatchesShowATokenOnlyItsOwn(t *testing.T) {
	s, secrets := cluster(t)
	for _, c := range [][3]string{{"workload", "own", "n1"}, {"admin", "neighbour", "n1"}, {"admin", "far", "n2"}} {
		_, err := s.ClientFor(t, secrets[c[0]]).PutClaim(t.Context(), api.Claim{Name: c[1], Node: c[2], Ports: []api.Port{{}}})
		must(t, err)
	}
	for role, want := range map[string]int{"workload": 1, "node": 2, "reader": 3} {
		berth := s.ClientFor(t, secrets[role])
		claims, err := berth.Claims(t.Context(), api.ClaimFilter{})
		must(t, err)
		// The watch ends only because the token is revoked.
		var watched []api.Claim
		err = berth.Watch(t.Context(), client.WatchOptions{}, func(e api.Event) error {
			if e.Type != api.EventSnapshot {
				t.Errorf("%s: an event came after the revocation: %+v", role, e)
			}
			watched = e.Claims
			must(t, s.Client.RevokeToken(t.Context(), role))
			s.AddRange(t, "news-"+role, api.Span{First: api.HostPort(want), Last: api.HostPort(want)}.String())
			return nil
		})
		if len(claims) != want || len(watched) != want || api.CodeOf(err) != api.CodeUnauthenticated {
			t.Errorf("%s listed %d claims and watched %d, want %d; the watch ended with %v", role, len(claims), len(watched), want, err)
		}
	}
}
