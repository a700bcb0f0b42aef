package adapter

import (
	"cmp"
	"context"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/control/registry"
	"github.com/berth/berth/internal/testkit/lab"
	"github.com/berth/berth/internal/testkit/servertest"
)

// guardedRanges are the manual's, and two that open only what is claimed.
const guardedRanges = `
  - {name: nomad, ports: 20000-32000, managedBy: nomad, allow: [10.1.0.0/24], permit: [sidecar-callers]}
  - {name: game, ports: 7000-7099, allow: [any]}
sources:
  sidecar-callers: [10.9.0.0/24]`

func parsed(t *testing.T, fields ...string) *Job {
	j, err := ParseJob([]byte(jobText("j", fields...)), "")
	must(t, err)
	return j
}

func TestWhichJobsNeedSync(t *testing.T) {
	const http = `{"Label":"http"}`
	claimed := strings.Replace(guardedRanges, "managedBy: nomad", "managedBy: nomad, open: claimed", 1)
	withoutDMZ := strings.Replace(guardedRanges, ", permit: [sidecar-callers]", "", 1)
	taskPort := `"Tasks":[{"Name":"t","Resources":{"Networks":[{"DynamicPorts":[{"Label":"old"}]}]}}]`
	for _, c := range []struct {
		name, ranges string
		fields       []string
		want         string
	}{
		{"a dynamic port", guardedRanges, []string{bridge("", http)}, ""},
		{"a dynamic port that opens when it is claimed", claimed, []string{bridge("", http)}, `port "http"`},
		{"a task's port", guardedRanges, []string{taskPort}, ""},
		{"a task's port that opens when it is claimed", claimed, []string{taskPort}, `port "old"`},
		{"a gateway that opens when it is claimed", claimed, []string{`"Services":[{"Name":"gw","Connect":{"Gateway":{}}}]`}, `port "gw"`},
		{"a sidecar with more callers", guardedRanges, []string{bridge("", ""), meshed("")}, `port "connect-proxy-web"`},
		{"a pinned sidecar with more callers", guardedRanges, []string{bridge("", ""), meshed("21111")}, `port "connect-proxy-web"`},
		{"a sidecar with the range's callers", withoutDMZ, []string{bridge("", ""), meshed("21111")}, ""},
		{"a static port in no range", claimed, []string{bridge(`{"Label":"http","Value":80}`, "")}, ""},
		{"a static port that a sidecar may have had", guardedRanges, []string{bridge(`{"Label":"http","Value":21200}`, "")}, `port "http"`},
		{"a static port in a range of Berth's", guardedRanges, []string{bridge(`{"Label":"http","Value":7000}`, "")}, `port "http"`},
		{"a forwarded port", guardedRanges, []string{bridge("", http), meta("http", "range=game")}, `port "http"`},
		{"own sources", guardedRanges, []string{bridge("", http), meta("http", "allow=10.1.0.7")}, `port "http"`},
		{"a route", guardedRanges, []string{`"Tasks":[{"Name":"t","Services":[{"Name":"web","Tags":["traefik.enable=true"]}]}]`}, `service "web"`},
		{"no route", guardedRanges, []string{bridge("", http), `"Services":[{"Name":"web","Tags":["traefik.enable=false"]}]`}, ""},
	} {
		j := parsed(t, c.fields...)
		got := j.view.whatNeedsClaim(rangesOf(t, c.ranges))
		if !j.view.concernsBerth() || !strings.Contains(got, c.want) || (got == "") != (c.want == "") {
			t.Errorf("%s: got %q, want %q", c.name, got, c.want)
		}
	}
}

func TestTheGateGoesByTheSyncOfTheJobsRegion(t *testing.T) {
	server := servertest.Start(t)
	ranges := newRewriter(t, server, guardedRanges).Ranges
	gate := Gate{Berth: server.Client, Cluster: DefaultCluster}
	report := func(name, problem string) {
		_, err := server.Client.PutAdapter(t.Context(), api.Adapter{Name: name, Within: api.Duration(time.Hour), Problem: problem})
		must(t, err)
	}
	expect := func(j *Job, region, want string) {
		t.Helper()
		j.view.Region = region
		trouble := gate.trouble(t.Context(), &j.view)
		ctx, cancel := context.WithCancel(t.Context())
		defer cancel()
		if trouble != nil {
			cancel() // or it would wait for sync
		}
		if warnings, err := gate.judge(ctx, &j.view, ranges, trouble); !strings.Contains(fmt.Sprint(warnings, err), want) {
			t.Errorf("in region %q: got %q and %v, want %s", region, warnings, err, want)
		}
	}
	const passes = "[] <nil>"
	mesh, plain := parsed(t, bridge("", ""), meshed("")), parsed(t, bridge("", `{"Label":"http"}`))
	report("nomad.another", "")
	expect(mesh, "", "could not be reached, so the job is not submitted; try again once this is mended: sync does not run")
	expect(plain, "", "cannot publish them now: sync does not run; start berth nomad serve, or berth nomad sync] <nil>")
	report("nomad.default.east", "")
	report("nomad.default.west", "it has stopped")
	expect(mesh, "east", passes)
	expect(mesh, "west", "it has stopped")
	mesh.view.Stop = true
	expect(mesh, "west", passes)

	for allow, want := range map[string]string{"10.1.0.7": passes, "sidecar-callers": passes, "any": "allow any is too wide", "offce": `no source "offce"`} {
		expect(parsed(t, bridge("", `{"Label":"http"}`), meta("http", "allow="+allow)), "east", want)
	}
}

func TestSyncIsOutOfStepWhileWorkCanLandBesideAStoppedAgent(t *testing.T) {
	f := start(t)
	f.addAgent()
	must(t, f.change(func() {}))
	f.berth.Heartbeat(t, "host1", api.Heartbeat{AgentStatus: api.AgentStatus{Firewall: true, Stopped: true}})
	if err := f.change(func() {}); err == nil || !strings.Contains(err.Error(), "the agent of node host1 is down") {
		t.Errorf("got %v", err)
	}
	must(t, f.change(func() { f.eligibility = "ineligible" }))
}

// The servers mark no node as silent while most are, as the only one is here.
func TestSyncIsOutOfStepBesideAnAgentThatWasKilled(t *testing.T) {
	t.Parallel()
	f := startWith(t, servertest.StartWith(t, servertest.Options{Registry: registry.Config{SilentAfter: time.Second}}))
	f.addAgent()
	lab.Eventually(t, "sync to miss the agent", func() error {
		if err := f.change(func() {}); !strings.Contains(fmt.Sprint(err), "the agent of node host1 is down") {
			return fmt.Errorf("its pass ends with %w", err)
		}
		return nil
	})
}

func TestAPortWithItsOwnSourcesStaysAmongNomadsPorts(t *testing.T) {
	const others = "\n  - {name: default, ports: 8000-8099}"
	nomads := func(ports, allow string) string {
		return fmt.Sprintf("\n  - {name: n%[1]s, ports: %[1]s, managedBy: nomad, allow: [%s]}", ports, allow)
	}
	for ranges, want := range map[string]string{
		nomads("20000-32000", "any") + others:                                "<nil>",
		nomads("20000-24999", "any") + nomads("25000-32000", "any") + others: "<nil>",
		nomads("20000-24999", "any") + nomads("25000-32000", "10.2.0.0/24"):  "too wide",
		nomads("20000-24999", "any") + nomads("26000-32000", "any"):          "25000-25999",
	} {
		server := servertest.Start(t)
		all, j := newRewriter(t, server, ranges).Ranges, parsed(t, bridge("", `{"Label":"http"}`), meta("http", "allow=10.1.0.7"))
		port := j.view.planGroup(j.view.TaskGroups[0], all).Ports()[0]
		err := cmp.Or(port.Err, Gate{Berth: server.Client}.checkOwnSources(t.Context(), &j.view, all))
		if port.Method != 0 || !strings.Contains(fmt.Sprint(err), want) {
			t.Errorf("with %s\nits method is %d, and the error %v; want %s", ranges, port.Method, err, want)
		}
	}
}
