// Package connect turns the connection flags of Berth's programs, and the
// variables and units that stand in for them, into a client's configuration.
package connect

import (
	"cmp"
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"strings"

	"github.com/berth/berth/client"
	"github.com/berth/berth/internal/disk"
	"github.com/berth/berth/internal/pki"
)

// Flags are --server, --ca-file and --token-file. Each beats its variable.
type Flags struct {
	Server, CAFile, TokenFile string

	// serversFile, if set, lists the servers.
	serversFile string
	// signIn is the token if nothing else gives one.
	signIn string
	// trust is used if there is no CA file.
	trust *tls.Config
}

func (f Flags) servers() string { return cmp.Or(f.Server, os.Getenv("BERTH_SERVER")) }
func (f Flags) caFile() string  { return cmp.Or(f.CAFile, os.Getenv("BERTH_CA_FILE")) }

func (f Flags) hasToken() bool {
	return cmp.Or(f.TokenFile, os.Getenv("BERTH_TOKEN"), os.Getenv("BERTH_TOKEN_FILE")) != ""
}

// Config reads the environment and the files, and follows the files from then on.
// It leaves the time limits to the caller.
func (f Flags) Config() (client.Config, error) {
	servers, serversErr := follow("the servers", f.serversFile, f.servers())
	given := os.Getenv("BERTH_TOKEN")
	if given == "" {
		f.TokenFile = cmp.Or(f.TokenFile, os.Getenv("BERTH_TOKEN_FILE"))
	}
	token, tokenErr := follow("the token", f.TokenFile, cmp.Or(given, f.signIn))
	trust, trustErr := pki.Client(func() *tls.Config { return f.trust }), error(nil)
	if caFile := f.caFile(); caFile != "" {
		trust, trustErr = pki.FollowClient(caFile, "", "", quiet())
	}
	return client.Config{Follow: func() client.Settings {
		return client.Settings{Servers: strings.Fields(strings.ReplaceAll(servers(), ",", " ")), Token: token(), TLS: trust()}
	}}, cmp.Or(serversErr, tokenErr, trustErr)
}

// follow gives a file's text, or without a file the text that is given.
func follow(what, file, given string) (func() string, error) {
	if file == "" {
		return func() string { return given }, nil
	}
	had := false
	text, err := disk.Follow(quiet(), func(contents [][]byte) (string, error) {
		text := strings.TrimSpace(strings.TrimPrefix(string(contents[0]), "\ufeff"))
		if text == "" && had {
			return "", errors.New("it is being written")
		}
		had = true
		return text, nil
	}, file)
	if err != nil {
		return nil, fmt.Errorf("reading %s: %w", what, err)
	}
	return text, nil
}

// quiet is the log of a client's files. What matters of them shows in the calls' errors.
func quiet() *slog.Logger { return slog.New(slog.DiscardHandler) }
