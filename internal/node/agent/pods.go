package agent

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"net/netip"
	"slices"
	"time"

	"github.com/fsnotify/fsnotify"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/wait"
)

// podCheck keeps a Pod's ports from leading to the next Pod that gets its
// address, and likewise a Nomad allocation's. The servers may be down when that
// happens, so the node decides. The agent's mutex guards it.
type podCheck struct {
	// pods is nil if the agent does not check.
	pods podsByAddress
	// withheld names the claims that are kept out of the rules.
	withheld map[string]bool
	// proven is set once the CNI results have borne out a claim, which shows that they are the right ones.
	proven bool
}

// misleads reports whether a claim would forward to an address that is not its Pod's.
func (p *podCheck) misleads(c api.Claim) bool {
	uid := c.Labels[api.ObjectUIDLabel]
	notItsOwn := func(target netip.Addr) bool { return p.pods[target] != uid }
	return p.pods != nil && uid != "" && c.Forwarded() && slices.ContainsFunc(c.Targets(), notItsOwn)
}

// filter returns a change of claims as the rules are to get it: one that
// misleads opens nothing, and only keeps its twin ports shut.
func (p *podCheck) filter(removed, put []api.Claim) (out, in []api.Claim) {
	if p.pods == nil {
		return removed, put
	}
	for _, c := range removed {
		delete(p.withheld, c.Name)
	}
	for _, c := range put {
		delete(p.withheld, c.Name)
		if p.misleads(c) {
			p.withheld[c.Name] = true
			c = twinsOnly(c)
		} else if c.Forwarded() && c.Labels[api.ObjectUIDLabel] != "" {
			p.proven = true
		}
		in = append(in, c)
	}
	return removed, in
}

// unseenPods returns the closed ports, and a reason, if the CNI results may be the wrong ones. The caller holds a.mu.
func (a *agent) unseenPods() (closed api.Spans, reason string) {
	if a.podCheck.proven || len(a.podCheck.withheld) == 0 {
		return nil, ""
	}
	for name := range a.podCheck.withheld {
		for _, p := range a.known.View.Claims[name].Ports {
			if p.HostPort != 0 {
				closed = append(closed, p.Span())
			}
		}
	}
	return api.MergeSpans(closed...), "the CNI results give no Pod or allocation the address that its claim has, so none of their ports is forwarded"
}

func twinsOnly(c api.Claim) api.Claim {
	all := c.Ports
	c.Ports = nil
	for _, p := range all {
		if p.TwinPort != 0 {
			c.Ports = append(c.Ports, api.Port{Name: p.Name, Protocol: p.Protocol, Policy: api.PolicyNone, TargetPort: p.TargetPort, TwinPort: p.TwinPort})
		}
	}
	return c
}

// filterAll is filter for rules that start anew.
func (p *podCheck) filterAll(claims map[string]api.Claim) []api.Claim {
	p.withheld = map[string]bool{}
	_, in := p.filter(nil, slices.Collect(maps.Values(claims)))
	return in
}

// startPodCheck reads the Pods' addresses, which must happen before any rule
// is made. The task that it returns keeps them current.
func (a *agent) startPodCheck() (task func(context.Context)) {
	if a.CNIResults == "" || a.kernel == nil {
		return func(context.Context) {}
	}
	results := &cniResults{dir: a.CNIResults, booted: a.firstBootTime()}
	a.podCheck.pods, _ = results.read() // the task tells of a failure
	return func(ctx context.Context) { a.followPods(ctx, results) }
}

func (a *agent) followPods(ctx context.Context, results *cniResults) {
	var changes <-chan fsnotify.Event
	var overflows <-chan error
	watcher, noWatcher := fsnotify.NewWatcher()
	if noWatcher == nil {
		defer func() { _ = watcher.Close() }()
		changes, overflows = watcher.Events, watcher.Errors
	}
	for ctx.Err() == nil {
		interval, unwatched := surveyInterval, noWatcher
		if noWatcher == nil {
			unwatched = watcher.Add(results.dir)
		}
		pods, err := results.read()
		// The runtime makes the directory with the first Pod, and many hosts never have one.
		if errors.Is(err, fs.ErrNotExist) && !a.withholds() {
			err, unwatched = nil, nil
		}
		if unwatched != nil {
			interval = 50 * time.Millisecond
		}
		a.complain("cannot see which Pod has which address", err)
		if err == nil {
			a.complain("cannot watch the CNI results, and polls them instead; raise the fs.inotify limits", unwatched)
			a.setPods(pods)
		}
		select {
		case <-changes:
		case <-overflows:
		case <-time.After(interval):
		case <-ctx.Done():
		}
	}
}

func (a *agent) withholds() bool {
	a.mu.Lock()
	defer a.mu.Unlock()
	return len(a.podCheck.withheld) > 0
}

// setPods closes the ports of Pods that have lost their address, and opens
// those of Pods whose address has appeared.
func (a *agent) setPods(pods podsByAddress) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if maps.Equal(pods, a.podCheck.pods) {
		return
	}
	a.podCheck.pods = pods
	if !a.hasState {
		return
	}
	var changed []api.Claim
	for _, c := range a.known.View.Claims {
		if a.podCheck.misleads(c) != a.podCheck.withheld[c.Name] {
			changed = append(changed, c)
		}
	}
	if len(changed) == 0 {
		return
	}
	a.note(a.kernel.Update(a.podCheck.filter(nil, changed)))
	wait.Wake(a.changed)
	a.logWithheld(changed)
}

// logWithheld says which of these claims are closed, and why. The caller holds a.mu.
func (a *agent) logWithheld(claims []api.Claim) {
	for _, c := range claims {
		if a.podCheck.withheld[c.Name] {
			a.Log.Info("a claim's ports stay closed, since its Pod or allocation does not have its address", "claim", c.Name,
				"reason", fmt.Sprintf("no file in %s gives %s to %s", a.CNIResults, c.Targets(), c.Labels[api.ObjectUIDLabel]))
		}
	}
}

// leftCluster reports whether the node was removed along with its Kubernetes
// Node. Only berth-kube registers such a node again, or the two would undo each
// other's work. The caller holds a.mu.
func (a *agent) leftCluster() bool {
	_, registered := a.known.View.Nodes[a.Node]
	return a.live && !registered && a.known.Node.Labels[api.ClusterLabel] != ""
}
