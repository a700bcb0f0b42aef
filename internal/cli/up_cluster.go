package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/spf13/cobra"

	"github.com/berth/berth/api"
	"github.com/berth/berth/client"
	"github.com/berth/berth/internal/connect"
	"github.com/berth/berth/internal/control/cluster"
	"github.com/berth/berth/internal/control/store"
	"github.com/berth/berth/internal/membership"
	"github.com/berth/berth/internal/node/agent"
	"github.com/berth/berth/internal/node/runner"
	"github.com/berth/berth/internal/node/up"
	"github.com/berth/berth/internal/wait"
)

// arrival works out under which name the host runs, and whether it is to join a cluster.
func (f *upFlags) arrival(cmd *cobra.Command, host *membership.Host) (a arrival, err error) {
	if a.invite, err = f.cluster.unused(cmd, host); err != nil {
		return a, err
	}
	if a.invite == nil && !host.Joined() && cmd.Flags().Changed("as") {
		return a, usagef("--as goes with --join")
	}
	if local, running := agent.ReadLocal(); running && a.invite != nil && !f.trial {
		return a, fmt.Errorf("Berth runs on this host already, as node %s; stop it, and then join", local.Node) //nolint:staticcheck // a name
	}
	a.address, a.asServer = f.agent.Address, f.as.value == "server" || f.as.value == "invited" && a.invite != nil && a.invite.Server
	a.node, err = nameIn(host, "--node", f.agent.Node, cmp.Or(a.invitedName(), agent.DefaultNodeName()))
	return a, err
}

// passOnCluster has the berth up that runs on this host begin the cluster, so that its
// workloads run on. It returns up.ErrNotRunning if there is none, or --data is not its own.
func (f *upFlags) passOnCluster(cmd *cobra.Command) error {
	if cmd.Flags().Changed("data") && !store.InUse(f.data) {
		return up.ErrNotRunning
	}
	args := []string{"--cluster"}
	if f.cluster.address != "" {
		args = append(args, "--cluster-address", f.cluster.address)
	}
	done, err := up.Reload(cmd.Context(), up.ReloadOptions{AddArgs: args})
	if err != nil {
		return err
	}
	if done.Error != "" {
		return errors.New(done.Error)
	}
	fmt.Fprintf(cmd.OutOrStdout(), "The berth up that runs here now listens for other hosts, also after a restart. It keeps its\n"+
		"workloads, its data, its other flags and its file, %s.\nInvite the next host with: berth invite --as server\n", cmp.Or(done.File, "none"))
	return nil
}

// runInCluster runs the host with its own credential, as a client of all servers. So its own, if it has one, can fail or leave.
func (f *upFlags) runInCluster(ctx context.Context, host up.Host, member *cluster.Member, report *upReport) (err error) {
	record, servers := member.Host.Record(), member.Host.Config()
	if host.Runner.Client, err = client.New(servers); err != nil {
		return err
	}
	host.Cluster = &up.Cluster{First: record.Cluster.First == record.Node, Invited: len(record.Invites) > 0, Admin: member.Admin(), IsServer: member.IsServer}
	report.url, report.cluster = host.Runner.Client.Servers()[0], "It is a node of a cluster; see berth servers."
	if record.Joining {
		report.cluster = "It is a node of a cluster, but not yet a server. berth servers shows when it is, and the log why not."
	} else if record.Seat.IsValid() {
		report.cluster = "It is a server of a cluster; see berth servers, and add hosts with berth invite."
	}
	if record.Seat.IsValid() {
		report.url = connect.ServerURL(f.server.apiAddress, f.server.certFile != "")
		host.Agent.LocalServers = []string{report.url}
	}
	host.Companions = []runner.Companion{relayedSidecar(servers, nil, host.Runner.Client, host.Runner.Log, startBuiltIn)}
	f.docker.attach(&host.Agent, host.Runner.Client)

	// A new server counts towards the quorum, so it joins only once this start can no longer be refused.
	accepted, claimed := make(chan struct{}), host.Claimed
	accept := sync.OnceFunc(func() { close(accepted) })
	host.Claimed = func(claims []api.Claim) {
		claimed(claims)
		accept()
	}
	if !record.Joining || store.HasData(f.data) {
		accept()
	}
	started := make(chan error, 1)
	defer inBackground(func(ctx context.Context) {
		if wait.Until(ctx, accepted) {
			member.Run(ctx, func(err error) { started <- err })
		}
	})()
	if record.IsOnlyServer() { // a mistake in its flags then fails the start, as on a single host
		select {
		case err = <-started:
		case <-time.After(3 * time.Second): // it is loading much data, or another server had just joined
		case <-ctx.Done():
		}
	}
	if err != nil {
		return err
	}
	return host.Run(ctx)
}
