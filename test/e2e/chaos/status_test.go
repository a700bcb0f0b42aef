//go:build e2e && linux

package chaos_test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"slices"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/testkit/lab"
)

// The times that the manual allows for noticing, and slack for a busy machine.
const (
	noticeFlush   = 100*time.Millisecond + time.Second
	noticeSilence = 3*time.Second + time.Second
)

// trial is the state of the property test beyond the model.
type trial struct {
	*model
	// resume has, for each stopped or frozen program, what brings it back.
	resume map[*program]func()
	// doubtful is when a flush of a node's table must have been noticed.
	doubtful map[*node]time.Time
	// service is a program without a claim in the range's second span, if that exists.
	service net.Listener
	seen    map[api.FirewallState]int
}

const secondSpan api.HostPort = 7200

func (tr *trial) toggle(p *program) string {
	if resume := tr.resume[p]; resume != nil {
		delete(tr.resume, p)
		resume()
		return "resume"
	}
	if tr.random.IntN(2) == 0 {
		p.Kill()
		tr.resume[p] = p.start
		return "kill"
	}
	p.Signal(syscall.SIGSTOP)
	tr.resume[p] = func() { p.Signal(syscall.SIGCONT) }
	return "freeze"
}

func (tr *trial) applyRange() {
	tools := api.Range{Name: "tools", Ports: api.Spans{{First: firstPort, Last: lastPort}}, Allow: tr.allow, Cooldown: new(api.Duration)}
	if tr.service != nil {
		tools.Ports = append(tools.Ports, api.Span{First: secondSpan, Last: secondSpan})
	}
	lab.Eventually(tr.t, "the range to be stored", func() error {
		_, err := tr.admin.PutRange(tr.t.Context(), tools)
		return err
	})
}

// step does one thing at random, and says what. One server always runs.
func (tr *trial) step() string {
	n := tr.nodes[tr.random.IntN(len(tr.nodes))]
	switch tr.random.IntN(9) {
	case 0, 1:
		return tr.toggle(n.agent) + " the agent of " + n.name
	case 2:
		return tr.toggle(tr.servers[0]) + " a server"
	case 3:
		n.Run(lab.Peer(tr.t, "nft"), "flush", "ruleset")
		tr.doubtful[n] = time.Now().Add(noticeFlush)
		if tr.resume[n.agent] != nil {
			tr.doubtful[n] = time.Now().Add(noticeSilence)
		}
		return "flush " + n.name
	case 4, 5:
		tr.allow = []api.Source{"10.0.0.100", "10.0.0.101"}[:3-len(tr.allow)]
		tr.applyRange()
		return fmt.Sprint("allow ", tr.allow)
	case 6:
		if tr.service == nil {
			tr.service = n.Listen("tcp", fmt.Sprint(":", secondSpan))
			tr.applyRange()
			return "widen the range over a program on " + n.name
		}
		must(tr.t, tr.service.Close())
		tr.service = nil
		tr.applyRange()
		return "shrink the range"
	}
	tr.releaseOne(lab.Patience)
	tr.claim(lab.Patience)
	return "release and claim"
}

func isDropped(from *lab.Host, to *node, port api.HostPort) error {
	if answer, err := call(from, to, port); !errors.Is(err, errDropped) {
		return errors.Join(fmt.Errorf("%s got through to %d: %q", from.Name, port, answer), err)
	}
	return nil
}

// disagreement returns how real packets contradict an enforced claim.
func (tr *trial) disagreement(w *workload) error {
	answered := func(from *lab.Host) error {
		var answer string
		var err error
		for range 8 { // only a machine that is too busy needs a second try
			if answer, err = call(from, w.node, w.port()); answer == w.Name {
				return nil
			}
		}
		return errors.Join(fmt.Errorf("%s got %q", from.Name, answer), err)
	}
	checks := []func() error{
		func() error { return isDropped(tr.world, w.node, w.port()) },
		func() error { return answered(tr.office) },
		func() error {
			if slices.Contains(tr.allow, "10.0.0.101") {
				return answered(tr.guest)
			}
			return isDropped(tr.guest, w.node, w.port())
		},
	}
	problems := make([]error, len(checks))
	var calls sync.WaitGroup
	for i, check := range checks {
		calls.Go(func() { problems[i] = check() })
	}
	calls.Wait()
	return errors.Join(problems...)
}

func (tr *trial) check() {
	for _, until := range tr.doubtful {
		time.Sleep(time.Until(until))
	}
	ctx, cancel := context.WithTimeout(tr.t.Context(), lab.Patience)
	defer cancel()
	claims, err := tr.admin.Claims(ctx, api.ClaimFilter{})
	must(tr.t, err)
	var checks sync.WaitGroup
	for _, c := range claims {
		tr.seen[c.Status.Firewall]++
		if w := tr.live[c.Name]; w != nil && c.Status.Firewall == api.Enforced {
			checks.Go(func() {
				if err := tr.disagreement(w); err != nil {
					tr.t.Errorf("claim %s on %s is said to be enforced, but %v", c.Name, c.Node, err)
				}
			})
		}
	}
	// A number that is held back shows in its node's status, and not in that of claims on other numbers.
	for _, n := range tr.nodes {
		listed, err := tr.admin.Node(ctx, n.name)
		must(tr.t, err)
		tr.seen[listed.Status.Enforcement.Firewall]++
		if tr.service != nil && listed.Status.Enforcement.Firewall == api.Enforced {
			checks.Go(func() {
				if err := isDropped(tr.world, n, secondSpan); err != nil {
					tr.t.Errorf("node %s is said to be enforced, but %v", n.name, err)
				}
			})
		}
	}
	checks.Wait()
}

func TestWhateverIsSaidToBeEnforcedIs(t *testing.T) {
	t.Parallel()
	t.Logf("repeat with -chaos.seed %d", *seed)
	m := &model{site: newSite(t, true), random: rand.New(rand.NewPCG(*seed, 0)), live: map[string]*workload{}}
	tr := &trial{model: m, resume: map[*program]func(){}, doubtful: map[*node]time.Time{}, seen: map[api.FirewallState]int{}}
	t.Cleanup(func() {
		for _, resume := range tr.resume {
			resume()
		}
	})
	for range 6 {
		m.claim(lab.Patience)
	}
	m.settle()
	// It goes on until it has met every state, or it would prove little.
	for i := 0; (i < 40**passes || len(tr.seen) < 4) && !t.Failed(); i++ {
		if i > 400**passes {
			t.Fatalf("met only these states: %v", tr.seen)
		}
		t.Log(tr.step())
		tr.check()
	}
	t.Logf("claims and nodes seen in each state: %v", tr.seen)
}
