package cli

import (
	"context"
	"fmt"
	"log/slog"
	"time"

	"github.com/spf13/cobra"

	"github.com/berth/berth/internal/node/firewall/dockerd"
	"github.com/berth/berth/internal/node/firewall/nft"
	"github.com/berth/berth/internal/platform/docker/adapter"
)

func firewallFollowDockerCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "follow-docker",
		Short: "Tell the rules that Docker has started anew, as its unit does",
		Long: `A range with ports: other tells Docker's published ports by the cgroup of
docker.service, which changes at each start. Follow-docker gives the rules that
cgroup, and the ports on which Docker listens for itself. A running agent does
so each second. It needs no agent and no server.`,
		Example: "  sudo berth firewall follow-docker",
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			var service dockerd.Service
			follows, err := nft.FollowDocker(func() (_ dockerd.Service, err error) {
				service, err = lookAtDockerService(cmd.Context())
				return service, err
			})
			if err != nil {
				return err
			}
			message := "The rules follow docker.service."
			if !follows {
				message = "This host has no rules that follow docker.service."
			} else if service.Cgroup == 0 {
				message = "docker.service does not run under cgroup v2, so there is nothing to follow."
			}
			_, err = fmt.Fprintln(cmd.OutOrStdout(), message)
			return err
		},
	}
}

// lookAtDockerService asks Docker which of its listeners are for containers. Before
// it has started it has none, and is not asked.
func lookAtDockerService(ctx context.Context) (dockerd.Service, error) {
	service, err := new(dockerd.Finder).Look()
	if err != nil || len(service.Own.TCP)+len(service.Own.UDP) == 0 {
		return service, err
	}
	engine, err := adapter.NewEngine(adapter.DefaultSocket)
	if err != nil {
		return service, err
	}
	ctx, cancel := context.WithTimeout(ctx, 3*time.Second)
	defer cancel()
	containers := adapter.New(adapter.Config{Log: slog.Default()}, engine)[0]
	_ = containers.Look(ctx) // without an answer, only those that have a proxy are known
	return service.Without(containers.Published()), nil
}
