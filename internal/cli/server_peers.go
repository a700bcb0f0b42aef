package cli

import (
	"context"
	"os"
	"slices"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/control/cluster"
	"github.com/berth/berth/internal/pki"
)

// gather makes the member one of the servers that --peers lists.
func (f *serverFlags) gather(ctx context.Context, m *cluster.Member, hosts []string) (err error) {
	for _, host := range hosts {
		if err := api.CheckName("host", host); err != nil {
			return usagef("--peers: %w", err)
		}
	}
	hostname, err := os.Hostname()
	if err != nil {
		return err
	}
	self := slices.IndexFunc(hosts, func(host string) bool { return cluster.PeerName(host) == cluster.PeerName(hostname) })
	switch {
	case self < 0:
		return usagef("--peers has no name that begins with this host's, %s", cluster.PeerName(hostname))
	case f.tokenFile == "" || f.certFile == "":
		return usagef("--peers needs a --token-file and a --tls-cert, which all of them share")
	}
	peers := cluster.Peers{Hosts: hosts, Self: hosts[self], Listen: f.apiAddress}
	if peers.Certificate, err = pki.LoadFiles(f.certFile, f.keyFile, m.Log); err != nil {
		return err
	}
	if peers.AdminSecret, err = adminSecret(f.tokenFile, m.Log); err != nil {
		return err
	}
	return m.Gather(ctx, peers)
}
