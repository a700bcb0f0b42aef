package connect

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/berth/berth/client"
	"github.com/berth/berth/internal/disk"
)

// SignIn is what berth login keeps for the user's later commands.
type SignIn struct {
	// Servers are the only ones that get the secret.
	Servers []string `json:"servers"`
	CAFile  string   `json:"caFile,omitempty"`
	Secret  string   `json:"secret"`
}

// SignIns are a user's, with the latest last.
type SignIns []SignIn

func signInsPath() (string, error) {
	dir, err := os.UserConfigDir()
	return filepath.Join(dir, "berth", "sign-ins.json"), err
}

// LoadSignIns reads the user's sign-ins. A user without a home, or with one that is another's, has none.
func LoadSignIns() (all SignIns, err error) {
	path, homeless := signInsPath()
	data, err := os.ReadFile(path)
	if homeless != nil || errors.Is(err, fs.ErrNotExist) || errors.Is(err, fs.ErrPermission) {
		return nil, nil
	}
	if err == nil {
		err = json.Unmarshal(data, &all)
	}
	if err != nil {
		return nil, fmt.Errorf("reading your sign-ins: %w; remove %s, and run berth login again", err, path)
	}
	return all, nil
}

// Save replaces the user's sign-ins, in a file that only the user can read.
func (all SignIns) Save() error {
	path, err := signInsPath()
	if err == nil {
		err = os.MkdirAll(filepath.Dir(path), 0o700)
	}
	if err == nil {
		data, _ := json.Marshal(all) // text always has an encoding
		err = disk.Replace(path, 0o600, data)
	}
	if err != nil {
		return fmt.Errorf("saving your sign-ins: %w", err)
	}
	return nil
}

// Without leaves out the sign-ins at any of the servers.
func (all SignIns) Without(servers []string) SignIns {
	return slices.DeleteFunc(slices.Clone(all), func(in SignIn) bool { return slices.ContainsFunc(servers, in.isAt) })
}

func (in SignIn) isAt(server string) bool {
	return slices.ContainsFunc(in.Servers, func(own string) bool {
		return strings.EqualFold(strings.TrimSuffix(own, "/"), strings.TrimSuffix(server, "/"))
	})
}

// At returns the sign-in that is for all of the servers.
func (all SignIns) At(servers []string) (SignIn, bool) {
	for _, in := range all {
		if !slices.ContainsFunc(servers, func(server string) bool { return !in.isAt(server) }) {
			return in, true
		}
	}
	return SignIn{}, false
}

// Servers returns those that a configuration leads to.
func Servers(cfg client.Config) []string {
	if servers := cfg.Settings().Servers; len(servers) > 0 {
		return servers
	}
	return []string{client.DefaultServer}
}

// NewSignIn returns the sign-in that a command with these flags has got at the servers.
func (f Flags) NewSignIn(servers []string, secret string) (in SignIn, err error) {
	in = SignIn{Servers: servers, Secret: secret}
	if f.caFile() != "" {
		in.CAFile, err = filepath.Abs(f.caFile())
	}
	return in, err
}

// PersonConfig is [Unit.Config] for a user who may have signed in. A sign-in
// stands in for a missing token at its own servers. Where nothing names a
// server, those of the latest sign-in are meant.
func (u Unit) PersonConfig(f Flags) (client.Config, error) {
	cfg, err := u.Config(f)
	if err != nil || f.hasToken() {
		return cfg, err
	}
	all, err := LoadSignIns()
	if err != nil || len(all) == 0 {
		return cfg, err
	}
	if f.servers() == "" && u.name == "" {
		f.Server = strings.Join(all[len(all)-1].Servers, ",")
		if cfg, err = u.Config(f); err != nil {
			return cfg, err
		}
	}
	// The unit's token, for whoever may read it, goes before a sign-in.
	in, found := all.At(Servers(cfg))
	if !found || cfg.Settings().Token != "" {
		return cfg, nil
	}
	if f.signIn = in.Secret; f.caFile() == "" {
		f.CAFile = in.CAFile
	}
	return u.Config(f)
}
