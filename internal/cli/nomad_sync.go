package cli

import (
	"context"
	"fmt"
	"log/slog"
	"time"

	consulapi "github.com/hashicorp/consul/api"
	"github.com/spf13/cobra"

	nomad "github.com/berth/berth/internal/platform/nomad/adapter"
)

// syncFlags say how "berth nomad sync" looks at Nomad and Consul.
type syncFlags struct {
	*nomadFlags
	poll   time.Duration
	consul string
}

func (f *nomadFlags) addSync(cmd *cobra.Command) *syncFlags {
	s := &syncFlags{nomadFlags: f}
	durationVar(cmd.Flags(), &s.poll, "poll", nomad.DefaultPoll, "longest time between two looks at Nomad")
	cmd.Flags().StringVar(&s.consul, "consul", "", "`URL` of Consul, whose checks decide what is published, or off (default $CONSUL_HTTP_ADDR, else http://127.0.0.1:8500)")
	return s
}

func (f *nomadFlags) syncCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "sync",
		Short: "Keep the claims of Nomad's allocations",
		Long: `Sync follows the allocations of one region, in every namespace, and keeps their
claims, so that the firewall, Traefik, DNS and xDS serve them. It frees a job's
reserved numbers when the job is purged. While Nomad is down, nothing is freed.`,
		Example: "  NOMAD_ADDR=https://10.0.0.2:4646 berth nomad sync --token-file nomad.token",
		Args:    cobra.NoArgs,
	}
	f.runParts(cmd, f.addSync(cmd).prepare)
	return cmd
}

func (s *syncFlags) prepare(call nomadCall, log *slog.Logger) (run func(context.Context) error, err error) {
	if s.poll < 10*time.Millisecond {
		return nil, usagef("--poll must be at least 10ms")
	}
	cfg := nomad.Config{Berth: call.berth, Nomad: call.nomad, Cluster: s.cluster, Poll: s.poll, Log: log}
	if s.consul != "off" {
		cfg.Consul, err = consulapi.NewClient(&consulapi.Config{Address: s.consul})
	}
	if err != nil {
		return nil, fmt.Errorf("setting up the connection to Consul: %w", err)
	}
	return nomad.New(cfg).Run, nil
}
