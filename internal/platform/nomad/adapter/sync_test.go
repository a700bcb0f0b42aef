package adapter

import (
	"cmp"
	"encoding/json"
	"fmt"
	"log/slog"
	"maps"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"testing"

	nomadapi "github.com/hashicorp/nomad/api"

	"github.com/berth/berth/api"
	"github.com/berth/berth/client"
	"github.com/berth/berth/internal/control/store"
	"github.com/berth/berth/internal/node/firewall"
	"github.com/berth/berth/internal/platform/nomad"
	"github.com/berth/berth/internal/testkit/servertest"
)

// fixture is an adapter between a real Berth and a stand-in for Nomad.
type fixture struct {
	*testing.T
	berth    *servertest.Server
	rewriter Rewriter
	adapter  *Adapter
	log      strings.Builder

	mu          sync.Mutex
	index       uint64
	allocations map[string]allocation
	// jobs are by region.
	jobs         map[string][]job
	down, hidden bool
	eligibility  string
}

func start(t *testing.T) *fixture { return startWith(t, servertest.Start(t)) }

func startWith(t *testing.T, berth *servertest.Server) *fixture {
	f := &fixture{T: t, berth: berth, allocations: map[string]allocation{}, jobs: map[string][]job{"east": nil}}
	f.rewriter = newRewriter(t, f.berth, usualRanges)
	server := httptest.NewServer(f)
	t.Cleanup(server.Close)
	cluster, err := Connect(&nomadapi.Config{Address: server.URL, Region: "east", SecretID: "secret"})
	must(t, err)
	f.adapter = New(Config{Berth: f.berth.Client, Nomad: cluster, Log: slog.New(slog.NewTextHandler(&f.log, nil))})
	return f
}

func (f *fixture) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	f.mu.Lock()
	defer f.mu.Unlock()
	reply := func(value any) {
		w.Header().Set("X-Nomad-Index", "1")
		w.Header().Set("X-Nomad-LastContact", "0")
		_ = json.NewEncoder(w).Encode(value)
	}
	kind, id, _ := strings.Cut(strings.TrimPrefix(r.URL.Path, "/v1/"), "/")
	jobs := f.jobs[r.FormValue("region")]
	i := slices.IndexFunc(jobs, func(j job) bool { return j.ID == id && j.Namespace == r.FormValue("namespace") })
	switch {
	case f.down:
		http.Error(w, "No cluster leader", http.StatusInternalServerError)
	case r.Header.Get("X-Nomad-Token") != "secret", f.hidden && id != "":
		http.Error(w, "Permission denied", http.StatusForbidden)
	case kind == "regions":
		reply(slices.Sorted(maps.Keys(f.jobs)))
	case kind == "nodes":
		reply([]nodeStub{{ID: "id1", Name: "n1", Address: "10.0.0.1", Status: "ready", SchedulingEligibility: cmp.Or(f.eligibility, "eligible")}})
	case f.hidden:
		reply([]job{})
	case kind == "allocations":
		reply(slices.Collect(maps.Values(f.allocations)))
	case kind == "jobs":
		reply(jobs)
	case kind == "allocation" && f.allocations[id].ID != "":
		reply(f.allocations[id])
	case kind == "job" && i >= 0:
		reply(jobs[i])
	default:
		http.Error(w, strings.TrimSuffix(kind, "ation")+" not found", http.StatusNotFound)
	}
}

// change alters Nomad's state, and makes a pass.
func (f *fixture) change(do func()) error {
	f.mu.Lock()
	f.index++
	do()
	f.mu.Unlock()
	_, err := f.adapter.Sync(f.Context())
	return err
}

// place starts allocation "a" of a job, with ports as LABEL:NUMBER:TO[:IP].
func (f *fixture) place(text string, ports ...string) {
	f.Helper()
	j, err := ParseJob([]byte(text), "")
	must(f, err)
	a := allocation{ID: "a", Name: "j.g[0]", NodeID: "id1", NodeName: "n1", TaskGroup: "g", ClientStatus: "running", DesiredStatus: "run", Job: j.view}
	a.NetworkStatus.Address = "172.26.64.2"
	for _, text := range ports {
		m := nomadapi.PortMapping{HostIP: "10.0.0.1"}
		_, _ = fmt.Sscan(strings.ReplaceAll(text, ":", " "), &m.Label, &m.Value, &m.To, &m.HostIP) // the address is optional
		a.AllocatedResources.Shared.Ports = append(a.AllocatedResources.Shared.Ports, m)
	}
	f.update(func(have *allocation) { *have = a })
}

func (f *fixture) update(do func(*allocation)) {
	f.Helper()
	must(f, f.change(func() {
		a := f.allocations["a"]
		do(&a)
		a.ModifyIndex = f.index
		f.allocations["a"] = a
	}))
}

// submit makes these the only jobs of a region.
func (f *fixture) submit(region string, jobs ...*Job) {
	f.Helper()
	must(f, f.change(func() {
		f.jobs[region] = nil
		for _, j := range jobs {
			j.view.JobModifyIndex = f.index
			f.jobs[region] = append(f.jobs[region], j.view)
		}
	}))
}

// addAgent registers the node as an agent with a firewall does.
func (f *fixture) addAgent() {
	_, err := f.berth.Client.PutNode(f.Context(), api.Node{Name: "host1", Address: netip.MustParseAddr("10.0.0.1"), Labels: api.Labels{"pool": "edge"}})
	must(f, err)
	f.berth.Heartbeat(f, "host1", api.Heartbeat{AgentStatus: api.AgentStatus{Firewall: true}})
}

func (f *fixture) claims() []api.Claim {
	claims, err := f.berth.Client.Claims(f.Context(), api.ClaimFilter{})
	must(f, err)
	return claims
}

// expect compares the published endpoints, and the number of claims.
func (f *fixture) expect(claims int, want ...string) {
	f.Helper()
	services, err := f.berth.Client.Services(f.Context(), client.ServiceOptions{})
	must(f, err)
	var got []string
	for _, s := range services {
		for _, e := range s.Endpoints {
			got = append(got, fmt.Sprintf("%s/%s=%s:%d", s.Name, e.Name, e.Address, e.Port))
		}
	}
	if slices.Sort(got); !slices.Equal(got, want) || len(f.claims()) != claims {
		f.Fatalf("got %q, want %q in %d claims\n%+v\n%s", got, want, claims, f.claims(), &f.log)
	}
}

func (f *fixture) expectReserved(want ...api.HostPort) {
	f.Helper()
	held, err := f.berth.Client.Reservations(f.Context())
	must(f, err)
	var got []api.HostPort
	for _, r := range held {
		got = append(got, r.HostPort)
	}
	if slices.Sort(got); !slices.Equal(got, want) {
		f.Fatalf("got reservations %v, want %v\n%s", got, want, &f.log)
	}
}

func (f *fixture) expectLog(part string) {
	f.Helper()
	if strings.Count(f.log.String(), part) != 1 {
		f.Fatalf("want %q once in\n%s", part, &f.log)
	}
}

func (f *fixture) rewritten(port string) *Job {
	j, _, err := rewrite(f.T, f.rewriter, jobText("j", bridge("", ""), meshed(port)))
	must(f, err)
	return j
}

func forwardedJob() string {
	return jobText("j", bridge("", `{"Label":"play","To":80}`), meta("play", "range=game,protocol=udp"))
}

func TestAForwardedPortThroughItsLife(t *testing.T) {
	f := start(t)
	f.addAgent()
	f.place(forwardedJob(), "play:23000:80")
	f.update(func(a *allocation) { a.ClientStatus, a.NetworkStatus.Address, a.DeploymentID = "pending", "", "d" })
	f.expect(1)
	first := f.claims()[0]
	if p := first.Ports[0]; p.TwinPort != 23000 || p.TargetPort != 80 || p.Protocol != api.UDP || first.Node != "host1" {
		t.Errorf("Nomad's port should be guarded before the allocation runs: %+v", first)
	}
	f.update(func(a *allocation) { a.ClientStatus, a.NetworkStatus.Address = "running", "172.26.64.2" })
	f.expect(1)
	for _, healthy := range []*bool{new(true), nil} { // an update in place clears it
		f.update(func(a *allocation) { a.DeploymentStatus.Healthy = healthy })
		f.expect(1, "j-g/play=10.0.0.1:7000")
	}
	f.update(func(a *allocation) { a.ClientStatus = "lost" })
	if f.expect(1); f.claims()[0].UID != first.UID || f.claims()[0].TargetAddress.String() != "172.26.64.2" {
		t.Errorf("got %+v, want the first claim, forwarded", f.claims())
	}
	f.update(func(a *allocation) { a.ClientStatus = "complete" })
	f.expect(0)
}

func TestEachServiceHasItsOwnPortsAndTags(t *testing.T) {
	f := start(t)
	f.addAgent()
	text := jobText("j", bridge("", `{"Label":"http"},{"Label":"admin","HostNetwork":"mesh"},{"Label":"other"}`), meta("http", "range=game,alias=www"),
		`"Services":[{"Name":"${JOB}-web","PortLabel":"http","CanaryTags":["traefik.enable=false"],
		   "Tags":["secret=1","traefik.enable=true","traefik.http.services.s.loadbalancer.server.port=${NOMAD_HOST_PORT_http}"]},
		  {"Name":"again","PortLabel":"http"}, {"Name":"direct","PortLabel":"9000","AddressMode":"alloc"}]`,
		`"Tasks":[{"Name":"t","Services":[{"PortLabel":"admin"}]}]`)
	f.place(strings.Replace(text, `"default"`, `"team"`, 1), "http:23000:0", "admin:25001:0:10.2.0.1", "other:23001:0")
	f.expect(5, "again.team/http=10.0.0.1:7000", "again.team/www=10.0.0.1:7000", "direct.team/9000=172.26.64.2:9000", "j-g-t.team/admin=10.2.0.1:25001",
		"j-web.team/http=10.0.0.1:7000", "j-web.team/other=10.0.0.1:23001", "j-web.team/www=10.0.0.1:7000")
	tags := func() (all []string) {
		for _, c := range f.claims() {
			for key, value := range c.Labels {
				if !strings.HasPrefix(key, "berth.nomad.") && key != api.ObjectUIDLabel || key == nomad.ProblemLabel {
					all = append(all, c.Ports[0].Name+" "+key+"="+value)
				}
			}
		}
		return slices.Sorted(slices.Values(all))
	}
	if want := []string{"http traefik.enable=true", "http traefik.http.services.s.loadbalancer.server.port=name:http"}; !slices.Equal(tags(), want) {
		t.Errorf("got %q", tags())
	}
	before := f.claims()
	f.update(func(a *allocation) { a.DeploymentStatus.Canary = true })
	if !slices.Equal(tags(), []string{"http traefik.enable=false"}) || !slices.EqualFunc(before, f.claims(), func(a, b api.Claim) bool { return a.UID == b.UID }) {
		t.Errorf("a canary should have its own tags on the same claims: %q", tags())
	}
}

func TestTheDefaultRangeTakesPortsOnlyWhereAnAgentForwards(t *testing.T) {
	f := start(t)
	f.berth.AddRange(t, "default", "8000-8099")
	f.place(jobText("j", bridge("", `{"Label":"http"}`)), "http:23000:0")
	f.expect(1, "j-g/http=10.0.0.1:23000")
	f.addAgent()
	f.update(func(*allocation) {})
	f.expect(1, "j-g/http=10.0.0.1:8000")
}

func TestARangeOverNomadsOwnPortsKeepsAForwardedOneShut(t *testing.T) {
	f := start(t)
	f.addAgent()
	ranges := newRewriter(t, f.berth, `
  - {name: game, ports: 7000-7001, allow: [any]}
  - {name: nomad, ports: 22000-24000, allow: [any], managedBy: nomad, open: claimed}`).Ranges
	f.place(jobText("j", bridge("", `{"Label":"play"},{"Label":"other"},{"Label":"typo"}`), `"Meta":{"berth_port_play":"range=game","berth_port_typo":"range=gaem"}`),
		"play:23000:0", "other:23001:0", "typo:23002:0")
	rules := firewall.NewRules(api.Node{Address: netip.MustParseAddr("10.0.0.1")}, ranges, nil)
	rules.Update(nil, f.claims())
	for port, want := range map[api.HostPort]bool{7000: true, 23000: false, 23001: true, 23002: false} {
		if v := rules.Verdict(firewall.Packet{Source: netip.MustParseAddr("10.9.9.9"), Protocol: api.TCP, Port: port}); v.Allowed != want {
			t.Errorf("%d: %s", port, v)
		}
	}
}

func TestWhatGoesWrongIsSaidOnce(t *testing.T) {
	t.Run("a job submitted around Berth", func(t *testing.T) {
		f := start(t)
		f.place(jobText("j", bridge("", `{"Label":"21111","To":-1}`), meshed("21111")), "21111:27454:27454")
		f.update(func(*allocation) {})
		f.expect(1, "web/connect-proxy-web=10.0.0.1:27454")
		if f.expectLog("Nomad ignores sidecar port 21111"); !strings.Contains(f.claims()[0].Labels[nomad.ProblemLabel], "21111") {
			t.Errorf("got %+v", f.claims())
		}
	})
	t.Run("no agent to forward", func(t *testing.T) {
		f := start(t)
		f.place(forwardedJob(), "play:23000:80")
		f.expect(1)
		f.expectLog("neither forwarded nor guarded")
	})
	t.Run("a sidecar on a node that lacks its range", func(t *testing.T) {
		f := start(t)
		f.addAgent()
		j := f.rewritten("")
		newRewriter(t, f.berth, "\n  - {name: sidecar, ports: 21000-21255, nodes: {pool: core}}")
		f.place(string(textOf(t, j)), "connect-proxy-web:21000:21000")
		f.expectLog("is not published, since node host1 does not have range")
		f.expectShut(21000)
	})
	t.Run("one number at two addresses", func(t *testing.T) {
		f := start(t)
		f.addAgent()
		f.place(jobText("j", bridge("", `{"Label":"play"},{"Label":"admin","HostNetwork":"mesh"}`), meta("play", "range=game")), "play:25001:0", "admin:25001:0:10.2.0.1")
		f.expectLog("nomad alloc stop a")
	})
	t.Run("a full range", func(t *testing.T) {
		f := start(t)
		f.addAgent()
		_, err := f.berth.Client.PutClaim(t.Context(), api.Claim{Name: "hog", Node: "host1", Ports: []api.Port{{Range: "game", Count: 2, Protocol: api.UDP}}})
		must(t, err)
		f.place(forwardedJob(), "play:23000:80")
		f.expectLog("its ports stay closed")
		rules := firewall.NewRules(api.Node{}, nil, nil)
		rules.Update(nil, f.claims())
		if v := rules.Verdict(firewall.Packet{Source: netip.MustParseAddr("10.9.9.9"), Protocol: api.UDP, Port: 23000}); v.Allowed {
			t.Errorf("Nomad's own port: %s", v)
		}
		must(t, f.berth.Client.Release(t.Context(), "hog", ""))
		must(t, f.change(func() {}))
		f.expect(1, "j-g/play=10.0.0.1:7000")
	})
}

func TestOnlyEvidenceFrees(t *testing.T) {
	f := start(t)
	j := f.rewritten("")
	f.submit("east")
	f.expectReserved(21000) // not submitted yet
	f.submit("east", j)
	f.place(string(textOf(t, j)), "connect-proxy-web:21000:21000")

	if f.change(func() { f.down = true }) == nil {
		t.Error("a pass succeeds while Nomad is down")
	}
	if f.change(func() { f.down, f.hidden = false, true }) == nil {
		t.Error("sync is in step, though it may not read the jobs")
	}
	f.expect(1, "web/connect-proxy-web=10.0.0.1:21000")
	f.expectReserved(21000)
	must(t, f.change(func() { f.hidden = false }))

	moved := f.rewritten("21111")
	f.submit("east", moved)
	f.expectReserved(21000, 21111) // the old allocation still runs
	must(t, f.change(func() { clear(f.allocations) }))
	f.expect(0)
	f.expectReserved(21111)

	f.submit("west", moved)
	f.submit("east")
	f.expectReserved(21111)
	f.submit("west")
	f.expectReserved()
}

func TestARewriteKeepsItsNumberThroughAPurgeOfTheOldJob(t *testing.T) {
	f := start(t)
	f.submit("east", f.rewritten(""))
	f.rewritten("")
	f.submit("east")
	f.expectReserved(21000)
}

func TestWhatABackupLacksIsPutBack(t *testing.T) {
	f := start(t)
	f.berth.AddNode(t, "n1", "10.0.0.1")
	backup, err := f.berth.Store.(*store.Store).Backup(t.Context())
	must(t, err)
	j, _, err := rewrite(t, f.rewriter, jobText("j", bridge("", `{"Label":"play"}`), meshed(""), meta("play", "range=game")))
	must(t, err)
	f.submit("east", j)
	f.place(string(textOf(t, j)), "connect-proxy-web:21000:21000", "play:23000:0")

	restored := servertest.OpenStore(t)
	must(t, restored.Restore(t.Context(), backup, false, func(int) {}))
	f.berth = servertest.StartWith(t, servertest.Options{Store: restored})
	f.adapter.Berth = f.berth.Client
	must(t, f.change(func() {}))
	must(t, f.change(func() {})) // the first pass lifts the fence
	f.expect(2, "web/connect-proxy-web=10.0.0.1:21000")
	f.expectReserved(21000)
}

func TestSyncDoesNotGuessAmongRegions(t *testing.T) {
	f := start(t)
	f.adapter.Nomad.region = ""
	if err := f.change(func() { f.jobs["west"] = nil }); err == nil || !strings.Contains(err.Error(), "--region") {
		t.Errorf("got %v", err)
	}
}
