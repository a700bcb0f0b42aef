package up

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/client"
	"github.com/berth/berth/internal/node/agent"
	"github.com/berth/berth/internal/node/runner"
	"github.com/berth/berth/internal/wait"
)

// Cluster makes a host one of several, whose servers may be away for any time.
type Cluster struct {
	// First marks the node that began the cluster, whose file edits its ranges, sources and services.
	First bool
	// Invited is set if the host came by an invite, as a first node does after its disk was lost.
	Invited bool
	// Admin is a client of this host's server, for as long as it is one.
	Admin    *client.Client
	IsServer func() bool
}

// serversWithin is how long a host waits for the servers, if it can do without them.
const serversWithin = 3 * time.Second

var errAway = api.Errorf(api.CodeUnavailable, "the servers do not answer")

// admin returns the client that may set ranges, on a host that keeps them.
func (h Host) admin() *client.Client {
	if h.Cluster == nil {
		return h.Runner.Client
	}
	return h.Cluster.Admin
}

// keepsRanges reports whether the host's file has a say in the ranges. One that has just
// come by an invite knows of no edits, so its file must agree with the cluster first.
func (h Host) keepsRanges() bool {
	c := h.Cluster
	return c == nil || c.First && c.IsServer() && (!c.Invited || h.taken().Digest != "")
}

// claimName sets apart the copies of hosts that have the same file. The first
// host's keep their names, since they may run from before there was a cluster.
func (h Host) claimName(copyName string) string {
	if h.Cluster == nil || h.Cluster.First {
		return copyName
	}
	return copyName + "." + h.Agent.Node
}

// linkAgent has the runner go by the agent, and the agent leave the runner's claims alone.
func (h *Host) linkAgent() (err error) {
	h.Runner.Agent = &agent.Window{}
	h.Runner.Holdings, err = runner.OpenHoldings(filepath.Join(h.DataDir, "held"), h.Runner.Log)
	h.Agent.Window, h.Agent.Spares = h.Runner.Agent, h.Runner.Holdings.Has
	return err
}

// reach returns errAway unless a server answers soon. It gives the agent a moment to catch up with that server.
func (h Host) reach(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, serversWithin)
	defer cancel()
	var err error
	if h.Runner.Agent.Admitted() {
		_, err = h.Runner.Client.Wait(ctx, api.Wait{Node: h.Agent.Node, For: api.Duration(serversWithin / 3), UntilSettled: true})
	} else {
		_, err = h.Runner.Client.Ranges(ctx)
	}
	if runner.Away(err) {
		return errAway
	}
	return err
}

// beginInCluster lets a new cluster's first host store its ranges before its agent starts. Without the servers, settle does that later.
func (h Host) beginInCluster(ctx context.Context) error {
	// Later edits wait for the agent, which knows the cluster's sources and services.
	if !h.keepsRanges() || h.taken().Digest != "" || h.reach(ctx) != nil {
		return nil
	}
	err := h.Runner.Succeed(ctx, h.notePath(), h.Agent.Node)
	if err == nil {
		err = h.applyRanges(ctx)
	}
	if err == nil {
		h.awaitSources(ctx)
	} else if !runner.Away(err) {
		return err
	}
	return nil
}

// settle acts on the policy of the file that the host has started with, if that is new.
func (h Host) settle(ctx context.Context) (err error) {
	switch p := policyOf(h.Plan.File); {
	case p.Digest == h.taken().Digest:
		h.warn(h.movedOn())
	case !h.keepsRanges():
		if err = h.checkJoined(p); err == nil {
			h.take(p)
		}
	default:
		if err = h.reach(ctx); err == nil {
			err = h.applyRanges(ctx)
		}
	}
	if err != nil {
		h.untaken.Store(new(err.Error()))
	}
	return err
}

// settleOrPostpone returns a channel if the servers are away, which is closed when they are back.
func (h Host) settleOrPostpone(ctx context.Context) (later <-chan struct{}, err error) {
	later = h.Runner.Agent.Reconnected()
	if h.Runner.Agent.Admitted() {
		if err := h.settle(ctx); !runner.Away(err) {
			return nil, err
		}
	}
	h.Runner.Log.Warn("the servers have not answered; the saved rules are in force, and only workloads whose ports this host still holds can start")
	if p := policyOf(h.Plan.File); p.Digest != h.taken().Digest && len(p.Parts) > 0 {
		h.untaken.Store(new(fmt.Sprintf("%s has new ranges, sources or services, and %v", h.Path, errAway)))
	}
	return later, nil
}

// checkJoined refuses a joined host's policy unless the cluster has it.
func (h Host) checkJoined(p policy) error {
	if p.Parts[signInPart]+p.Parts[proxiesPart] != "" {
		return fmt.Errorf("%s has signIn or trustedProxies, which belong to the cluster: take them out of this file, and set them with berth apply on a server", h.Path)
	}
	if names := p.differences(h.Runner.Agent.View()); names != "" {
		return fmt.Errorf("%s differs from the cluster in %s. Ranges, sources and services belong to the cluster: "+
			"take them out of this file, or first change them for all hosts, with berth apply on a server", h.Path, names)
	}
	return nil
}

// movedOn warns if the cluster no longer has the policy that this host last took.
func (h Host) movedOn() []string {
	if h.Cluster == nil || len(*h.kept.Load()) > 0 {
		return nil
	}
	if names := h.taken().differences(h.Runner.Agent.View()); names != "" {
		return []string{fmt.Sprintf("the cluster has changed %s since this host took that from %s, and the cluster's is in force", names, h.Path)}
	}
	return nil
}

// startInCluster starts the workloads on the claims that the host remembers, and on new ones.
func (h Host) startInCluster(ctx context.Context, group *runner.Group, connected bool) error {
	specs := h.specs(h.Plan)
	held := group.Resume(specs)
	if !connected {
		h.Claimed(held)
		return group.StartInBackground(specs)
	}
	brief, cancel := context.WithTimeout(ctx, serversWithin)
	defer cancel()
	// A claim of a workload that is gone may have a number that another needs.
	if err := errors.Join(h.Runner.Succeed(brief, h.notePath(), h.Agent.Node), h.Runner.ReleaseUnused(brief)); err != nil && ctx.Err() == nil {
		h.Runner.Log.Warn("cannot release the claims of the last run yet", "error", err)
	}
	if err := group.Start(ctx, specs, h.KeepGoing, h.Claimed); err != nil && !h.KeepGoing && !runner.Away(err) {
		return err
	}
	return nil
}

// keepReleasing frees the claims that were given up while the servers were away, until stop is called.
func (h Host) keepReleasing() (stop func()) {
	ctx, cancel := context.WithCancel(context.Background())
	done := make(chan struct{})
	go func() {
		defer close(done)
		for wait.For(ctx, time.Second) {
			_ = h.Runner.ReleaseUnused(ctx) // the first failure is in the log, and so is the servers' absence
		}
	}()
	return func() {
		cancel()
		<-done
	}
}
