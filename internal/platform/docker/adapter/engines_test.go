package adapter

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/moby/moby/api/types/container"
	"github.com/moby/moby/api/types/network"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/platform/docker"
	"github.com/berth/berth/internal/testkit/dockertest"
)

// follow replaces the world's adapters, as a start with other flags does.
func (w *world) follow(standIns ...*dockertest.Engine) []*Adapter {
	var engines []*Engine
	for _, s := range standIns {
		e, err := NewEngine(s.Socket)
		must(w.t, err)
		engines = append(engines, e)
	}
	return New(w.Config, engines...)
}

// syncAll makes a pass with each adapter, and returns the uid of each claim by its first port.
func (w *world) syncAll(all []*Adapter) map[api.HostPort]string {
	for _, a := range all {
		_, _ = a.Sync(w.t.Context()) // some engines are meant to fail
	}
	claims, err := w.server.Client.Claims(w.t.Context(), api.ClaimFilter{})
	must(w.t, err)
	uids := map[api.HostPort]string{}
	for _, c := range claims {
		uids[c.Ports[0].HostPort] = c.Name + " " + c.UID
	}
	return uids
}

func withID(id string, c container.Summary) container.Summary {
	c.ID = id
	return c
}

func TestEachEngineKeepsItsOwnClaims(t *testing.T) {
	w := newWorld(t)
	first, second := w.docker, dockertest.Start(t)
	first.Set(withID("a", dockertest.Container("web", 7000)))
	second.Set(withID("b", dockertest.Container("web", 7001)))
	all := w.follow(first, second)
	before := w.syncAll(all)
	if len(before) != 2 || !strings.HasPrefix(before[7000], "docker.web.n1 ") {
		t.Fatalf("the claims are %v", before)
	}
	unchanged := func(when string, all []*Adapter) {
		t.Helper()
		if now := w.syncAll(all); fmt.Sprint(now) != fmt.Sprint(before) {
			t.Fatalf("%s the claims are %v, and were %v", when, now, before)
		}
	}
	unchanged("at the next pass", all)
	unchanged("with the flags in another order", w.follow(second, first))
	alone := w.follow(second)
	if unchanged("without the first flag", alone); !strings.Contains(alone[0].Problem(), "without --docker="+first.Socket) {
		t.Errorf("the problem is %q", alone[0].Problem())
	}
	first.Fail()
	if unchanged("while the first is down", all); !strings.Contains(all[0].Problem(), first.Socket) || all[1].Problem() != "" {
		t.Errorf("the problems are %q and %q", all[0].Problem(), all[1].Problem())
	}
	all = w.follow(second, first)
	unchanged("after a start while it is down", all)

	second.Set(withID("c", dockertest.Container("web", 7002)))
	if now := w.syncAll(all); len(now) != 2 || now[7000] != before[7000] || now[7002] == "" {
		t.Errorf("after a new container of that name, the claims are %v", now)
	}
}

func TestAStoredClaimWithoutAnEngineStaysWithItsContainer(t *testing.T) {
	w := newWorld(t)
	for name, number := range map[string]api.HostPort{"web": 7001, "ended": 7002, "replaced": 7003} {
		_, err := w.Berth.PutClaim(t.Context(), api.Claim{
			Name: "docker." + name + ".n1", Node: "n1", Service: name, ManagedBy: api.ManagedByDocker, Labels: api.Labels{containerLabel: name},
			Ports: []api.Port{{Name: "tcp-80", Protocol: api.TCP, HostPort: number, TargetPort: 80}},
		})
		must(t, err)
	}
	before := w.syncAll(nil)
	first, second := w.docker, dockertest.Start(t)
	first.Set(withID("a", dockertest.Container("web", 7000)))
	second.Fail()
	all := w.follow(first, second)
	if now := w.syncAll(all); len(now) != 4 || now[7001] != before[7001] {
		t.Fatalf("while the second engine is down, the claims are %v", now)
	}
	replaced := dockertest.Container("replaced", 7003)
	replaced.Created = time.Now().Add(time.Hour).Unix()
	second.Set(withID("b", dockertest.Container("web", 7001)), replaced)
	if now := w.syncAll(all); len(now) != 3 || now[7001] != before[7001] || now[7002] != "" || now[7003] == before[7003] {
		t.Errorf("the claims are %v, and were %v", now, before)
	}
}

func TestHealthIsTakenFromTheListsFieldWhereThereIsOne(t *testing.T) {
	w := newWorld(t)
	// Podman 6 has no health in the status, and calls every container's network the host's.
	web := dockertest.Container("web", 7000)
	web.HostConfig.NetworkMode = "host"
	w.docker.PoseAsPodman()
	w.docker.Bind("web", network.PortMap{network.MustParsePort("80/tcp"): {{HostIP: netip.IPv4Unspecified(), HostPort: "7000"}}})
	for health, ready := range map[container.HealthStatus]bool{container.Starting: false, container.Healthy: true, container.Unhealthy: false, container.NoHealthcheck: true} {
		web.Health = &container.HealthSummary{Status: health}
		w.expect(fmt.Sprintf(`docker.web.n1 "web" 7000 ready=%t`, ready), web)
	}
	web.State = stateStopping
	w.expect(`docker.web.n1 "web" 7000 ready=false`, web)
}

func TestAPodsPortsAreClaimedOnceAndPublishedWhileItsMembersAreReady(t *testing.T) {
	infra, member := running{id: "infra", ready: true}, running{id: "member"}
	member.NetworkMode = "container:infra"
	for _, member.ready = range []bool{true, false} {
		if got := withoutPodMembers([]running{member, infra}); len(got) != 1 || got[0].id != "infra" || got[0].ready != member.ready {
			t.Errorf("with a member that is ready=%t, got %+v", member.ready, got)
		}
	}
}

func TestAPodWhoseMembersHaveStoppedIsNotReady(t *testing.T) {
	infra := running{id: "infra", ready: true}
	infra.Name = "444c4510c765-infra"
	if got := withoutPodMembers([]running{infra}); got[0].ready {
		t.Error("it is ready")
	}
}

func TestOnlyAddressesThatTheHostRoutesToAreGuarded(t *testing.T) {
	w := newWorld(t)
	web, bridged := dockertest.Container("web", 7000), netip.MustParseAddr("172.17.0.2")
	web.NetworkSettings = &container.NetworkSettingsSummary{Networks: map[string]*network.EndpointSettings{
		"bridge": {IPAddress: bridged, Gateway: bridged.Prev()}, "overlay": {IPAddress: netip.MustParseAddr("10.0.1.5")},
	}}
	w.docker.Set(web)
	if targets, err := w.Engine.targets(t.Context(), nil); err != nil || len(targets) != 1 || len(targets[bridged].Published) != 1 {
		t.Errorf("got %v, %v", targets, err)
	}
	w.docker.PoseAsRootless()
	if targets, err := w.follow(w.docker)[0].Engine.targets(t.Context(), nil); err != nil || len(targets) != 0 {
		t.Errorf("a rootless engine has %v, %v", targets, err)
	}
}

func TestTheMeshsClaimsStayWhileItCannotBeRead(t *testing.T) {
	w := newWorld(t)
	w.docker.SetMesh(map[string]network.ServiceInfo{"": {}, "web": {Ports: []string{"Target: 80, Publish: 7000"}}})
	const mesh = `docker.web.ingress.n1 "web" 7000 ready=true`
	w.expect(mesh)
	w.docker.FailMesh()
	w.Adapter = w.follow(w.docker)[0]
	if w.expect(`docker.db.n1 "db" 7001 ready=true; `+mesh, dockertest.Container("db", 7001)); !strings.Contains(w.Problem(), "Swarm's ports") {
		t.Errorf("the problem is %q", w.Problem())
	}
	w.docker.SetMesh(nil)
	w.expect("")
}

func TestALabelThatTheMeshCannotHonourIsReported(t *testing.T) {
	w := newWorld(t)
	w.docker.SetMesh(map[string]network.ServiceInfo{"web": {Ports: []string{"Target: 80, Publish: 7000"}}})
	task := dockertest.Container("web.1.x", 0)
	task.Labels = map[string]string{docker.SwarmServiceLabel: "web", docker.AllowLabel: "none"}
	w.expect(`docker.web.ingress.n1 "web" 7000 ready=true`, task)
	if c, err := w.Berth.Claim(t.Context(), "docker.web.ingress.n1"); err != nil || c.Labels[api.ContainerProblemLabel] != docker.NoLabelsInMesh {
		t.Errorf("got %v, %v", c.Labels, err)
	}
}

func TestTheMeshsProtocolsComeFromWhatDockerHolds(t *testing.T) {
	var service running
	for _, number := range []uint16{1, 2, 3, 3, 4} {
		service.Ports = append(service.Ports, portOf("tcp", 80, netip.Addr{}, number))
	}
	findProtocols([]running{service}, api.PortSet{TCP: api.Spans{{First: 1, Last: 1}, {First: 3, Last: 3}}, UDP: api.Spans{{First: 2, Last: 3}}})
	var got []string
	for _, p := range service.Ports {
		got = append(got, p.Protocol)
	}
	if strings.Join(got, " ") != "tcp udp tcp udp tcp" {
		t.Errorf("got %q", got)
	}
}
