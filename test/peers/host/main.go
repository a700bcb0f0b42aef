// Command host is berth up on a host of a cluster, for tests that stop the
// server and keep the host. Its server is a berth server on loopback.
package main

import (
	"context"
	"flag"
	"fmt"
	"log/slog"
	"net/netip"
	"os"
	"os/signal"
	"path/filepath"
	"syscall"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/client"
	"github.com/berth/berth/internal/config"
	"github.com/berth/berth/internal/mesh/identity"
	"github.com/berth/berth/internal/node/runner"
	"github.com/berth/berth/internal/node/up"
)

func main() {
	if err := up.Live(os.Stdout, serve); err != nil {
		fmt.Fprintln(os.Stderr, "berth:", err)
		os.Exit(1)
	}
}

func serve(self *up.Self) (err error) {
	h := up.Host{
		Self: self, Cluster: &up.Cluster{}, Out: os.Stdout,
		Runner:  &runner.Runner{Log: slog.Default(), Environ: os.Environ(), StopTimeout: 5 * time.Second},
		Ready:   func(api.Node, []api.Range) { fmt.Println("host ready") },
		Claimed: func([]api.Claim) {},
	}
	flag.StringVar(&h.Path, "f", "", "the berth.yaml")
	flag.StringVar(&h.DataDir, "data", "", "the directory for the state")
	flag.StringVar(&h.Agent.Node, "node", "", "the node's name")
	flag.TextVar(&h.Agent.Address, "address", netip.Addr{}, "the node's address")
	flag.BoolVar(&h.Agent.Firewall, "firewall", true, "keep the rules")
	token, admin := flag.String("token", "", "the host's token"), flag.String("admin", "", "the first host's admin token")
	single := flag.Bool("single", false, "run as a host that has the server to itself")
	trial := flag.Bool(up.TrialFlag, false, "only say whether this program could take over")
	if flag.Parse(); *trial {
		return up.PassTrial(os.Stdout)
	}
	h.Agent.DataDir = filepath.Join(h.DataDir, "agent")
	if err := os.MkdirAll(h.DataDir, 0o700); err != nil {
		return err
	}
	if h.Runner.Client, err = client.New(client.Config{Token: *token}); err != nil {
		return err
	}
	if *admin != "" {
		if h.Cluster.Admin, err = client.New(client.Config{Token: *admin}); err != nil {
			return err
		}
	}
	if *single {
		h.Cluster = nil
	}
	// As a sidecar does, this needs a certificate from the servers at its start.
	h.Companions = []runner.Companion{func(ctx context.Context, c api.Claim, _ api.Node) ([]string, func(), error) {
		_, err := identity.Obtain(ctx, h.Runner.Client.IssueIdentity, c.Service)
		if err == nil {
			fmt.Println("sidecar started")
		}
		return nil, func() {}, err
	}}
	if h.Path != "" && !self.TakesOver() {
		file, err := config.Load(h.Path)
		if err != nil {
			return err
		}
		if h.Plan, err = up.NewPlan(file, h.Path, h.Agent.Node); err != nil {
			return err
		}
	}
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGINT, syscall.SIGTERM)
	defer stop()
	if err := h.Run(ctx); ctx.Err() == nil {
		return err
	}
	return nil
}
