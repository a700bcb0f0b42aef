// Package connect turns the connection flags of Berth's programs, and the
// variables and units that stand in for them, into a client's configuration.
package connect

import (
	"cmp"
	"fmt"
	"os"
	"strings"

	"github.com/berth/berth/client"
	"github.com/berth/berth/internal/pki"
)

// Flags are --server, --ca-file and --token-file. Each beats its variable.
type Flags struct {
	Server, CAFile, TokenFile string
}

func (f Flags) servers() string { return cmp.Or(f.Server, os.Getenv("BERTH_SERVER")) }
func (f Flags) caFile() string  { return cmp.Or(f.CAFile, os.Getenv("BERTH_CA_FILE")) }

func (f Flags) hasToken() bool {
	return cmp.Or(f.TokenFile, os.Getenv("BERTH_TOKEN"), os.Getenv("BERTH_TOKEN_FILE")) != ""
}

// Config reads the environment and the files. It leaves the time limits to the caller.
func (f Flags) Config() (cfg client.Config, err error) {
	cfg.Servers = strings.Fields(strings.ReplaceAll(f.servers(), ",", " "))
	if cfg.Token = os.Getenv("BERTH_TOKEN"); cfg.Token == "" {
		f.TokenFile = cmp.Or(f.TokenFile, os.Getenv("BERTH_TOKEN_FILE"))
	}
	if f.TokenFile != "" {
		token, err := os.ReadFile(f.TokenFile)
		if err != nil {
			return cfg, fmt.Errorf("reading the token: %w", err)
		}
		cfg.Token = strings.TrimSpace(string(token))
	}
	if caFile := f.caFile(); caFile != "" {
		cfg.TLS, err = pki.ClientConfig(caFile, "", "", nil)
	}
	return cfg, err
}
