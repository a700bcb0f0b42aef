package cli

import (
	"cmp"
	"context"
	"os"
	"time"

	"github.com/spf13/cobra"

	"github.com/berth/berth/api"
	"github.com/berth/berth/client"
	"github.com/berth/berth/internal/connect"
	"github.com/berth/berth/internal/membership"
)

// connection holds the flags that say how to reach the servers.
type connection struct {
	connect.Flags
	// borrows is set where the settings of this host's unit, and the user's sign-ins, stand in for missing flags.
	borrows bool
	// unit is the one that config found.
	unit connect.Unit
	// host, if set, is this process's own membership, which replaces all else.
	host *membership.Host
}

// addConnection gives a command, and its subcommands, the connection flags.
func addConnection(cmd *cobra.Command) *connection {
	// An agent is a unit itself, and must not depend on which of the others has started.
	c := &connection{borrows: cmd.Name() != "agent"}
	flags := cmd.PersistentFlags()
	flags.StringVar(&c.Server, "server", "", "server `URL`s, separated by commas (default $BERTH_SERVER, else that of this host's unit, else "+client.DefaultServer+")")
	flags.StringVar(&c.CAFile, "ca-file", "", "`FILE` with the CA that signed the servers' certificate (default $BERTH_CA_FILE)")
	flags.StringVar(&c.TokenFile, "token-file", "", "`FILE` with the token (default $BERTH_TOKEN, else $BERTH_TOKEN_FILE)")
	return c
}

// config resolves the flags, the environment and this host's unit.
func (c *connection) config() (client.Config, error) {
	// Long enough to ride out a restart, short enough for a person who is waiting.
	const retryFor = 5 * time.Second
	if c.host != nil {
		return client.Config{Follow: c.host.Config().Follow, RetryFor: retryFor}, nil
	}
	configure := connect.Unit.Config
	if c.borrows {
		c.unit, configure = c.FindUnit(context.Background()), connect.Unit.PersonConfig
	}
	cfg, err := configure(c.unit, c.Flags)
	cfg.RetryFor = retryFor
	return cfg, err
}

func (c *connection) client() (*client.Client, error) {
	cfg, err := c.config()
	if err != nil {
		return nil, err
	}
	berth, err := client.New(cfg)
	if err != nil {
		return nil, usageError{err}
	}
	return berth, nil
}

// withClient makes the RunE of a command that calls the servers.
func (c *connection) withClient(run func(cmd *cobra.Command, berth *client.Client, args []string) error) func(*cobra.Command, []string) error {
	return func(cmd *cobra.Command, args []string) error {
		berth, err := c.client()
		if err != nil {
			return err
		}
		defer berth.Close()
		return c.advise(run(cmd, berth, args))
	}
}

// hasUnitsAgent reports whether config finds the local agent's servers, and a token if this user may have it.
func (c *connection) hasUnitsAgent(ctx context.Context) bool {
	_, joined := membership.Published()
	return joined || os.Geteuid() == 0 && os.Getenv("BERTH_RUN_DIR") == "" && c.FindUnit(ctx) != connect.Unit{}
}

// advise replaces the servers' refusal where this host knows more of its cause.
func (c *connection) advise(err error) error {
	if api.CodeOf(err) == api.CodeUnauthenticated {
		return cmp.Or(c.unit.Locked(c.Flags), err)
	}
	return err
}
