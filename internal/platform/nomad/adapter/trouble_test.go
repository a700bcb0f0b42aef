package adapter

import (
	"net/netip"
	"strings"
	"testing"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/platform/nomad"
	"github.com/berth/berth/internal/testkit/servertest"
)

func TestLostRangesNeitherOpenNomadsPortNorFreeAForwardedOne(t *testing.T) {
	f := start(t)
	f.addAgent()
	f.place(forwardedJob(), "play:23000:80")
	held := f.claims()

	f.berth = servertest.Start(t)
	f.adapter.Berth = f.berth.Client
	f.addAgent()
	must(t, f.change(func() {}))
	for _, c := range f.claims() {
		if c.Ports[0].HostPort != 0 {
			t.Errorf("before the agent's report, sync claims %+v", c)
		}
	}

	kept := []api.KeptRange{{Name: "game", Ports: api.Spans{{First: 7000, Last: 7001}}}}
	_, err := f.berth.Client.Report(t.Context(), "host1", api.Report{ID: "lost", Agent: "agent", Epoch: "lost", Revision: 9, Claims: held, KeptRanges: kept})
	must(t, err)
	if err := f.change(func() {}); err == nil || !strings.Contains(err.Error(), "recover") {
		t.Errorf("while the node keeps its ranges, a pass gives %v", err)
	}
	newRewriter(t, f.berth, usualRanges)
	f.berth.Heartbeat(t, "host1", api.Heartbeat{Position: f.berth.Position(t), AgentStatus: api.AgentStatus{Firewall: true}, KeptRanges: []api.KeptRange{}})
	must(t, f.change(func() {}))
	if f.expect(1, "j-g/play=10.0.0.1:7000"); f.claims()[0].UID != held[0].UID {
		t.Errorf("got %+v, want %+v", f.claims(), held)
	}
}

func TestAnAllocationWithoutClaimsWaitsForKeptRangesToo(t *testing.T) {
	f := start(t)
	f.place(forwardedJob(), "play:23000:80")

	f.berth = servertest.Start(t)
	f.adapter.Berth = f.berth.Client
	f.addAgent()
	kept := []api.KeptRange{{Name: "game", Ports: api.Spans{{First: 7000, Last: 7001}}}}
	_, err := f.berth.Client.Report(t.Context(), "host1", api.Report{ID: "lost", Agent: "agent", Epoch: "lost", Revision: 9, KeptRanges: kept})
	must(t, err)
	if err := f.change(func() {}); err == nil || !strings.Contains(err.Error(), "recover") {
		t.Errorf("while the node keeps its ranges, a pass gives %v", err)
	}
	if claims := f.claims(); len(claims) > 0 {
		t.Errorf("without the ranges, sync claims %+v", claims)
	}
}

func TestAStaticPortThatIsForwardedElsewhereIsNotPublished(t *testing.T) {
	f := start(t)
	f.addAgent()
	_, err := f.berth.Client.PutClaim(t.Context(), api.Claim{Name: "other", Node: "host1", TargetAddress: netip.MustParseAddr("172.26.64.9"), Ports: []api.Port{{HostPort: 7000}}})
	must(t, err)
	f.place(jobText("j", `"Networks":[{"ReservedPorts":[{"Label":"http","Value":7000}]}]`), "http:7000:0")
	f.expect(2)
	if problem := f.claims()[0].Labels[nomad.ProblemLabel]; !strings.Contains(problem, "claim other") {
		t.Errorf("the problem is %q", problem)
	}
	must(t, f.berth.Client.Release(t.Context(), "other", ""))
	must(t, f.change(func() {}))
	f.expect(1, "j-g/http=10.0.0.1:7000")
}
