package main

import (
	"cmp"
	"fmt"
	"os"
	"strings"
	"time"

	"github.com/berth/berth/client"
	"github.com/berth/berth/internal/pki"
)

// connection holds the flags that say how to reach Berth, as the berth program has them.
type connection struct {
	server, caFile, tokenFile string
}

func (c connection) config() (cfg client.Config, err error) {
	// The scheduler and the controllers try again by themselves, so a call gives up soon.
	cfg.RetryFor, cfg.Timeout = 2*time.Second, 5*time.Second
	cfg.Servers = strings.Fields(strings.ReplaceAll(cmp.Or(c.server, os.Getenv("BERTH_SERVER")), ",", " "))
	if cfg.Token = os.Getenv("BERTH_TOKEN"); cfg.Token == "" {
		c.tokenFile = cmp.Or(c.tokenFile, os.Getenv("BERTH_TOKEN_FILE"))
	}
	if c.tokenFile != "" {
		token, err := os.ReadFile(c.tokenFile)
		if err != nil {
			return cfg, fmt.Errorf("reading the token: %w", err)
		}
		cfg.Token = string(token)
	}
	cfg.TLS, err = pki.ClientConfig(cmp.Or(c.caFile, os.Getenv("BERTH_CA_FILE")), "", "", nil)
	return cfg, err
}
