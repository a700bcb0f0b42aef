package adapter

import (
	"context"
	"fmt"
	"log/slog"
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/moby/moby/api/types/container"
	"github.com/moby/moby/api/types/network"

	"github.com/berth/berth/api"
	"github.com/berth/berth/client"
	"github.com/berth/berth/internal/platform/docker"
	"github.com/berth/berth/internal/testkit/dockertest"
	"github.com/berth/berth/internal/testkit/lab"
	"github.com/berth/berth/internal/testkit/servertest"
)

type world struct {
	*Adapter
	t      *testing.T
	server *servertest.Server
	docker *dockertest.Engine
	log    strings.Builder
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func newWorld(t *testing.T) *world {
	s := servertest.StartWith(t, servertest.Options{AdminSecret: strings.Repeat("s", api.MinSecret)})
	s.AddNode(t, "n1", "10.0.0.1")
	s.AddNode(t, "n2", "10.0.0.2")
	s.AddRange(t, "game", "7000-7099")
	w := &world{t: t, server: s, docker: dockertest.Start(t)}
	engine, err := NewEngine(w.docker.Socket)
	must(t, err)
	w.Adapter = New(Config{Berth: w.clientOf("n1"), Node: "n1", Poll: 10 * time.Millisecond, Log: slog.New(slog.NewTextHandler(&w.log, nil))}, engine)[0]
	return w
}

// clientOf returns a client with a new token for the containers of one node.
func (w *world) clientOf(node string) *client.Client {
	token := api.Token{Name: "docker-" + node, Role: api.RoleWorkload, Nodes: []string{node}, ManagedBy: api.ManagedByDocker}
	return w.server.ClientFor(w.t, w.server.Token(w.t, token))
}

// claims describes every claim on one line.
func (w *world) claims() string {
	claims, err := w.server.Client.Claims(w.t.Context(), api.ClaimFilter{})
	must(w.t, err)
	var lines []string
	for _, c := range claims {
		lines = append(lines, fmt.Sprintf("%s %q %s ready=%t", c.Name, c.Service, c.Ports[0].Span(), c.IsReady()))
	}
	return strings.Join(lines, "; ")
}

func (w *world) expect(claims string, containers ...container.Summary) {
	w.t.Helper()
	w.docker.Set(containers...)
	_, err := w.Sync(w.t.Context())
	must(w.t, err)
	if got := w.claims(); got != claims {
		w.t.Fatalf("the claims are %s, want %s\n%s", got, claims, &w.log)
	}
}

func TestAClaimFollowsItsContainer(t *testing.T) {
	w := newWorld(t)
	web := dockertest.Container("web", 7000)
	web.Names = []string{"/proxy/backend", "/web"}
	for status, ready := range map[string]bool{"Up 1 second (health: starting)": false, "Up 2 seconds (healthy)": true, "Up 3 seconds (unhealthy)": false, "Up 4 seconds": true} {
		web.Status = status
		w.expect(fmt.Sprintf(`docker.web.n1 "web" 7000 ready=%t`, ready), web)
	}
	web.State = container.StatePaused
	w.expect(`docker.web.n1 "web" 7000 ready=false`, web)
	w.expect(`docker.web.n1 "web" 7001 ready=true`, dockertest.Container("web", 7001))
	web.State = container.StateRestarting
	w.expect("", web)
}

func TestAPortOfOneIPFamilyIsPublishedOnlyAtAnAddressOfThatFamily(t *testing.T) {
	w := newWorld(t)
	for _, c := range []struct {
		name, node, second string
		// v4 and v6 are the host ports at 0.0.0.0 and at [::].
		v4, v6            uint16
		endpoints, reason string
	}{
		{"both families", "10.0.0.1", "fd01::1", 7000, 7000, "10.0.0.1:7000", ""},
		{"IPv6 alone", "10.0.0.1", "fd01::1", 0, 7000, "[fd01::1]:7000", ""},
		{"the node loses that address", "10.0.0.1", "", 0, 7000, "", "answers only over IPv6, and node n1 has no such address"},
		{"IPv4 alone", "10.0.0.1", "", 7000, 0, "10.0.0.1:7000", ""},
		{"the node moves to IPv6", "fd01::1", "", 7000, 0, "", "answers only over IPv4, and node n1 has no such address"},
		{"and gets an IPv4 address too", "fd01::1", "10.0.0.1", 7000, 0, "10.0.0.1:7000", ""},
		{"two numbers", "10.0.0.1", "fd01::1", 7000, 7001, "10.0.0.1:7000 [fd01::1]:7001", ""},
		{"two numbers and one address", "10.0.0.1", "", 7000, 7001, "10.0.0.1:7000", `port "tcp-80-2" answers only over IPv6`},
	} {
		node := api.Node{Name: "n1", Address: netip.MustParseAddr(c.node)}
		must(t, node.SecondAddress.UnmarshalText([]byte(c.second)))
		_, err := w.server.Client.PutNode(t.Context(), node)
		must(t, err)
		web := dockertest.Container("web", 0)
		web.Ports[0].PublicPort, web.Ports[1].PublicPort = c.v4, c.v6
		w.expect(`docker.web.n1 "web" 7000 ready=true`, web)

		claim, err := w.Berth.Claim(t.Context(), "docker.web.n1")
		must(t, err)
		service, err := w.Berth.Service(t.Context(), "web", client.ServiceOptions{})
		must(t, err)
		var endpoints []string
		for _, e := range service.Endpoints {
			endpoints = append(endpoints, netip.AddrPortFrom(e.Address, uint16(e.Port)).String())
		}
		status := claim.Status
		if strings.Join(endpoints, " ") != c.endpoints || status.Published != (c.endpoints != "") ||
			!strings.Contains(status.Reason, c.reason) || strings.Contains(status.Reason, "not published") != (c.reason != "") {
			t.Errorf("%s: the endpoints are %q, and the status is %+v", c.name, endpoints, status)
		}
	}
}

func TestABlockThatGrowsIsClaimedAgain(t *testing.T) {
	w := newWorld(t)
	block := func(size uint16) container.Summary {
		c := dockertest.Container("rtp", 7000)
		for i := uint16(1); i < size; i++ {
			c.Ports = append(c.Ports, container.PortSummary{IP: c.Ports[0].IP, PublicPort: 7000 + i, PrivatePort: 80 + i, Type: "tcp"})
		}
		return c
	}
	w.expect(`docker.rtp.n1 "rtp" 7000-7009 ready=true`, block(10))
	w.expect(`docker.rtp.n1 "rtp" 7000-7019 ready=true`, block(20))
}

func TestOnlyLabelsForProxiesPassAndAWrongOneCostsNoPort(t *testing.T) {
	w := newWorld(t)
	web, bad := dockertest.Container("web", 7000), dockertest.Container("bad", 7001)
	web.Labels = map[string]string{"traefik.enable": "true", "password": "secret", "berth.service": "shop"}
	bad.Labels = map[string]string{"berth.service": "a b"}
	w.expect(`docker.bad.n1 "" 7001 ready=true; docker.web.n1 "shop" 7000 ready=true`, web, bad)
	c, err := w.Berth.Claim(t.Context(), "docker.web.n1")
	must(t, err)
	if c.Labels["traefik.enable"] != "true" || c.Labels["password"] != "" || !strings.Contains(w.log.String(), "it is not published") {
		t.Errorf("labels %v, log:\n%s", c.Labels, &w.log)
	}
}

func TestAClashAndAPortInNoRangeAreReportedOnce(t *testing.T) {
	w := newWorld(t)
	_, err := w.server.Client.PutClaim(t.Context(), api.Claim{Name: "arena", Node: "n1", Ports: []api.Port{{HostPort: 7000}}})
	must(t, err)
	for range 2 {
		w.expect(`arena "" 7000 ready=true; docker.db.n1 "db" 5432 ready=true; docker.web.n1 "web" 7000 ready=true`, dockertest.Container("web", 7000), dockertest.Container("db", 5432))
	}
	for _, text := range []string{"Berth has granted to arena", "add the range {name: db, ports: '5432'"} {
		if strings.Count(w.log.String(), text) != 1 {
			t.Errorf("want %q once in:\n%s", text, &w.log)
		}
	}
}

func TestNothingIsFreedWhileDockerFailsNorOnAnotherNode(t *testing.T) {
	w := newWorld(t)
	first := w.Berth
	w.Node, w.Berth = "n2", w.clientOf("n2")
	w.expect(`docker.web.n2 "web" 7000 ready=true`, dockertest.Container("web", 7000))
	w.Node, w.Berth = "n1", first
	const both = `docker.web.n1 "web" 7000 ready=true; docker.web.n2 "web" 7000 ready=true`
	w.expect(both, dockertest.Container("web", 7000))
	w.docker.Fail()
	if _, err := w.Sync(t.Context()); err == nil || w.claims() != both || !strings.Contains(w.Problem(), "asking Docker") {
		t.Errorf("got %v, the problem %q, and the claims %s", err, w.Problem(), w.claims())
	}
	if w.expect(`docker.web.n2 "web" 7000 ready=true`); w.Problem() != "" {
		t.Errorf("the problem stays: %s", w.Problem())
	}
}

func TestAHostsTokenIsRefusedAtAnotherNode(t *testing.T) {
	w := newWorld(t)
	w.docker.Set(dockertest.Container("web", 7000))
	w.Node = "n2"
	if err := w.Run(t.Context()); api.CodeOf(err) != api.CodeForbidden || w.claims() != "" {
		t.Errorf("got %v, and the claims %s", err, w.claims())
	}
}

func TestAHostsTokenClaimsALongNameAndAPortOnLoopback(t *testing.T) {
	w := newWorld(t)
	db := dockertest.Container(strings.Repeat("d", api.MaxName), 5432)
	db.Ports = db.Ports[:1]
	db.Ports[0].IP = netip.MustParseAddr("127.0.0.1")
	db.Labels = map[string]string{"berth.service": "db"}
	w.expect(claimName("n1", db.ID)+` "db" 5432 ready=true`, db)
}

func TestAChangeWithoutAnEventIsFound(t *testing.T) {
	w := newWorld(t)
	ctx, stop := context.WithCancel(t.Context())
	done := make(chan error)
	go func() { done <- w.Run(ctx) }()
	await := func(want string) {
		lab.Eventually(t, want, func() error {
			if got := w.claims(); got != want {
				return fmt.Errorf("the claims are %s", got)
			}
			return nil
		})
	}
	w.docker.Set(dockertest.Container("web", 7000))
	w.docker.Announce()
	await(`docker.web.n1 "web" 7000 ready=true`)
	w.docker.Set(dockertest.Container("next", 7000))
	await(`docker.next.n1 "next" 7000 ready=true`)
	stop()
	must(t, <-done)
}

func TestOnlyASocketOfThisHostIsTaken(t *testing.T) {
	if _, err := NewEngine("tcp://127.0.0.1:1"); err == nil || !strings.Contains(err.Error(), "only this host's") {
		t.Errorf("got %v", err)
	}
}

func TestARefusedClaimIsReportedWithItsReasonAndItsOpenPorts(t *testing.T) {
	w := newWorld(t)
	elsewhere := func(name string, port uint16) container.Summary {
		c := dockertest.Container(name, port)
		c.Ports = c.Ports[:1]
		c.Ports[0].IP = netip.MustParseAddr("198.51.100.1")
		return c
	}
	w.expect("", elsewhere("game", 7000))
	if got := w.Problem(); !strings.Contains(got, "container game") || !strings.Contains(got, "198.51.100.1") || strings.Contains(got, "open to anyone") {
		t.Errorf("in a range, the problem is %q", got)
	}
	w.expect("", elsewhere("game", 7000), elsewhere("odd", 9002))
	for _, text := range []string{"container odd", "2 in all", "198.51.100.1", "host port 9002 is in no range, and open to anyone"} {
		if !strings.Contains(w.Problem(), text) {
			t.Errorf("the problem %q lacks %q", w.Problem(), text)
		}
	}
	if w.expect(""); w.Problem() != "" {
		t.Errorf("the problem stays: %s", w.Problem())
	}
}

func TestAReplacedTokenIsAskedForWithoutARestart(t *testing.T) {
	w := newWorld(t)
	w.expect("")
	must(t, w.server.Client.RevokeToken(t.Context(), "docker-n1"))
	w.clientOf("n1")
	err := w.Run(t.Context())
	if got := w.Problem(); api.CodeOf(err) != api.CodeUnauthenticated || !strings.Contains(got, "--docker-token-file") || !strings.Contains(got, "berth invite --node n1") || strings.Contains(got, "restart") || strings.Contains(got, "BERTH_TOKEN") {
		t.Errorf("got %v, and the problem %q", err, got)
	}
}

func TestAPortOfAKeptRangeIsNotCalledOpen(t *testing.T) {
	w := newWorld(t)
	_, err := w.server.Client.Report(t.Context(), "n1", api.Report{ID: "table/1", KeptRanges: []api.KeptRange{{Name: "db", Ports: api.Spans{{First: 5432, Last: 5432}}}}})
	must(t, err)
	w.expect(`docker.db.n1 "db" 5432 ready=true; docker.odd.n1 "odd" 9000 ready=true`, dockertest.Container("db", 5432), dockertest.Container("odd", 9000))
	if log := w.log.String(); strings.Contains(log, "5432") || !strings.Contains(log, "9000 is in no range") {
		t.Errorf("the log has %s", log)
	}
}

func TestAContainerThatReplacesAnotherOfItsNameGetsAClaimOfItsOwn(t *testing.T) {
	w := newWorld(t)
	uidWith := func(id string) string {
		c := dockertest.Container("web", 7000)
		c.ID = id
		w.expect(`docker.web.n1 "web" 7000 ready=true`, c)
		claim, err := w.server.Client.Claim(t.Context(), "docker.web.n1")
		must(t, err)
		return claim.UID
	}
	if first, same, next := uidWith("a"), uidWith("a"), uidWith("b"); first != same || next == first {
		t.Errorf("the uids are %s and %s for one container, and %s for the next", first, same, next)
	}
}

func TestALabelIsJudgedByTheServersSourcesAlsoAtTheContainersAddress(t *testing.T) {
	w := newWorld(t)
	_, err := w.server.Client.Apply(t.Context(), api.Apply{Ranges: []api.Range{{Name: "rest", Ports: api.OtherPorts(), ManagedBy: api.ManagedByDocker, Permit: []api.Source{"10.0.0.0/8"}}}})
	must(t, err)
	db, address := dockertest.Container("db", 5432), netip.MustParseAddr("172.17.0.2")
	db.Labels = map[string]string{docker.AllowLabel: "office"}
	db.NetworkSettings = &container.NetworkSettingsSummary{Networks: map[string]*network.EndpointSettings{"bridge": {IPAddress: address, Gateway: address.Prev()}}}
	for _, step := range []struct{ office, want, problem string }{{"", "[none]", "no source"}, {"10.1.0.0/24", "[office]", ""}, {"192.0.2.0/24", "[none]", "too wide"}} {
		if step.office != "" {
			_, err := w.server.Client.PutSource(t.Context(), api.NamedSource{Name: "office", Networks: api.NewNetworkSet(netip.MustParsePrefix(step.office))})
			must(t, err)
		}
		w.expect(`docker.db.n1 "db" 5432 ready=true`, db)
		c, err := w.server.Client.Claim(t.Context(), "docker.db.n1")
		must(t, err)
		targets, err := w.Engine.targets(t.Context(), *w.closed.Load())
		must(t, err)
		if problem := c.Labels[api.ContainerProblemLabel]; fmt.Sprint(c.Ports[0].Allow) != step.want || c.Ports[0].Range != "rest" || (problem == "") != (step.problem == "") ||
			!strings.Contains(problem, step.problem) || !strings.Contains(w.log.String(), step.problem) || fmt.Sprint(targets[address].Published[0].Allow) != step.want {
			t.Errorf("with office %q, got %+v and the targets %+v", step.office, c, targets)
		}
	}
}
