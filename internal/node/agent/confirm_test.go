//go:build linux || darwin

package agent

import (
	"errors"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/node/firewall"
)

// following returns an agent that has applied a snapshot with one range. None of its tasks run.
func following(t *testing.T, cfg Config) (*agent, *running) {
	cfg.Node, cfg.Address, cfg.GuardStrangers = "n1", ip("10.0.0.5"), true
	a, kernel := newAgent(cfg), &running{t: t}
	a.kernel, a.journal.runPath = kernel, filepath.Join(t.TempDir(), "state.jsonl")
	a.apply(api.Event{Type: api.EventSnapshot, Epoch: "first", Revision: 1, Objects: api.Objects{
		Ranges: []api.Range{officeRange()},
		Nodes:  []api.Node{{Name: "n1", Address: cfg.Address, Status: api.NodeStatus{AgentIdentity: &a.identity}}},
	}})
	return a, kernel
}

func TestTheKernelHasAChangeByTheTimeItCanBeConfirmed(t *testing.T) {
	for name, c := range map[string]struct {
		change api.Event
		want   firewall.Reason
	}{
		"a claim":         {api.Event{Objects: api.Objects{Claims: []api.Claim{{Name: "a", Node: "n1", Ports: []api.Port{{HostPort: 17000}}}}}}, firewall.ReasonClaimed},
		"other sources":   {api.Event{Objects: api.Objects{Ranges: []api.Range{{Name: "default", Ports: officeRange().Ports}}}}, firewall.ReasonSource},
		"a removed range": {api.Event{Removed: api.Objects{Ranges: []api.Range{officeRange()}}}, firewall.ReasonUnguarded},
	} {
		a, kernel := following(t, Config{})
		c.change.Type, c.change.Revision = api.EventChange, 2
		a.apply(c.change)
		v := kernel.rules.Verdict(firewall.Packet{Source: ip("10.1.0.7"), Protocol: api.TCP, Port: 17000})
		if h := (&reporter{agent: a}).heartbeat(); h.Revision != 2 || v.Reason != c.want {
			t.Errorf("%s: revision %d is confirmed, and the port is %s", name, h.Revision, v)
		}
	}
}

func TestANewAddressOfTheNodeReachesTheKernel(t *testing.T) {
	a, kernel := following(t, Config{})
	before := kernel.installs
	a.apply(api.Event{Type: api.EventChange, Revision: 2, Objects: api.Objects{Nodes: []api.Node{{Name: "n1", Address: ip("10.0.0.6")}}}})
	if kernel.installs == before {
		t.Error("the rules are still those for the old address")
	}
}

// busy is a kernel that has yet to write a large claim.
type busy struct{ *running }

func (busy) Queued() []string { return []string{"large"} }

func TestAHeartbeatSaysWhatTheKernelLacks(t *testing.T) {
	a, kernel := following(t, Config{})
	a.kernel = busy{kernel}
	a.GuardStrangers = false
	a.lockout.holdAll(officeRange().Ports, time.Now().Add(time.Hour))
	h := (&reporter{agent: a}).heartbeat()
	if !slices.Equal(h.Queued, []string{"large"}) || !slices.Equal(h.HeldBack, []string{"default"}) || !slices.Equal(h.HeldBackPorts, officeRange().Ports) {
		t.Errorf("the heartbeat is %+v", h)
	}
}

func TestAnAgentIsNotReadyWhileTheKernelRefusesItsRules(t *testing.T) {
	t.Parallel()
	s, cfg := cluster(t)
	a, _ := following(t, cfg)
	must(s.Client.Join(t.Context(), api.Join{Node: api.Node{Name: "n1", Address: cfg.Address}, Agent: a.identity}))(t)
	r := reporter{agent: a}
	for _, refusal := range []error{errors.New("no memory"), nil} {
		a.note(refusal)
		r.turn(t.Context())
		if r.ready != (refusal == nil) {
			t.Errorf("the kernel answered %v, and ready is %t", refusal, r.ready)
		}
	}
}

// counting is a kernel that counts the bans which it is given.
type counting struct {
	*running
	bans int
}

func (c *counting) UpdateAccess(change firewall.Access) error {
	c.bans += len(change.Bans) + len(change.RemovedBans)
	return c.running.UpdateAccess(change)
}

func TestAChangeOfRangesLoadsNoBanAgainAndLosesNone(t *testing.T) {
	a, kernel := following(t, Config{})
	counted := &counting{running: kernel}
	a.kernel = counted
	ban := api.Ban{Name: "list", From: []api.Source{"10.1.0.7"}}
	a.apply(api.Event{Type: api.EventChange, Revision: 2, Objects: api.Objects{Bans: []api.Ban{ban}}})
	wider := officeRange()
	wider.Allow = []api.Source{"any"}
	reason := func() firewall.Reason {
		return kernel.rules.Verdict(firewall.Packet{Source: ip("10.1.0.7"), Protocol: api.TCP, Port: 17000}).Reason
	}
	a.apply(api.Event{Type: api.EventChange, Revision: 3, Objects: api.Objects{Ranges: []api.Range{wider}}})
	if counted.bans != 1 || reason() != firewall.ReasonBanned {
		t.Errorf("the kernel was given %d bans, and says %s", counted.bans, reason())
	}
	a.apply(api.Event{Type: api.EventChange, Revision: 4, Objects: api.Objects{Ranges: []api.Range{officeRange()}}, Removed: api.Objects{Bans: []api.Ban{ban}}})
	if reason() != firewall.ReasonUnclaimed {
		t.Errorf("after the ban's removal the kernel says %s", reason())
	}
}
