package cli

import (
	"time"

	"github.com/spf13/cobra"

	"github.com/berth/berth/client"
	"github.com/berth/berth/internal/connect"
)

// connection holds the flags that say how to reach the servers.
type connection struct{ connect.Flags }

// addConnection gives a command, and its subcommands, the connection flags.
func addConnection(cmd *cobra.Command) *connection {
	c := &connection{}
	flags := cmd.PersistentFlags()
	flags.StringVar(&c.Server, "server", "", "server `URL`s, separated by commas (default $BERTH_SERVER, else "+client.DefaultServer+")")
	flags.StringVar(&c.CAFile, "ca-file", "", "`FILE` with the CA that signed the servers' certificate (default $BERTH_CA_FILE)")
	flags.StringVar(&c.TokenFile, "token-file", "", "`FILE` with the token (default $BERTH_TOKEN, else $BERTH_TOKEN_FILE)")
	return c
}

// config resolves the flags and the environment.
func (c *connection) config() (client.Config, error) {
	cfg, err := c.Config()
	// Long enough to ride out a restart, short enough for a person who is waiting.
	cfg.RetryFor = 5 * time.Second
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
		return run(cmd, berth, args)
	}
}
