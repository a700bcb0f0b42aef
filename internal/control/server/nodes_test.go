package server_test

import (
	"net/netip"
	"strings"
	"testing"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/testkit/servertest"
)

func wantRefusal(t *testing.T, err error, code api.Code, text string) {
	t.Helper()
	if api.CodeOf(err) != code || !strings.Contains(err.Error(), text) {
		t.Fatalf("got %v, want %s with %q", err, code, text)
	}
}

func TestLabelsThatWouldOpenARangeNeedAnAdminsForce(t *testing.T) {
	s, secrets := cluster(t)
	ctx, adapter, agent := t.Context(), s.ClientFor(t, secrets["adapter"]), s.ClientFor(t, secrets["node"])
	_, err := s.Client.PutRange(ctx, api.Range{Name: "db", Ports: api.Spans{{First: 5432, Last: 5432}}, Nodes: api.Labels{"role": "db"}})
	must(t, err)
	bare := api.Node{Name: "n1", Address: netip.MustParseAddr("10.0.0.1")}
	guard := func(listening api.Spans) {
		n := bare
		n.Labels = api.Labels{"role": "db"}
		_, err := agent.Join(ctx, api.Join{Node: n, Agent: api.AgentIdentity{ID: "a"}})
		must(t, err)
		_, err = agent.Heartbeat(ctx, "n1", api.Heartbeat{Agent: "a", AgentStatus: api.AgentStatus{Firewall: true, Strangers: api.PortSet{TCP: listening}}})
		must(t, err)
	}
	const opens = `would lose range "db", which opens 5432 there to anyone`

	guard(nil)
	_, err = s.Client.PutNode(ctx, bare)
	wantRefusal(t, err, api.CodeRangeInUse, opens)
	_, err = agent.PutNode(ctx, bare)
	wantRefusal(t, err, api.CodeForbidden, "role node")
	_, err = agent.Join(ctx, api.Join{Node: bare, Agent: api.AgentIdentity{ID: "a"}})
	wantRefusal(t, err, api.CodeRangeInUse, opens)
	_, err = adapter.PutNode(ctx, bare)
	must(t, err)

	guard(api.Spans{{First: 5432, Last: 5432}})
	_, err = adapter.PutNode(ctx, bare)
	wantRefusal(t, err, api.CodeRangeInUse, opens)
	_, err = adapter.ForcePutNode(ctx, bare)
	wantRefusal(t, err, api.CodeForbidden, "only an admin")
	if n, err := s.Client.ForcePutNode(ctx, bare); err != nil || len(n.Labels) > 0 {
		t.Errorf("with force: got %+v, %v", n, err)
	}
}

// keepTools has n1's agent report a lost claim, and the lost range that it is in.
func keepTools(t *testing.T, s *servertest.Server) {
	_, err := s.Client.Report(t.Context(), "n1", api.Report{
		ID: "lost", Epoch: "another", Revision: 9, KeptRanges: []api.KeptRange{{Name: "tools", Ports: api.Spans{{First: 7100, Last: 7199}}}},
		Claims: []api.Claim{{Name: "a", UID: "uid-a", Node: "n1", Ports: []api.Port{{HostPort: 7100}}}},
	})
	must(t, err)
}

func TestRemovingANodeThatKeepsRangesNeedsAnAdminsForce(t *testing.T) {
	s, secrets := cluster(t)
	ctx, adapter := t.Context(), s.ClientFor(t, secrets["adapter"])
	keepTools(t, s)
	wantRefusal(t, s.Client.DeleteNode(ctx, "n1"), api.CodeRangeInUse, "tools (7100-7199); define them again with berth apply, or give them up: berth nodes remove n1 --force")
	wantRefusal(t, adapter.ForceDeleteNode(ctx, "n1"), api.CodeForbidden, "only an admin")
	if n, err := s.Client.Node(ctx, "n1"); err != nil || n.Status.Draining {
		t.Errorf("the refusal left %+v, %v", n, err)
	}
	_, err := s.Client.Claim(ctx, "a")
	must(t, err)
	must(t, s.Client.ForceDeleteNode(ctx, "n1"))
	_, err = s.Client.Claim(ctx, "a")
	wantRefusal(t, err, api.CodeNotFound, "no claim")
}

func TestOnlyAnAdminsForceGivesUpKeptRanges(t *testing.T) {
	s, secrets := cluster(t)
	ctx := t.Context()
	keepTools(t, s)
	observed := api.Claim{Name: "b", UID: "uid-b", Node: "n1", ManagedBy: api.ManagedByNomad, Ports: []api.Port{{HostPort: 22000}}}
	for _, role := range []string{"adapter", "admin"} {
		for _, claims := range [][]api.Claim{nil, {observed}} {
			if n, err := s.ClientFor(t, secrets[role]).ReportHoldings(ctx, "n1", claims); err != nil || len(n.Status.KeptRanges) != 1 || !n.Status.Recovering {
				t.Fatalf("a report of %s with %d claims left %+v, %v", role, len(claims), n.Status, err)
			}
		}
	}
	_, err := s.Client.RecoverNode(ctx, "n1", false)
	wantRefusal(t, err, api.CodeRangeInUse, "berth nodes recover n1 --force")
	if n, err := s.Client.RecoverNode(ctx, "n1", true); err != nil || len(n.Status.KeptRanges) > 0 || n.Status.Recovering {
		t.Errorf("with force: got %+v, %v", n.Status, err)
	}
}
