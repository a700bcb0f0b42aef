package cli

import (
	"context"
	"fmt"
	"os"
	"time"

	"github.com/spf13/cobra"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/draft"
	"github.com/berth/berth/internal/node/sockets"
	"github.com/berth/berth/internal/platform/docker/adapter"
)

func initCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "init",
		Short: "Print a berth.yaml for what this host serves now",
		Long: `Init looks at what listens on this host and at what its containers publish, and
prints a commented berth.yaml. As it stands, that keeps all of it reachable, and
closes what containers publish later. It has no range for SSH. Init changes nothing.`,
		Example: "  sudo berth init >berth.yaml",
		Args:    cobra.NoArgs,
	}
	docker := addDockerAs(cmd, "look at the containers of the engine at --docker=`SOCKET`; repeat it for each (default Docker's, if it is there)")
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		host, err := lookAtHost()
		if err != nil {
			return fmt.Errorf("cannot see what listens on this host: %w", err)
		}
		// Without its containers, the file would close what they serve.
		if _, err := os.Stat(adapter.DefaultSocket); err == nil && len(docker.engines) == 0 {
			_ = docker.Set(adapter.DefaultSocket) // it is a full path
		}
		for _, engine := range docker.engines {
			host.Docker = true
			if err := lookAtContainers(cmd.Context(), engine, &host); err != nil {
				return fmt.Errorf("cannot see what containers publish: %w; start Docker or Podman's socket, and run this as root", err)
			}
		}
		_, err = fmt.Fprint(cmd.OutOrStdout(), draft.File(host))
		return err
	}
	return cmd
}

func lookAtHost() (h draft.Host, err error) {
	if h.Listeners, err = sockets.Listeners(); err != nil {
		return h, err
	}
	h.Programs = sockets.Programs(h.Listeners, func(sockets.Listener) bool { return true })
	ephemeral, _ := sockets.EphemeralPorts()                    // not every system tells
	logins, _ := sockets.Logins(sockets.Ports(h.Listeners).TCP) // nor this
	h.Ephemeral = ephemeral.Bounds
	for _, login := range logins {
		h.Logins = api.MergeSpans(append(h.Logins, api.Span{First: login.Port, Last: login.Port})...)
	}
	return h, nil
}

func lookAtContainers(ctx context.Context, engine *adapter.Engine, h *draft.Host) error {
	ctx, cancel := context.WithTimeout(ctx, 10*time.Second)
	defer cancel()
	containers, err := engine.Containers(ctx)
	h.Containers = append(h.Containers, containers...)
	return err
}
