//go:build linux || darwin

package agent

import (
	"testing"

	"github.com/berth/berth/api"
)

func officeRange() api.Range {
	return api.Range{Name: "default", Ports: api.Spans{{First: 17000, Last: 17099}}, Allow: []api.Source{"10.1.0.0/24"}, Open: api.OpenClaimed, GuardTarget: new(true)}
}

func TestTheProcessesOfAMachineThatThisOneWasClonedFromAreNotJudged(t *testing.T) {
	a := newAgent(Config{Node: "n1", Address: ip("10.0.0.5")})
	identity := a.identity
	identity.OtherBoots = []string{"of-the-original"}
	a.live = true
	a.known.View.Nodes = map[string]api.Node{"n1": {Name: "n1", Status: api.NodeStatus{AgentIdentity: &identity}}}
	a.known.View.Claims = map[string]api.Claim{
		"theirs": {Name: "theirs", Process: &api.Process{PID: 7, Boot: "of-the-original"}},
		"ours":   {Name: "ours", Process: &api.Process{PID: 7, Boot: "an-earlier-one"}},
	}
	if judged := a.claimsOfProcesses(); len(judged) != 1 || judged[0].name != "ours" {
		t.Errorf("the agent would free %+v", judged)
	}
}
