package cli_test

import (
	"net/netip"
	"strings"
	"testing"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/testkit/servertest"
)

func TestADryRunSaysWhatANodeWouldGiveUp(t *testing.T) {
	s, ctx := servertest.Start(t), t.Context()
	must := func(_ any, err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	must(s.Client.Join(ctx, api.Join{Node: api.Node{Name: "n1", Address: netip.MustParseAddr("10.0.0.1")}, Agent: api.AgentIdentity{ID: "a"}}))
	must(s.Client.Report(ctx, "n1", api.Report{
		ID: "lost", Agent: "a", Epoch: "another", Revision: 9, KeptRanges: []api.KeptRange{{Name: "tools", Ports: api.Spans{{First: 7100, Last: 7199}}}},
	}))
	beat := api.Heartbeat{Agent: "a"}
	beat.Protocol, beat.KeptBans = api.ProtocolVersion, "blocklist"
	must(s.Client.Heartbeat(ctx, "n1", beat))

	const opens = "gives up its own range tools: opens 7100-7199"
	for command, want := range map[string][]string{
		"nodes recover n1 --dry-run":         {"berth nodes recover n1 --force"},
		"nodes recover n1 --dry-run --force": {opens, "lifts the bans that only it knows: blocklist"},
		"nodes remove n1 --dry-run --force":  {opens},
	} {
		out, err := berthCommand(t, s.URL, strings.Fields(command)...).CombinedOutput()
		for _, text := range want {
			if !strings.Contains(string(out), text) || (err == nil) != strings.Contains(command, "--force") {
				t.Errorf("berth %s gave %v, and should say %q:\n%s", command, err, text, out)
			}
		}
	}
	if n, err := s.Client.Node(ctx, "n1"); err != nil || len(n.Status.KeptRanges) != 1 {
		t.Errorf("the dry runs left %+v, %v", n.Status, err)
	}
}
