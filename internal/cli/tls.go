package cli

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/disk"
	"github.com/berth/berth/internal/pki"
)

const (
	day        = 24 * time.Hour
	caLifetime = 20 * 365 * day
)

func tlsCommand() *cobra.Command {
	var dir string
	var hosts []string
	var days int
	initCmd := &cobra.Command{
		Use:   "init",
		Short: "Make a CA and a server certificate",
		Long: `Make a CA (ca.pem, ca-key.pem) and a server certificate (server.pem,
server-key.pem). The certificate is also valid for loopback. If the directory
has a CA, it is kept and signs a new server certificate, which running servers
load by themselves. The new files keep the owner and mode of the old, and
without --host the new certificate keeps the names of the old.`,
		Example: "  berth tls init --dir /etc/berth/tls --host berth.internal --host 10.0.0.5",
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if days < 1 || time.Duration(days) > caLifetime/day {
				return usagef("--days must be between 1 and %d", int(caLifetime/day))
			}
			for _, host := range hosts {
				if _, err := netip.ParseAddr(host); err != nil && api.CheckName("host", strings.TrimPrefix(host, "*.")) != nil {
					return usagef("--host %q is not a host name or an IP address; leave out any scheme and port", host)
				}
			}
			return initTLS(cmd.OutOrStdout(), dir, hosts, time.Duration(days)*day)
		},
	}
	initCmd.Flags().StringVar(&dir, "dir", ".", "`DIR` to write to")
	initCmd.Flags().StringSliceVar(&hosts, "host", nil, "`NAME`s and addresses at which clients reach the servers (default: those of the old certificate, else this host's name)")
	initCmd.Flags().IntVar(&days, "days", 825, "how long the server certificate is valid")
	cmd := &cobra.Command{Use: "tls", Short: "Make certificates for the servers", Example: initCmd.Example}
	cmd.AddCommand(initCmd, replaceCACommand())
	return cmd
}

func initTLS(w io.Writer, dir string, hosts []string, lifetime time.Duration) error {
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return err
	}
	ca, err := loadOrMakeCA(w, dir)
	if err != nil {
		return err
	}
	cert, key := filepath.Join(dir, "server.pem"), filepath.Join(dir, "server-key.pem")
	if len(hosts) == 0 {
		if hosts, err = pki.ReadHosts(cert); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return fmt.Errorf("cannot keep the old certificate's names: %w; give --host", err)
		}
	}
	if name, err := os.Hostname(); err == nil && len(hosts) == 0 {
		hosts = []string{name}
	}
	for _, local := range []string{"localhost", "127.0.0.1", "::1"} {
		if !slices.Contains(hosts, local) {
			hosts = append(hosts, local)
		}
	}
	pair, err := ca.IssueServer(hosts, time.Now(), lifetime)
	if err != nil {
		return err
	}
	if err := errors.Join(disk.Renew(key, 0o600, pair.Key), disk.Renew(cert, 0o644, pair.Cert)); err != nil {
		return err
	}
	fmt.Fprintf(w, "made a server certificate for %s\n  servers: --tls-cert %s --tls-key %s\n  clients: --ca-file %s\n",
		strings.Join(hosts, ", "), cert, key, filepath.Join(dir, "ca.pem"))
	return nil
}

func loadOrMakeCA(w io.Writer, dir string) (*pki.CA, error) {
	certFile, keyFile := filepath.Join(dir, "ca.pem"), filepath.Join(dir, "ca-key.pem")
	cert, certErr := os.ReadFile(certFile)
	key, keyErr := os.ReadFile(keyFile)
	if !errors.Is(certErr, fs.ErrNotExist) || !errors.Is(keyErr, fs.ErrNotExist) {
		if err := errors.Join(certErr, keyErr); err != nil {
			return nil, fmt.Errorf("%w; put that half of the CA back, or use an empty --dir for a new CA", err)
		}
		return pki.ParseCA(pki.Pair{Cert: cert, Key: key})
	}
	ca, err := pki.NewCA("Berth server CA", time.Now(), caLifetime, nil)
	if err != nil {
		return nil, err
	}
	if err := errors.Join(disk.Create(keyFile, 0o600, ca.Key), disk.Create(certFile, 0o644, ca.Cert)); err != nil {
		return nil, err
	}
	fmt.Fprintf(w, "made a CA; no server needs %s, so keep it somewhere safe\n", keyFile)
	return ca, nil
}
