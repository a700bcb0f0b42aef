package cluster

import (
	"bytes"
	"context"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/control/ledger"
	"github.com/berth/berth/internal/control/store"
	"github.com/berth/berth/internal/disk"
	"github.com/berth/berth/internal/pki"
)

// A server keeps the CA on its disk too, since etcd needs certificates before it can be read.
const (
	authoritySecret = "cluster-ca"
	authorityFile   = "authority.json"
	certFile        = "server.pem"
	caFile          = "ca.pem"
)

// renewBefore is how long before its end the CA is replaced.
const renewBefore = 3 * 365 * 24 * time.Hour

func (m *Member) file(name string) string { return filepath.Join(m.Host.Dir(), name) }

func (m *Member) loadAuthority() (a pki.Authority, err error) {
	data, err := os.ReadFile(m.file(authorityFile))
	if err == nil {
		err = json.Unmarshal(data, &a)
	}
	if err != nil {
		return a, fmt.Errorf("reading the cluster's CA: %w; copy %s from another server", err, authorityFile)
	}
	return a, nil
}

func encode(a pki.Authority) []byte {
	data, _ := json.Marshal(a) // these types always encode
	return data
}

func (m *Member) saveAuthority(a pki.Authority) error {
	if err := os.MkdirAll(m.Host.Dir(), 0o700); err != nil {
		return err
	}
	return disk.Replace(m.file(authorityFile), 0o600, encode(a))
}

func (m *Member) forgetAuthority() error {
	return errors.Join(os.RemoveAll(m.file(authorityFile)), os.RemoveAll(m.file(certFile)), os.RemoveAll(m.file(caFile)))
}

// adopt saves a CA, and serves with a certificate of it from the next handshake on.
func (s *seat) adopt(a pki.Authority) error {
	hosts := []string{s.address.Host}
	if s.Public.IsValid() {
		hosts = append(hosts, s.Public.String())
	}
	pair, err := a.Issue(hosts...)
	if err != nil {
		return err
	}
	certificate, err := tls.X509KeyPair(pair.Cert, pair.Key)
	if err != nil {
		return err
	}
	err = errors.Join(s.saveAuthority(a), disk.Replace(s.file(caFile), 0o644, a.Bundle()), disk.Replace(s.file(certFile), 0o600, slices.Concat(pair.Cert, pair.Key)))
	if err == nil {
		s.certificate.Store(&certificate)
		s.authority.Store(&a)
	}
	return err
}

// latest returns the CA that holds, and the value in the store. The store's
// may be older after a restore, when the hosts no longer trust it.
func (s *seat) latest() (a pki.Authority, stored []byte) {
	s.registry.View(func(state *ledger.State) { stored = state.Secret(authoritySecret) })
	own := *s.authority.Load()
	if json.Unmarshal(stored, &a) == nil && a.After(own) {
		return a, stored
	}
	return own, stored
}

// ReplaceCA implements [server.Cluster].
func (s *seat) ReplaceCA(ctx context.Context) (serial int, err error) {
	if err := s.registry.Sync(ctx); err != nil {
		return 0, err
	}
	if absent := s.absent(ctx, s.voters()); len(absent) > 0 {
		return 0, api.Errorf(api.CodeInvalid, "server %s is away, and the old CA could not be dropped without it; bring it back, or run: berth servers remove %[1]s", absent[0])
	}
	a, stored := s.latest()
	if a, err = a.Replaced(time.Now()); err != nil {
		return 0, err
	}
	return a.Serial, s.registry.SwapSecret(ctx, authoritySecret, stored, encode(a))
}

// tendAuthority takes the next step of replacing the CA. First every server gets a new
// certificate. Then the old CA is dropped, and the servers restart in turn, since etcd reads its CAs once.
func (s *seat) tendAuthority(ctx context.Context, members []store.Member) error {
	a, stored := s.latest()
	if a.After(*s.authority.Load()) {
		return s.adopt(a)
	}
	if s.trusted < a.Oldest() && s.mayRestart(ctx, members, a) {
		s.Log.Info("restarting this host's server, so that it trusts only the new CA")
		return errRestart
	}
	if !self(members).Leader {
		return nil
	}
	if time.Until(s.certificate.Load().Leaf.NotAfter) < renewBefore {
		_, err := s.ReplaceCA(ctx)
		return err
	}
	if !slices.ContainsFunc(members, func(m store.Member) bool { return s.announced(m).Member.CA < a.Serial }) {
		a.Retiring = nil
	}
	if next := encode(a); !bytes.Equal(next, stored) {
		return s.registry.SwapSecret(ctx, authoritySecret, stored, next)
	}
	return nil
}

// mayRestart reports whether the members before this one have restarted, and all answer.
func (s *seat) mayRestart(ctx context.Context, members []store.Member, a pki.Authority) bool {
	before := members[:slices.Index(members, self(members))]
	return !slices.ContainsFunc(before, func(m store.Member) bool { return s.announced(m).Member.OldestCA < a.Oldest() }) &&
		len(s.absent(ctx, members)) == 0
}
