package cli

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"net/netip"
	"os"
	"sync"

	"github.com/spf13/cobra"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/connect"
	"github.com/berth/berth/internal/control/cluster"
	"github.com/berth/berth/internal/control/serve"
	"github.com/berth/berth/internal/membership"
	"github.com/berth/berth/internal/node/agent"
	"github.com/berth/berth/internal/yamldoc"
)

// joinVariable holds an invite. No workload inherits it.
const joinVariable = "BERTH_JOIN"

// joinFlags give an invite.
type joinFlags struct{ line, file string }

func addJoinFlags(cmd *cobra.Command) *joinFlags {
	f := &joinFlags{}
	cmd.Flags().StringVar(&f.line, "join", "", "join a cluster with the `LINE` of berth invite; later starts need none (default $"+joinVariable+")")
	cmd.Flags().StringVar(&f.file, "join-file", "", "as --join, with the line in a `FILE`")
	cmd.MarkFlagsMutuallyExclusive("join", "join-file")
	return f
}

// unused returns the invite that was given, unless the host has joined with it.
func (f *joinFlags) unused(cmd *cobra.Command, host *membership.Host) (*membership.Invite, error) {
	line, from := f.line, "--join"
	switch {
	case f.file != "":
		data, err := os.ReadFile(f.file)
		if os.IsNotExist(err) && host.Joined() {
			return nil, nil
		}
		if err == nil {
			data, err = yamldoc.Exact(f.file, data)
		}
		if err != nil {
			return nil, fmt.Errorf("--join-file: %w", err)
		}
		line, from = string(data), f.file
	case cmd.Flags().Changed("join"): // also an unset shell variable, which must not begin a single host
	case os.Getenv(joinVariable) != "":
		line, from = os.Getenv(joinVariable), joinVariable
	case host.Record().Secret != "" && !host.Joined():
		return nil, fmt.Errorf("this host has not finished joining a cluster; give --join again, or remove %s", host.Dir())
	default:
		return nil, nil
	}
	invite, err := membership.ParseInvite(line)
	if err != nil {
		return nil, usagef("%s: %w", from, err)
	}
	if host.Used(invite) {
		return nil, nil
	}
	return &invite, nil
}

// nameIn returns the name under which a host is, or will be, in its cluster.
func nameIn(host *membership.Host, flag, given, otherwise string) (string, error) {
	joined := host.Record().Node
	if given != "" && joined != "" && given != joined {
		return "", usagef("this host is in its cluster as %s, which cannot change; leave %s out", joined, flag)
	}
	return cmp.Or(given, joined, otherwise), nil
}

// clusterFlags are those of a command that can be one of a cluster's servers.
type clusterFlags struct {
	*joinFlags
	begin   bool
	address string
}

func addClusterFlags(cmd *cobra.Command) *clusterFlags {
	f := &clusterFlags{joinFlags: addJoinFlags(cmd)}
	cmd.Flags().BoolVar(&f.begin, "cluster", false, "begin a cluster: also listen for other hosts, with a CA of its own; later starts need no flag")
	cmd.Flags().StringVar(&f.address, "cluster-address", "", fmt.Sprintf("`IP[:PORT]` at which other hosts reach this server, on that port and the next two (default the host's address, and %d)", cluster.DefaultPort))
	cmd.MarkFlagsMutuallyExclusive("cluster", "join", "join-file")
	return f
}

// seat returns --cluster-address, or without it the default port of an address.
func (f *clusterFlags) seat(otherwise netip.Addr) (api.ServerAddress, error) {
	seat := netip.AddrPortFrom(otherwise, cluster.DefaultPort)
	if ip, err := netip.ParseAddr(f.address); err == nil {
		seat = netip.AddrPortFrom(ip, cluster.DefaultPort)
	} else if f.address != "" {
		seat, _ = netip.ParseAddrPort(f.address) // a wrong one is refused below
	}
	if ip := seat.Addr(); !ip.IsValid() || ip.IsUnspecified() || ip.Zone() != "" || seat.Port() == 0 || seat.Port() > api.MaxPort-2 {
		return api.ServerAddress{}, usagef("give --cluster-address an address of this host that the others reach, such as 10.0.0.21 or 10.0.0.21:%d", cluster.DefaultPort)
	}
	return api.ServerAddress{Host: seat.Addr().Unmap().String(), Port: seat.Port()}, nil
}

// arrival says how a host comes into a cluster.
type arrival struct {
	node string
	// address, if valid, is the host's own choice for a server.
	address netip.Addr
	// invite is nil unless one is to be used, and asServer says what for.
	invite   *membership.Invite
	asServer bool
}

func (e arrival) invitedName() string { return cmp.Or(e.invite, &membership.Invite{}).Node }

// enter begins or joins a cluster, if the flags say so and it has not been done.
func (f *clusterFlags) enter(ctx context.Context, m *cluster.Member, e arrival) error {
	record := m.Host.Record()
	switch {
	case e.invite != nil:
		return f.join(ctx, m, e)
	case f.begin && !m.Host.Joined():
		seat, err := f.seat(cmp.Or(e.address, agent.DefaultAddress()))
		if err != nil {
			return err
		}
		return m.Found(ctx, e.node, seat)
	case f.address == "":
	case !m.Host.Joined():
		return usagef("--cluster-address goes with --cluster or --join")
	case record.Seat.IsValid():
		seat, err := f.seat(netip.Addr{})
		if err != nil || seat == record.Seat {
			return err
		}
		if !record.IsOnlyServer() {
			return usagef("the other servers know this one at %s; to move it, run berth servers remove %s, and join again", record.Seat, record.Node)
		}
		return m.Found(ctx, e.node, seat)
	}
	return nil
}

func (f *clusterFlags) join(ctx context.Context, m *cluster.Member, e arrival) (err error) {
	var seat api.ServerAddress
	if e.asServer {
		if !e.invite.Server {
			return usagef("the invite is for a node, and cannot make a server; ask for: berth invite --as server")
		}
		if seat, err = f.seat(cmp.Or(e.address, agent.AddressTo(e.invite.Servers[0].IP()))); err == nil {
			err = cluster.CheckSeat(seat)
		}
		if err != nil {
			return err
		}
	}
	return m.Join(ctx, *e.invite, e.node, seat)
}

// memberOf returns the server of a data directory's cluster. It runs only if the host has a seat.
func (f *serverFlags) memberOf(dir string, log *slog.Logger) (*cluster.Member, error) {
	host, err := membership.Open(dir)
	start := func(ctx context.Context, shared *serve.Cluster, open cluster.OpenStore) (*serve.Server, func(), error) {
		f.config.Cluster = shared
		return f.start(ctx, log, open)
	}
	return &cluster.Member{Dir: dir, Host: host, Start: start, Log: log}, err
}

// joinAgent returns the membership in an agent's directory, after using any invite.
func (f *joinFlags) joinAgent(cmd *cobra.Command, cfg agent.Config, conn *connection) (*membership.Host, error) {
	host, err := membership.Open(cfg.DataDir)
	if err != nil {
		return nil, err
	}
	invite, err := f.unused(cmd, host)
	switch {
	case err != nil || invite == nil && !host.Joined():
	case conn.Flags != connect.Flags{}:
		return nil, usagef("a host that joins by invite finds its servers, CA and token by itself; leave --server, --ca-file and --token-file out, or remove %s", host.Dir())
	case invite != nil && invite.Server:
		return nil, usagef("the invite is for a server, which an agent cannot be; give it to berth up --join, or ask for: berth invite")
	case invite != nil:
		err = host.Join(cmd.Context(), *invite, cfg.Node, api.ServerAddress{}, func() error { return nil })
	default:
		_, err = nameIn(host, "--node", cfg.Node, "")
	}
	return host, err
}

// followCluster tells this host's commands whether it has joined a cluster, and keeps up with that one until stop.
func followCluster(host *membership.Host, log *slog.Logger) (stop func()) {
	if err := host.Publish(); err != nil {
		log.Warn("this host's commands may not find its servers; give it and them another BERTH_RUN_DIR", "error", err)
	}
	if !host.Joined() {
		return func() {}
	}
	return inBackground(func(ctx context.Context) { host.Follow(ctx, log) })
}

// inBackground runs a function until stop, which waits for it and may be called again.
func inBackground(run func(context.Context)) (stop func()) {
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	running.Go(func() { run(ctx) })
	return func() {
		cancel()
		running.Wait()
	}
}
