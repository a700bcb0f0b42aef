package runner

import (
	"errors"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/testkit/lab"
	"github.com/berth/berth/internal/testkit/servertest"
)

// guardedNode has a public and a private range, and an agent for which the test speaks.
type guardedNode struct {
	*servertest.Server
	t      *testing.T
	runner *Runner
}

func newGuardedNode(t *testing.T) guardedNode {
	s, r := setUp(t)
	s.AddRange(t, "tools", "18500-18509", "10.1.0.0/24")
	r.patience = 50 * time.Millisecond
	return guardedNode{s, t, r}
}

func (n guardedNode) agentSays(status api.AgentStatus) {
	n.t.Helper()
	n.Heartbeat(n.t, "n1", api.Heartbeat{AgentStatus: status})
}

func (n guardedNode) holdsNothing() error {
	claims, err := n.Client.Claims(n.t.Context(), api.ClaimFilter{})
	if err == nil && len(claims) > 0 {
		err = errors.New("the ports are still held")
	}
	return err
}

func TestAProgramStartsOnlyIfItsSourcesAreEnforced(t *testing.T) {
	public, private, inNoRange := api.Port{Name: "a"}, api.Port{Name: "b", Range: "tools"}, api.Port{Name: "c", HostPort: 18520}
	failing := &api.AgentStatus{Firewall: true, Problem: "the kernel says no"}
	for name, c := range map[string]struct {
		agent     *api.AgentStatus
		ports     []api.Port
		mesh      *api.Mesh
		unguarded bool
		refusal   string
	}{
		"there is no agent":                          {ports: []api.Port{public, private}, refusal: "has no agent"},
		"the agent has stopped":                      {agent: &api.AgentStatus{Firewall: true, Stopped: true}, ports: []api.Port{private}, refusal: "has stopped"},
		"the agent does not confirm":                 {agent: &api.AgentStatus{Firewall: true}, ports: []api.Port{private}, refusal: "has not confirmed"},
		"the kernel refuses the rules":               {agent: failing, ports: []api.Port{private}, refusal: "the kernel says no"},
		"packets go round the rules":                 {agent: &api.AgentStatus{Firewall: true, Bypass: "Cilium is first"}, ports: []api.Port{private}, refusal: "Cilium is first"},
		"a port in no range excuses no more":         {agent: failing, ports: []api.Port{inNoRange, private}, refusal: "the kernel says no"},
		"a port is for its sidecar only":             {ports: []api.Port{public, {Name: "s", Range: "default", Sidecar: true}}, mesh: &api.Mesh{Port: "a"}, refusal: "has no agent"},
		"a range that is held back is not confirmed": {agent: &api.AgentStatus{Firewall: true, HeldBack: []string{"tools"}}, ports: []api.Port{private}, refusal: "holds back"},
		"its range allows anyone":                    {ports: []api.Port{public}},
		"its port is in no range":                    {ports: []api.Port{inNoRange}},
		"the firewall was turned off":                {agent: &api.AgentStatus{}, ports: []api.Port{private}},
		"the user asks for it":                       {ports: []api.Port{private}, unguarded: true},
	} {
		t.Run(name, func(t *testing.T) {
			n, ran := newGuardedNode(t), filepath.Join(t.TempDir(), "ran")
			if c.agent != nil {
				n.agentSays(*c.agent)
			}
			spec := shell("touch " + ran)
			spec.Claim.Ports, spec.Claim.Mesh, n.runner.Unguarded = c.ports, c.mesh, c.unguarded
			_, err := n.runner.Run(t.Context(), spec)
			_, notRun := os.Stat(ran)
			switch {
			case c.refusal == "":
				must(t, errors.Join(err, notRun))
			case notRun == nil:
				t.Error("the program ran")
			case err == nil || !strings.Contains(err.Error(), c.refusal) || !strings.Contains(err.Error(), "--unguarded"):
				t.Errorf("got %v", err)
			}
			must(t, n.holdsNothing())
		})
	}
}

func TestAGroupStartsNoneIfOneIsNotEnforced(t *testing.T) {
	n, private := newGuardedNode(t), shell("exec sleep 1000")
	private.Claim.Name, private.Claim.Ports[0].Range = "private", "tools"
	g := n.runner.NewGroup(io.Discard)
	err := g.Start(t.Context(), []Spec{shell("exec sleep 1000"), private}, false, func([]api.Claim) { t.Error("it went on to start programs") })
	if g.Close(); err == nil || !strings.Contains(err.Error(), "private: ") {
		t.Errorf("got %v", err)
	}
	must(t, n.holdsNothing())
}

func TestAGroupThatKeepsGoingChecksEveryStart(t *testing.T) {
	n, dir := newGuardedNode(t), t.TempDir()
	private := shell("echo >>starts; until rm end; do sleep 0.02; done")
	private.Dir, private.Claim.Name, private.Claim.Ports[0].Range = dir, "private", "tools"
	g := n.runner.NewGroup(io.Discard)
	t.Cleanup(g.Close)
	expect := func(starts int, refusal string) {
		t.Helper()
		lab.Eventually(t, "the program to run or be refused", func() error {
			lines, _ := os.ReadFile(filepath.Join(dir, "starts")) // there is none before the first
			_, released := n.Client.Claim(t.Context(), "private")
			troubles := append(g.Troubles(), Trouble{})
			if len(lines) != starts || (released != nil) != (refusal != "") || !strings.Contains(troubles[0].StartError, refusal) {
				return errors.Join(errors.New("not yet: "+troubles[0].StartError), released)
			}
			return nil
		})
	}

	var started []api.Claim
	err := g.Start(t.Context(), []Spec{private, shell("exec sleep 1000")}, true, func(c []api.Claim) { started = c })
	if err == nil || len(started) != 1 || started[0].Name != "w" {
		t.Fatalf("started %v, with %v", started, err)
	}
	expect(0, "has no agent")
	n.agentSays(api.AgentStatus{})
	expect(1, "")

	n.agentSays(api.AgentStatus{Firewall: true, Problem: "the kernel says no"})
	lab.Eventually(t, "that it would not start again", func() error {
		if n.runner.CheckEnforced(t.Context(), "n1", []Spec{private}, nil) == nil {
			return errors.New("it would")
		}
		return nil
	})
	must(t, os.WriteFile(filepath.Join(dir, "end"), nil, 0o600))
	expect(1, "the kernel says no")
}
