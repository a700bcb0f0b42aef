package connect

import (
	"bytes"
	"cmp"
	"context"
	"crypto/tls"
	"encoding/pem"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"strings"

	"github.com/berth/berth/client"
	"github.com/berth/berth/internal/membership"
	"github.com/berth/berth/internal/systemd"
)

// Unit is a packaged unit that runs on this host, or the cluster that the host has joined, and the way to its servers.
// The zero Unit stands for none.
type Unit struct {
	name string
	own  Flags
	// certFile is the certificate of a server that the unit runs itself.
	certFile string
}

// FindUnit returns the unit whose settings stand in for missing flags. Where f
// names a server there is none, so that a unit's token goes only to its own.
func (f Flags) FindUnit(ctx context.Context) Unit {
	if f.servers() != "" {
		return Unit{}
	}
	// A server's token may do more than a host's or an agent's.
	names := []string{"berth-server.service", "berth.service", "berth-agent.service"}
	units := systemd.Units(ctx, names...)
	joined, isJoined := membership.Published()
	for _, name := range names {
		if isJoined && name != names[0] {
			return Unit{name: "this host", own: Flags{serversFile: joined.Servers, CAFile: joined.CA, TokenFile: joined.Token}}
		}
		if pid := units[name].PID; pid != 0 {
			if u := readUnit(name, fmt.Sprint("/proc/", pid)); u.name != "" {
				return u
			}
		}
	}
	return Unit{}
}

// readUnit takes the settings from the running process, since the unit's files
// may have changed since its start, or be overridden.
func readUnit(name, proc string) Unit {
	// Only root can tell. In another network namespace, 127.0.0.1 is somebody else.
	if theirs, err := os.Readlink(proc + "/ns/net"); err == nil {
		if mine, _ := os.Readlink("/proc/self/ns/net"); mine != theirs {
			return Unit{}
		}
	}
	list := func(file string) []string {
		data, _ := os.ReadFile(filepath.Join(proc, file)) // it has ended, or is another user's
		return strings.Split(string(data), "\x00")
	}
	args, environ := list("cmdline"), list("environ")
	if len(args) < 2 {
		return Unit{}
	}
	file := func(path string) string {
		if path == "" || filepath.IsAbs(path) {
			return path
		}
		return filepath.Join(proc, "cwd", path)
	}
	switch args[1] {
	case "agent":
		return Unit{name: name, own: Flags{
			Server:    cmp.Or(setting(args, "--server"), setting(environ, "BERTH_SERVER")),
			CAFile:    file(cmp.Or(setting(args, "--ca-file"), setting(environ, "BERTH_CA_FILE"))),
			TokenFile: file(cmp.Or(setting(args, "--token-file"), setting(environ, "BERTH_TOKEN_FILE"))),
		}}
	case "up", "server":
		cert := file(setting(args, "--tls-cert"))
		own := Flags{Server: ServerURL(setting(args, "--listen"), cert != ""), TokenFile: file(setting(args, "--token-file"))}
		return Unit{name: name, own: own, certFile: cert}
	}
	return Unit{}
}

// setting returns the last value that the words give a name, as "name=value" or as two words.
func setting(words []string, name string) (value string) {
	for i, word := range words {
		if v, ok := strings.CutPrefix(word, name+"="); ok {
			value = v
		} else if word == name && i+1 < len(words) {
			value = words[i+1]
		}
	}
	return value
}

// ServerURL is where this host reaches a server that has this --listen.
func ServerURL(listen string, hasTLS bool) string {
	host, port, _ := net.SplitHostPort(cmp.Or(listen, strings.TrimPrefix(client.DefaultServer, "http://"))) // the server has checked it
	if host == "" || net.ParseIP(host).IsUnspecified() {
		host = "127.0.0.1"
	}
	if hasTLS {
		return "https://" + net.JoinHostPort(host, port)
	}
	return "http://" + net.JoinHostPort(host, port)
}

// Config is [Flags.Config], with the unit's settings for what f and the
// variables leave out. A token that this user may not read is left out, since
// not every command needs one; see [Unit.Locked].
func (u Unit) Config(f Flags) (client.Config, error) {
	f.Server, f.serversFile = cmp.Or(f.Server, u.own.Server), u.own.serversFile
	f.CAFile = cmp.Or(f.caFile(), u.own.CAFile)
	if !f.hasToken() && u.Locked(f) == nil {
		f.TokenFile = u.own.TokenFile
	}
	if u.certFile != "" {
		f.trust = trustOnly(u.certFile)
	}
	return f.Config()
}

// Locked says what to do if f has no token, and this user may not read the unit's.
func (u Unit) Locked(f Flags) error {
	if f.hasToken() || u.own.TokenFile == "" {
		return nil
	}
	if _, err := os.ReadFile(u.own.TokenFile); !errors.Is(err, fs.ErrPermission) {
		return nil
	}
	return fmt.Errorf("this needs a token, and you may not read that of %s, %s; run the command with sudo, or give --token-file one that an admin has made for you with berth token create", u.name, u.own.TokenFile)
}

// trustOnly accepts the certificate in a file. A server's host need not have
// its CA, and the certificate need not be valid for loopback. The file is read
// at each handshake, since it is renewed in place.
func trustOnly(certFile string) *tls.Config {
	return &tls.Config{
		MinVersion:         tls.VersionTLS12,
		InsecureSkipVerify: true, // VerifyConnection is stricter
		VerifyConnection: func(state tls.ConnectionState) error {
			data, err := os.ReadFile(certFile)
			if err != nil {
				return fmt.Errorf("reading the server's certificate: %w; run the command with sudo, or give --ca-file", err)
			}
			for block, rest := pem.Decode(data); block != nil; block, rest = pem.Decode(rest) {
				if bytes.Equal(block.Bytes, state.PeerCertificates[0].Raw) {
					return nil
				}
			}
			return fmt.Errorf("the server's certificate is not the one in %s; give --ca-file", certFile)
		},
	}
}
