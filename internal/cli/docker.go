package cli

import (
	"slices"

	"github.com/spf13/cobra"

	"github.com/berth/berth/client"
	"github.com/berth/berth/internal/node/agent"
	"github.com/berth/berth/internal/platform/docker/adapter"
)

// dockerFlag is --docker[=SOCKET], once for each engine.
type dockerFlag struct{ engines []*adapter.Engine }

func addDocker(cmd *cobra.Command) *dockerFlag {
	return addDockerAs(cmd, "claim the ports that this host's containers publish; give another socket, such as Podman's, as --docker=`SOCKET`; repeat it for each engine")
}

func addDockerAs(cmd *cobra.Command, usage string) *dockerFlag {
	f := &dockerFlag{}
	cmd.Flags().Var(f, "docker", usage)
	cmd.Flags().Lookup("docker").NoOptDefVal = adapter.DefaultSocket
	return f
}

func (f *dockerFlag) String() string { return "" }
func (f *dockerFlag) Type() string   { return "string" }

// Set passes over an engine that was given before, as by a unit and its drop-in.
func (f *dockerFlag) Set(socket string) error {
	engine, err := adapter.NewEngine(socket)
	if err == nil && !slices.ContainsFunc(f.engines, engine.Is) {
		f.engines = append(f.engines, engine)
	}
	return err
}

// attach has the agent follow the engines, with the token of this client.
func (f *dockerFlag) attach(cfg *agent.Config, berth *client.Client) {
	cfg.Containers = nil
	for _, a := range adapter.New(adapter.Config{Berth: berth, Node: cfg.Node, Log: cfg.Log}, f.engines...) {
		cfg.Containers = append(cfg.Containers, a)
	}
}

// attachAs is attach with the token in a file, or without one with the agent's own.
func (f *dockerFlag) attachAs(cfg *agent.Config, conn connection, tokenFile string) error {
	if tokenFile == "" {
		f.attach(cfg, cfg.Client)
		return nil
	}
	if len(f.engines) == 0 {
		return usagef("--docker-token-file goes with --docker")
	}
	conn.TokenFile = tokenFile
	berth, err := conn.client()
	if err == nil {
		f.attach(cfg, berth)
	}
	return err
}
