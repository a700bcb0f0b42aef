//go:build e2e && linux

package nomad_test

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	envoyv2 "github.com/envoyproxy/go-control-plane/envoy/api/v2"
	corev2 "github.com/envoyproxy/go-control-plane/envoy/api/v2/core"
	discoveryv2 "github.com/envoyproxy/go-control-plane/envoy/service/discovery/v2"
	nomadapi "github.com/hashicorp/nomad/api"
	"google.golang.org/grpc"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/testkit/lab"
	"github.com/berth/berth/internal/testkit/relaytest"
)

func TestWithNomadAndConsul(t *testing.T) {
	c := startCluster(t)
	t.Run("jobs", func(t *testing.T) {
		t.Run("count-dash", func(t *testing.T) {
			t.Parallel()
			inOrder(t,
				step{"stock Nomad misses 21111, and sync says so", c.stockMissesThePort},
				step{"through Berth both sidecars are right and healthy", c.berthHonoursThePort},
				step{"an ADS stream reaches Consul through Nomad's socket and the relay", c.adsThroughTheRelay},
				step{"a purge frees the numbers, and a stop does not", c.purgeFrees})
		})
		t.Run("arena", func(t *testing.T) {
			t.Parallel()
			inOrder(t,
				step{"three copies have their ports in both kinds of range", c.threeCopies},
				step{"config warns before a range moves from under them", c.configWarns},
				step{"they hold through a reschedule", c.reschedule},
				step{"they hold through a canary", c.canary},
				step{"stopping the job closes them", c.stopCloses})
		})
	})
	inOrder(t,
		step{"every endpoint is the one that Nomad registers", c.endpointsAreNomads},
		step{"readiness follows the checks, also outside a deployment", c.readinessFollowsChecks})
	if log := c.sync.Output(); strings.Contains(log, "Berth refused") || !strings.Contains(log, "in step with Nomad") {
		t.Errorf("sync says:\n%s", log)
	}
	t.Run("a forward ends with its allocation while sync is frozen", c.forwardEndsWithoutSync)
	t.Run("without the program, Nomad's API reads HCL alike", c.parsesByAPI)
	t.Run("nothing is freed while Nomad is down", c.nomadDown)
	t.Run("the corpus changes only in its ports", c.corpus)
}

type step struct {
	name string
	run  func(*testing.T)
}

func inOrder(t *testing.T, steps ...step) {
	for _, s := range steps {
		if !t.Run(s.name, s.run) {
			return
		}
	}
}

// instance is an entry of Consul's catalog.
type instance struct {
	Node    struct{ Node string }
	Service struct {
		ID, Address string
		Port        int
	}
	Checks []struct{ Name, Status, Output string }
}

func (i instance) address() string {
	return net.JoinHostPort(i.Service.Address, fmt.Sprint(i.Service.Port))
}

func (c *cluster) catalog(service string) (all []instance, err error) {
	err = getJSON(c.nodes[0], "http://127.0.0.1:8500/v1/health/service/"+service+"?token="+c.consulToken, &all)
	return all, err
}

// healthy waits for the one instance of a service to pass all checks on a port in the span.
func (c *cluster) healthy(t *testing.T, service string, first, last, checks int) (found instance) {
	t.Helper()
	lab.Eventually(t, service+" in Consul", func() error {
		all, err := c.catalog(service)
		if err != nil || len(all) != 1 || all[0].Service.Port < first || all[0].Service.Port > last || len(all[0].Checks) < checks {
			return fmt.Errorf("it has %+v: %w", all, errors.Join(err, c.events()))
		}
		found = all[0]
		for _, check := range found.Checks {
			if check.Status != "passing" {
				return fmt.Errorf("%+v: %w", check, c.events())
			}
		}
		return nil
	})
	return found
}

// events describes the last event of each task, for a failure's message.
func (c *cluster) events() error {
	stubs, _, err := c.api.Allocations().List(nil)
	for _, a := range stubs {
		for task, state := range a.TaskStates {
			if n := len(state.Events); n > 0 {
				err = errors.Join(err, fmt.Errorf("%s %s %s: %s", a.Name, a.ClientStatus, task, state.Events[n-1].DisplayMessage))
			}
		}
	}
	return err
}

func (c *cluster) stockMissesThePort(t *testing.T) {
	c.run(t, c.nomad, c.job(t, "count-dash", "job", "run", "-detach")...)
	// The bounds from `berth nomad config` leave chance no way to hit 21111.
	if got := c.healthy(t, "dashboard-sidecar-proxy", 1, api.MaxPort, 3); got.Service.Port == 21111 {
		t.Fatal("stock Nomad honours the sidecar's port")
	}
	lab.Eventually(t, "sync to flag the job", func() error { return contains(c.sync.Output(), "Nomad ignores sidecar port 21111") })
}

func contains(text, part string) error {
	if !strings.Contains(text, part) {
		return fmt.Errorf("%q is not in %s", part, text)
	}
	return nil
}

func (c *cluster) berthHonoursThePort(t *testing.T) {
	c.run(t, c.berth, c.job(t, "count-dash", "nomad", "run")...)
	for _, sidecar := range []instance{
		c.healthy(t, "dashboard-sidecar-proxy", 21111, 21111, 3),
		c.healthy(t, "counting-sidecar-proxy", 21000, 21255, 3),
	} {
		lab.Eventually(t, "an allowed host to connect", func() error { return connects(c.allowed, sidecar.address()) })
		must(t, dropped(c.stranger, sidecar.address()))
	}
	c.healthy(t, "counting", 9001, 9001, 2)
	// A port in no range shows that nothing else keeps the stranger out.
	dashboard := c.healthy(t, "dashboard", 9002, 9002, 2)
	lab.Eventually(t, "the stranger to reach an unguarded port", func() error { return connects(c.stranger, dashboard.address()) })

	stored := c.write(t, "stored.json", c.run(t, c.nomad, "job", "inspect", "count-dash"))
	out := c.run(t, "sh", "-c", `"$0" nomad rewrite "$1" 2>&1 >/dev/null && "$0" plan "$1" | grep connect-proxy`, c.berth, stored)
	must(t, errors.Join(contains(out, "needs no change"), contains(out, "21111")))
}

func (c *cluster) adsThroughTheRelay(t *testing.T) {
	sidecar := c.healthy(t, "dashboard-sidecar-proxy", 21111, 21111, 3)
	id := strings.TrimPrefix(sidecar.Service.ID, "_nomad-task-")[:36]
	socket := filepath.Join(c.dir, sidecar.Node.Node, "alloc", id, "alloc/tmp/consul_grpc.sock")
	ctx, cancel := context.WithTimeout(t.Context(), lab.Patience)
	defer cancel()
	// Consul 1.7 speaks only xDS v2.
	stream, err := discoveryv2.NewAggregatedDiscoveryServiceClient(relaytest.Dial(t, "unix://"+socket)).StreamAggregatedResources(ctx, grpc.WaitForReady(true))
	must(t, err)
	for _, ask := range [][2]string{{"Cluster", "counting.default.dc1"}, {"Listener", "public_listener:0.0.0.0:21111"}} {
		must(t, stream.Send(&envoyv2.DiscoveryRequest{Node: &corev2.Node{Id: sidecar.Service.ID}, TypeUrl: "type.googleapis.com/envoy.api.v2." + ask[0]}))
		for found := false; !found; {
			response, err := stream.Recv()
			must(t, err)
			for _, resource := range response.GetResources() {
				found = found || strings.Contains(string(resource.GetValue()), ask[1])
			}
		}
	}
}

func list[T any](c *cluster, path string) ([]T, error) {
	var page api.List[T]
	err := getJSON(c.servers, "http://127.0.0.1:4780/v1/"+path, &page)
	return page.Items, err
}

func count[T any](c *cluster, path string, want int) func() error {
	return func() error {
		all, err := list[T](c, path)
		if err != nil || len(all) != want {
			return fmt.Errorf("%s: got %+v, want %d: %w", path, all, want, err)
		}
		return nil
	}
}

func (c *cluster) purgeFrees(t *testing.T) {
	sidecar := c.healthy(t, "dashboard-sidecar-proxy", 21111, 21111, 3)
	c.run(t, c.nomad, "job", "stop", "-detach", "count-dash")
	lab.Eventually(t, "the claims to go", count[api.Claim](c, "claims?range=sidecar", 0))
	lab.Eventually(t, "the port to close", func() error { return dropped(c.allowed, sidecar.address()) })
	must(t, count[api.Reservation](c, "reservations", 2)())
	c.run(t, c.nomad, "job", "stop", "-detach", "-purge", "count-dash")
	lab.Eventually(t, "the reservations to go", count[api.Reservation](c, "reservations", 0))
}

// arena waits until Berth publishes exactly the running allocations, of which
// there must be n. It then checks each port from both sides of the firewall,
// and returns the endpoints.
func (c *cluster) arena(t *testing.T, n int, without ...string) []api.Endpoint {
	t.Helper()
	var service api.Service
	var running []*nomadapi.AllocationListStub
	lab.Eventually(t, "the arena's endpoints", func() (err error) {
		running, _, err = c.api.Allocations().List(&nomadapi.QueryOptions{Filter: `JobID == "arena" and ClientStatus == "running"`, Params: map[string]string{"resources": "true"}})
		service = api.Service{}
		err = errors.Join(err, getJSON(c.servers, "http://127.0.0.1:4780/v1/services/arena", &service))
		if err != nil || len(running) != n || len(service.Endpoints) != 3*n {
			return fmt.Errorf("%d run, with %+v: %w", len(running), service, errors.Join(err, c.events()))
		}
		for _, a := range running {
			if slices.Contains(without, a.ID) || len(endpointsOf(service.Endpoints, a.ID)) != 3 {
				return fmt.Errorf("allocation %s runs, with %+v", a.ID, service)
			}
		}
		return nil
	})
	for _, a := range running {
		c.checkCopy(t, a, endpointsOf(service.Endpoints, a.ID))
	}
	return service.Endpoints
}

func endpointsOf(all []api.Endpoint, allocation string) []api.Endpoint {
	return slices.DeleteFunc(slices.Clone(all), func(e api.Endpoint) bool { return !strings.Contains(e.Claim, allocation) })
}

func addressOf(e api.Endpoint) string { return netip.AddrPortFrom(e.Address, uint16(e.Port)).String() }

func (c *cluster) checkCopy(t *testing.T, a *nomadapi.AllocationListStub, endpoints []api.Endpoint) {
	t.Helper()
	want := map[string]struct {
		network string
		first   int
	}{"play": {"10.1.", 7000}, "admin": {"10.3.", 25100}, "connect-proxy-arena": {"10.2.", 25000}}
	var addresses []string
	for _, e := range endpoints {
		if w := want[e.Name]; !strings.HasPrefix(e.Address.String(), w.network) || e.Port < w.first || e.Port > w.first+99 {
			t.Fatalf("%+v is not in its range", e)
		}
		addresses = append(addresses, addressOf(e))
	}
	lab.Eventually(t, "Consul to list the sidecar where Berth does", func() error {
		sidecars, err := c.catalog("arena-sidecar-proxy")
		if !slices.ContainsFunc(sidecars, func(i instance) bool {
			return strings.Contains(i.Service.ID, a.ID) && slices.Contains(addresses, i.address())
		}) {
			return fmt.Errorf("it has %+v: %w", sidecars, err)
		}
		return nil
	})
	// Nomad's own host port must be no way round the range.
	for _, p := range a.AllocatedResources.Shared.Ports {
		if p.Label == "play" {
			addresses = append(addresses, net.JoinHostPort(p.HostIP, fmt.Sprint(p.Value)))
		}
	}
	results := make(chan error, len(addresses))
	for _, address := range addresses {
		lab.Eventually(t, "the allocation to answer at "+address, func() error {
			body, err := get(c.allowed, "http://"+address, time.Second)
			return errors.Join(err, contains(string(body), a.ID))
		})
		go func() { results <- dropped(c.stranger, address) }()
	}
	for range 4 {
		must(t, <-results)
	}
	// The ranges allow the servers' host too, but the own sources in the job's meta do not.
	for _, e := range endpoints {
		if e.Name != "connect-proxy-arena" {
			must(t, dropped(c.servers, addressOf(e)))
		}
	}
}

func (c *cluster) threeCopies(t *testing.T) {
	job := c.write(t, "arena.json", c.run(t, c.berth, c.job(t, "arena", "nomad", "rewrite", "-f", "testdata/berth.yaml")...))
	c.run(t, c.nomad, "job", "run", "-detach", "-json", job)
	endpoints := c.arena(t, 3)
	routes, err := get(c.servers, "http://127.0.0.1:4780/v1/traefik", lab.Patience)
	must(t, errors.Join(err, contains(string(routes), "Host(`arena.example.com`)")))
	for _, e := range endpoints {
		if routed := strings.Contains(string(routes), addressOf(e)); routed != (e.Name == "play") {
			t.Errorf("%+v: routed is %t in %s", e, routed, routes)
		}
	}
	if nodes, err := list[api.Node](c, "nodes"); err != nil || len(nodes) != 2 {
		t.Errorf("sync should use the agents' nodes: %+v, %v", nodes, err)
	}
}

func (c *cluster) configWarns(t *testing.T) {
	ranges, err := os.ReadFile("testdata/berth.yaml")
	must(t, err)
	config := func(file string) string { return c.run(t, "sh", "-c", `"$0" nomad config -f "$1" 2>&1`, c.berth, file) }
	if out := config("testdata/berth.yaml"); strings.Count(out, "warning") != 1 || !strings.Contains(out, "not guarded on the nodes' main address") {
		t.Errorf("the ranges in force should draw one warning: %s", out)
	}
	if out := config(c.write(t, "moved.yaml", strings.Replace(string(ranges), "25100-25199", "26100-26199", 1))); strings.Count(out, "would be stranded") != 3 {
		t.Errorf("three allocations would be stranded: %s", out)
	}
	must(t, contains(config(c.write(t, "wide.yaml", "ranges: [{name: wide, ports: 20000-32000}]")), `in range "wide", so the firewall limits it`))
	must(t, contains(config(c.write(t, "beside.yaml", "ranges: [{name: beside, ports: 10000-19999, managedBy: nomad}]")), "in no range, so it is open to anyone"))
	must(t, contains(config(c.write(t, "main.yaml", "ranges: [{name: main, ports: 25000, managedBy: nomad, network: 10.1.0.0/24}]")), "on its network_interface"))
}

func (c *cluster) reschedule(t *testing.T) {
	before := c.arena(t, 3)
	play := before[slices.IndexFunc(before, func(e api.Endpoint) bool { return e.Name == "play" })]
	id, err := get(c.allowed, "http://"+addressOf(play), lab.Patience)
	must(t, err)
	// A failure during a deployment is not rescheduled.
	lab.Eventually(t, "the deployment", c.deployed("arena"))
	_, _ = get(c.allowed, "http://"+addressOf(play)+"/crash", time.Second) // it may end before it answers
	c.arena(t, 3, string(id))
	must(t, count[api.Claim](c, "claims?search="+string(id), 0)())
}

func (c *cluster) deployed(job string) func() error {
	return func() error {
		d, _, err := c.api.Jobs().LatestDeployment(job, nil)
		if err != nil {
			return err
		}
		return contains(d.Status, nomadapi.DeploymentStatusSuccessful)
	}
}

func (c *cluster) canary(t *testing.T) {
	old, _, err := c.api.Jobs().Allocations("arena", false, nil)
	must(t, err)
	c.run(t, c.berth, c.job(t, "arena", "nomad", "run", "--var", "release=2")...)
	c.arena(t, 4)
	c.run(t, c.nomad, "job", "promote", "-detach", "arena")
	var ids []string
	for _, a := range old {
		ids = append(ids, a.ID)
	}
	c.arena(t, 3, ids...)
}

func (c *cluster) stopCloses(t *testing.T) {
	var service api.Service
	must(t, getJSON(c.servers, "http://127.0.0.1:4780/v1/services/arena", &service))
	if len(service.Endpoints) != 9 {
		t.Fatalf("got %+v", service)
	}
	c.run(t, c.nomad, "job", "stop", "-detach", "arena")
	lab.Eventually(t, "the claims to go", count[api.Claim](c, "claims?service=arena", 0))
	for _, e := range service.Endpoints {
		lab.Eventually(t, "the port to close", func() error { return dropped(c.allowed, addressOf(e)) })
	}
}

// The bridge gives the address to another allocation, to which the port would then lead.
func (c *cluster) forwardEndsWithoutSync(t *testing.T) {
	c.run(t, c.berth, c.job(t, "arena", "nomad", "run", "--detach")...)
	c.arena(t, 3)
	forwards := func() (all string) {
		for _, n := range c.nodes {
			all += n.Run(c.berth, "firewall", "show")
		}
		return all
	}
	must(t, contains(forwards(), "172.26."))
	c.sync.Signal(syscall.SIGSTOP)
	defer c.sync.Signal(syscall.SIGCONT)
	c.run(t, c.nomad, "job", "stop", "-detach", "arena")
	lab.Eventually(t, "the forwards to end", func() error {
		if left := forwards(); strings.Contains(left, "172.26.") {
			return errors.New(left)
		}
		return nil
	})
}

func (c *cluster) nomadDown(t *testing.T) {
	c.run(t, c.berth, c.job(t, "count-dash", "nomad", "run")...)
	sidecar := func() error { return connects(c.allowed, c.dashboardSidecar()) }
	lab.Eventually(t, "the sidecar", sidecar)
	lab.Eventually(t, "both claims", count[api.Claim](c, "claims?range=sidecar", 2))
	logged := len(c.sync.Output())
	c.nomadServer.Kill()
	lab.Eventually(t, "sync to notice", func() error { return contains(c.sync.Output()[logged:], "asking Nomad") })
	must(t, errors.Join(sidecar(), count[api.Claim](c, "claims?range=sidecar", 2)(), count[api.Reservation](c, "reservations", 2)()))
}

func (c *cluster) dashboardSidecar() string {
	if all, _ := c.catalog("dashboard-sidecar-proxy"); len(all) > 0 {
		return all[0].address()
	}
	return "not in Consul yet"
}

func (c *cluster) parsesByAPI(t *testing.T) {
	args := c.job(t, "arena", "nomad", "rewrite", "--var-file", c.write(t, "arena.vars", `release = "from a file"`))
	cmd := c.servers.Command(c.berth, args...)
	cmd.Env = append(cmd.Env, "PATH="+c.dir, "NOMAD_VAR_release=beaten", "NOMAD_VAR_of_another_job=1")
	byAPI, err := c.servers.OutputCmd(cmd)
	must(t, errors.Join(err, contains(byAPI, "from a file")))
	if byProgram := c.run(t, c.berth, args...); byAPI != byProgram {
		t.Errorf("the API gives\n%s\nand the program\n%s", byAPI, byProgram)
	}
}
