package adapter

import (
	"fmt"
	"strings"
	"testing"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/platform/nomad"
)

const webService = `"Services":[{"Name":"web","PortLabel":"http","Provider":"nomad"}]`

// registeredAt works out the claims of allocation "a" once Nomad's catalog has its service at a host port.
func (f *fixture) registeredAt(port int) []wantedClaim {
	ranges, err := f.berth.Client.Ranges(f.Context())
	must(f, err)
	node, err := f.berth.Client.Node(f.Context(), "host1")
	must(f, err)
	c := newClaimer(f.adapter.allocations["a"], node, api.Labels{})
	c.registered[0] = registration{Address: "10.0.0.1", Port: port}
	return c.claims(ranges, nil)
}

func TestAPortThatMissedItsRangeAndIsInNoOtherIsShut(t *testing.T) {
	f := start(t)
	f.addAgent()
	f.place(jobText("j", bridge(`{"Label":"http","Value":19099}`, ""), meta("http", "range=game"), webService), "http:19099:0")
	f.expectShut(19099)
	if got := f.registeredAt(19099); len(got) != 1 || got[0].IsReady() || got[0].Ports[0].HostPort != 0 {
		t.Errorf("once it is registered: got %+v", got)
	}
}

// expectShut checks that nothing is published, and that the one claim closes Nomad's host port to other hosts.
func (f *fixture) expectShut(number api.HostPort) {
	f.Helper()
	f.expect(1)
	if ports := f.claims()[0].Ports; len(ports) != 1 || ports[0].HostPort != 0 || ports[0].TwinPort != number {
		f.Errorf("got %+v", ports)
	}
}

func TestAPortThatMissedItsRangeAndIsClosedIsNotPublished(t *testing.T) {
	f := start(t)
	f.addAgent()
	newRewriter(t, f.berth, "\n  - {name: nomad, ports: 22000-24000, allow: [any], managedBy: nomad, open: claimed}")
	f.place(jobText("j", bridge("", `{"Label":"http"}`), meta("http", "range=gaem"), webService), "http:23000:0")
	got := f.registeredAt(23000)
	if len(got) != 1 || got[0].IsReady() || got[0].Ports[0].HostPort != 0 || !strings.Contains(got[0].Labels[nomad.ProblemLabel], "stays closed") {
		t.Errorf("got %+v", got)
	}
}

func TestAHealthChecksPortIsNamedAsInNomad(t *testing.T) {
	f := start(t)
	f.addAgent()
	const key = "traefik.http.services.s.loadbalancer.healthcheck.port"
	service := `"Services":[{"Name":"web","PortLabel":"http","Tags":["traefik.enable=true","` + key + `=${NOMAD_PORT_admin}"]}]`
	ports := bridge("", `{"Label":"http"},{"Label":"admin"}`)
	f.place(jobText("j", ports, service), "http:23000:0", "admin:23001:0")
	if c := f.claims(); len(c) != 1 || c[0].Labels[key] != "name:admin" {
		t.Errorf("got %+v", c)
	}
	f.place(jobText("j", ports, service, meta("admin", "range=game")), "http:23000:0", "admin:23001:0")
	f.expectLog("put both in ranges that Berth allocates, or neither")
}

func TestAPortKeepsItsClaimWhenItsRangeIsRenamed(t *testing.T) {
	f := start(t)
	f.addAgent()
	rename := func(name string) {
		ranges := rangesOf(t, fmt.Sprintf(" [{name: %s, ports: 22000-24000, allow: [any], managedBy: nomad, open: claimed}]", name))
		_, err := f.berth.Client.Apply(t.Context(), api.Apply{Ranges: ranges, Prune: true})
		must(t, err)
	}
	rename("old")
	f.place(jobText("j", bridge("", `{"Label":"http"}`), meta("http", "range=old,allow=10.1.0.0/24")), "http:23000:0")
	before := f.claims()[0]
	rename("new")
	must(t, f.change(func() {}))
	f.expect(1, "j-g/http=10.0.0.1:23000")
	if now := f.claims()[0]; now.UID != before.UID || now.Ports[0].Range != "new" || !strings.Contains(now.Labels[nomad.ProblemLabel], `no range "old"`) {
		t.Errorf("got %+v, after %+v", now, before)
	}
}
