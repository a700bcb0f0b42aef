// Package up runs one host on a server of its own: the ranges, the agent and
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
	"sync"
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
}

// Run runs the host on a server that is ready, until ctx ends, or until its
// workloads are to be handed to a new program.
func (h Host) Run(ctx context.Context) (err error) {
	berth := h.Runner.Client
	h.Agent.Client, h.Agent.Log, h.Agent.Sole = berth, h.Runner.Log, true
	// The file's ranges replace all others, also those of a table that was found in place.
	h.Agent.GivesUpRanges = h.Path != ""
	h.Runner.FirewallOff = !h.Agent.Firewall
	h.kept = &atomic.Pointer[[]Kept]{}
	h.noteKept(nil)
	var earlier firewall.Listing
	arrived := h.Self.arrived()
	if arrived != nil {
		h.noteKept(arrived.Kept)
	} else if earlier, err = h.begin(ctx); err != nil {
		return err
	}
	stopAgent, err := startAgent(ctx, h.Agent)
	if err != nil {
		return err
	}
	group := h.Runner.NewGroup(h.Out)
	defer func() {
		group.Close()
		if h.Agent.Firewall && group.Used() {
			h.closePorts()
		}
		stopAgent()
	}()
	ranges, err := berth.Ranges(ctx)
	if err != nil {
		return err
	}
	node, err := berth.Node(ctx, h.Agent.Node)
	if err != nil {
		return err
	}
	h.warn(unfiltered(earlier, ports.Ranges(ranges).On(node.Labels)))
	address, inherited := node.Address, (*os.File)(nil)
	if arrived != nil {
		h.Self.commit()
		address, inherited = arrived.Address, arrived.socket
	}
	socket := serveSocket(h.Runner.Log, inherited, func() workloads { return h.describe(group) })
	defer socket.close()
	h.Ready(node, ranges)
	h.warn(h.Plan.warnings())
	if arrived != nil {
		h.takeOver(ctx, group, arrived)
	} else if err := group.Start(ctx, h.specs(h.Plan), h.KeepGoing, h.Claimed); err != nil && !h.KeepGoing {
		return err
	}
	h.attend(ctx, group, address, socket)
	return nil
}

// begin clears up after the last run, and stores the file's ranges. It returns the rules that it has found in place.
func (h Host) begin(ctx context.Context) (earlier firewall.Listing, err error) {
	// Dead claims go first, or they would keep their ranges from being pruned.
	if err := h.Runner.Succeed(ctx, filepath.Join(h.DataDir, "up.json")); err != nil {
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

// attend takes reloads, and tells the workloads when the agent has moved the node, until ctx ends or an upgrade begins.
func (h Host) attend(ctx context.Context, group *runner.Group, address netip.Addr, socket *socket) {
	look := time.NewTicker(time.Second)
	defer look.Stop()
	for {
		select {
		case <-ctx.Done():
			return
		case <-look.C:
			if node, err := h.Runner.Client.Node(ctx, h.Agent.Node); err == nil && node.Address != address {
				h.Runner.Log.Warn("the default route has another address, and the node has followed it; --address would keep it in place", "address", node.Address, "was", address)
				group.Moved(ctx, address)
				address = node.Address
			}
		case req := <-socket.requests:
			if !req.Upgrade {
				req.reply <- h.reload(ctx, group, req)
			} else if h.upgrade(ctx, group, socket, address, req) {
				return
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
	}
	return specs
}

func (h Host) withSidecar(spec runner.Spec) runner.Spec {
	if spec.Claim.Mesh != nil {
		spec.Companions = h.Companions
	}
	return spec
}

func (h Host) applyRanges(ctx context.Context) error {
	berth := h.Runner.Client
	if h.Path != "" {
		now, err := h.look(ctx)
		if err != nil {
			return err
		}
		change, kept := now.replaceRanges(h.Plan.File, now.claims)
		if _, err := berth.Apply(ctx, change); err != nil {
			return fmt.Errorf("%s: %w", h.Path, err)
		}
		h.noteKept(kept)
		return nil
	}
	stored, err := berth.Ranges(ctx)
	if err == nil && len(stored) == 0 {
		_, err = berth.Apply(ctx, api.Apply{Ranges: api.DefaultRanges()})
	}
	return err
}

// startAgent returns once the agent's rules are in force. Ctx bounds only that
// wait: the agent must outlast the workloads.
func startAgent(ctx context.Context, cfg agent.Config) (stop func(), err error) {
	running, cancel := context.WithCancel(context.WithoutCancel(ctx))
	ready, failed, refused := make(chan struct{}), make(chan error, 1), make(chan error, 1)
	cfg.Ready = func() { close(ready) }
	cfg.Refused = func(err error) {
		select {
		case refused <- err:
		default: // once the agent is ready, the log and the node's status tell
		}
	}
	var ended sync.WaitGroup
	ended.Go(func() { failed <- agent.Run(running, cfg) })
	stop = func() {
		cancel()
		ended.Wait()
	}
	select {
	case <-ready:
		return stop, nil
	case err = <-failed:
	case err = <-refused:
		err = cannotEnforce(fmt.Errorf("the kernel keeps refusing the firewall rules: %w", err))
	case <-ctx.Done():
		err = ctx.Err()
	}
	stop()
	return nil, err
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
