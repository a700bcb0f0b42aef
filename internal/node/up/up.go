// Package up runs one host, alone or in a cluster: the ranges, the agent and
// the workloads of a berth.yaml.
package up

import (
	"context"
	"fmt"
	"io"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"sync/atomic"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/node/agent"
	"github.com/berth/berth/internal/node/firewall"
	"github.com/berth/berth/internal/node/firewall/nft"
	"github.com/berth/berth/internal/node/runner"
	"github.com/berth/berth/internal/ports"
)

// Host is what to run.
type Host struct {
	// Self is what [Live] has given. Without it the host cannot be upgraded.
	Self *Self
	// Cluster is nil for a single host.
	Cluster *Cluster
	// Path is the file's name, and empty if there is none. Plan is what it held at the start.
	Path string
	Plan Plan
	// Companions gives what runs beside a workload that has a sidecar.
	Companions []runner.Companion
	// KeepGoing lets the other workloads run if one gets no ports or cannot be started.
	KeepGoing bool
	// DataDir is where the last run is remembered.
	DataDir string
	// Runner has the client and the log, which the agent uses too.
	Runner *runner.Runner
	Agent  agent.Config
	// Out gets the workloads' output.
	Out io.Writer
	// Ready is called once a claim works, and Claimed once the workloads have their ports.
	Ready   func(api.Node, []api.Range)
	Claimed func([]api.Claim)

	// kept is as of the last change of the ranges.
	kept *atomic.Pointer[[]Kept]
	// untaken says why the policy of the file that the host has started with is not in force, or is nil.
	untaken *atomic.Pointer[string]
}

// Run runs the host until ctx ends, or until its workloads are to be handed to a
// new program. Unless it is one of a cluster, its server must be ready.
func (h Host) Run(ctx context.Context) (err error) {
	if err := h.setUp(); err != nil {
		return err
	}
	var earlier firewall.Listing
	arrived := h.Self.arrived()
	switch {
	case arrived != nil:
		h.noteKept(arrived.Kept)
	case h.Cluster != nil:
		err = h.beginInCluster(ctx)
	default:
		earlier, err = h.begin(ctx)
	}
	if err != nil {
		return err
	}
	running, err := startAgent(ctx, h.Agent)
	if err != nil {
		return err
	}
	group := h.Runner.NewGroup(h.Out)
	defer func() {
		group.Close()
		if h.Agent.Firewall && group.Used() && h.Runner.Holdings.Empty() {
			h.closePorts()
		}
		running.stop()
	}()
	w := watched{group: group, agent: running}
	if h.Cluster != nil && arrived == nil {
		if w.unsettled, err = h.settleOrPostpone(ctx); err != nil {
			return err
		}
	}
	node, ranges, err := h.place(ctx)
	if err != nil {
		return err
	}
	h.warn(unfiltered(earlier, ports.Ranges(ranges).On(node.Labels)))
	var inherited *os.File
	if w.address = node.Address; arrived != nil {
		h.Self.commit()
		w.address, inherited = arrived.Address, arrived.socket
	}
	w.socket = serveSocket(h.Runner.Log, inherited, func() workloads { return h.describe(group) })
	defer w.socket.close()
	h.Ready(node, ranges)
	h.warn(h.Plan.warnings())
	switch {
	case arrived != nil:
		h.takeOver(ctx, group, arrived)
	case h.Cluster != nil:
		err = h.startInCluster(ctx, group, running.ready)
	default:
		if err = group.Start(ctx, h.specs(h.Plan), h.KeepGoing, h.Claimed); h.KeepGoing {
			err = nil
		}
	}
	if err != nil {
		return err
	}
	defer h.keepReleasing()()
	return h.attend(ctx, w)
}

func (h *Host) setUp() error {
	h.Agent.Client, h.Agent.Log, h.Agent.Sole = h.Runner.Client, h.Runner.Log, h.Cluster == nil
	// A single host's file replaces all other ranges, also those of a table that was found in place.
	h.Agent.GivesUpRanges = h.Cluster == nil && h.Path != ""
	h.Runner.FirewallOff = !h.Agent.Firewall
	h.kept, h.untaken = &atomic.Pointer[[]Kept]{}, &atomic.Pointer[string]{}
	h.noteKept(nil)
	if h.Cluster == nil {
		return nil
	}
	return h.linkAgent()
}

// place returns the node and all ranges.
func (h Host) place(ctx context.Context) (node api.Node, ranges []api.Range, err error) {
	if node, err = h.Runner.Node(ctx, h.Agent.Node); err != nil {
		return node, nil, err
	}
	if h.Cluster != nil {
		return node, byName(h.Runner.Agent.View().Ranges), nil
	}
	ranges, err = h.Runner.Client.Ranges(ctx)
	return node, ranges, err
}

func (h Host) notePath() string { return filepath.Join(h.DataDir, "up.json") }

// begin clears up after the last run, and stores the file's ranges. It returns the rules that it has found in place.
func (h Host) begin(ctx context.Context) (earlier firewall.Listing, err error) {
	// Dead claims go first, or they would keep their ranges from being pruned.
	if err := h.Runner.Succeed(ctx, h.notePath(), ""); err != nil {
		return earlier, err
	}
	if h.Agent.Firewall && h.Agent.GivesUpRanges {
		earlier, _ = nft.Show() // the agent reports a table that is out of reach, and mends a broken one
	}
	if err := h.checkTakeover(ctx, earlier); err != nil {
		return earlier, err
	}
	if err := h.applyRanges(ctx); err != nil {
		return earlier, err
	}
	h.awaitSources(ctx)
	return earlier, nil
}

// watched is what a host attends to.
type watched struct {
	group  *runner.Group
	agent  *runningAgent
	socket *socket
	// address is the node's, as the workloads know it.
	address netip.Addr
	// unsettled is closed when the servers are back, if the file's policy waits for them.
	unsettled <-chan struct{}
}

// attend takes reloads, and tells the workloads when the agent has moved the node, until ctx ends or an upgrade begins.
func (h Host) attend(ctx context.Context, w watched) error {
	look := time.NewTicker(time.Second)
	defer look.Stop()
	for {
		select {
		case <-ctx.Done():
			return nil
		case err := <-w.agent.failed:
			return err
		case <-w.unsettled:
			var err error
			if w.unsettled, err = h.settleOrPostpone(ctx); err != nil {
				h.Runner.Log.Error("the file is not in force as it is written, but its workloads run on", "error", err)
			}
		case <-look.C:
			if node, err := h.Runner.Node(ctx, h.Agent.Node); err == nil && node.Address != w.address {
				h.Runner.Log.Warn("the default route has another address, and the node has followed it; --address would keep it in place", "address", node.Address, "was", w.address)
				w.group.Moved(ctx, w.address)
				w.address = node.Address
			}
		case req := <-w.socket.requests:
			if req.Upgrade && h.upgrade(ctx, w, req) {
				return nil
			} else if req.Upgrade {
				continue
			}
			done := h.reload(ctx, w.group, req)
			if req.reply <- done; done.Steps != nil && !req.DryRun { // it has taken a later file
				w.unsettled = nil
			}
		}
	}
}

func (h Host) warn(warnings []string) {
	for _, warning := range warnings {
		h.Runner.Log.Warn(warning)
	}
}

// noteKept logs where the ranges differ from the file, and keeps that for doctor.
func (h Host) noteKept(kept []Kept) {
	h.kept.Store(&kept)
	for _, k := range kept {
		h.Runner.Log.Warn(k.String())
	}
}

// specs returns a plan's programs with their sidecars.
func (h Host) specs(p Plan) []runner.Spec {
	specs := slices.Clone(p.Specs)
	for i := range specs {
		specs[i] = h.withSidecar(specs[i])
		specs[i].Claim.Name = h.claimName(specs[i].Claim.Name)
	}
	return specs
}

func (h Host) withSidecar(spec runner.Spec) runner.Spec {
	if spec.Claim.Mesh != nil {
		spec.Companions = h.Companions
	}
	return spec
}

// setsRanges reports whether a file replaces the stored ranges. In a cluster, one that has only workloads leaves them alone.
func (h Host) setsRanges(p policy) bool {
	return h.keepsRanges() && h.Path != "" && (h.Cluster == nil || len(p.Parts) > 0)
}

// applyRanges stores the file's ranges, or else the default ones if there are none.
func (h Host) applyRanges(ctx context.Context) error {
	now, err := h.look(ctx)
	if err != nil {
		return err
	}
	p := policyOf(h.Plan.File)
	if h.setsRanges(p) {
		edits := h.editsOf(h.Plan.File)
		change, kept := now.replaceRanges(edits.onCluster(h.Plan.File, now, h.Runner.Agent.View), now.claims)
		if _, err := h.admin().Apply(ctx, edits.narrow(change, now)); err != nil {
			return fmt.Errorf("%s: %w", h.Path, err)
		}
		h.dropSources(ctx, edits)
		h.noteKept(kept)
	} else if len(now.ranges) == 0 {
		if _, err := h.admin().Apply(ctx, api.Apply{Ranges: api.DefaultRanges()}); err != nil {
			return err
		}
	}
	h.take(p)
	return nil
}

// closePorts waits until the rules which stay behind have the last releases, whatever else is wrong with them.
func (h Host) closePorts() {
	ctx, cancel := context.WithTimeout(context.Background(), 5*time.Second)
	defer cancel()
	unconfirmed := func(c api.Condition) bool { return c.Cause == api.CauseUnconfirmed || c.Cause == api.CauseFailing }
	for {
		waited, err := h.Runner.Client.Wait(ctx, api.Wait{Node: h.Agent.Node, For: api.Duration(50 * time.Millisecond)})
		if err != nil {
			h.Agent.Log.Error("the workloads' ports may still be open; see berth firewall show", "error", err)
		}
		if len(waited.Lagging) == 0 || !slices.ContainsFunc(waited.Lagging[0].Conditions, unconfirmed) {
			return
		}
	}
}
