package identity

import (
	"context"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"fmt"
	"log/slog"
	"sync/atomic"
	"time"

	"github.com/spiffe/go-spiffe/v2/bundle/x509bundle"
	"github.com/spiffe/go-spiffe/v2/svid/x509svid"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/pki"
	"github.com/berth/berth/internal/wait"
)

// Issuer has a request signed, as client.Client.IssueIdentity does.
type Issuer func(context.Context, api.IdentityRequest) (api.Identity, error)

// Credentials are one certificate with its key.
type Credentials struct {
	api.Identity
	// Key is in PEM.
	Key []byte

	certificate tls.Certificate
	bundle      *x509bundle.Bundle
	// renewAt is on this host's wall clock, which runs on while the host sleeps.
	renewAt time.Time
}

// Keeper holds a service's current credentials. It makes their keys itself.
type Keeper struct {
	service string
	issue   Issuer
	current atomic.Pointer[Credentials]
}

// Obtain gets a service's first credentials.
func Obtain(ctx context.Context, issue Issuer, service string) (*Keeper, error) {
	k := &Keeper{service: service, issue: issue}
	if err := k.renew(ctx); err != nil {
		return nil, fmt.Errorf("getting a certificate for service %q: %w", service, err)
	}
	return k, nil
}

// Current returns the newest credentials.
func (k *Keeper) Current() *Credentials { return k.current.Load() }

// Renew replaces the credentials at half their lifetime, until ctx ends. It
// calls renewed, unless nil, each time. Open connections are not affected.
func (k *Keeper) Renew(ctx context.Context, log *slog.Logger, renewed func()) {
	for failures := 0; ; {
		c := k.Current()
		pause := min(time.Until(c.renewAt), time.Minute)
		if failures > 0 {
			pause = wait.Backoff(failures, time.Second, min(c.Expires.Sub(c.Issued)/20, 256*time.Second))
		}
		if !wait.For(ctx, pause) {
			return
		}
		if time.Now().Before(c.renewAt) {
			continue
		}
		if err := k.renew(ctx); err != nil {
			if failures++; ctx.Err() == nil {
				log.Warn("cannot renew the mesh certificate; trying again", "expires", c.Expires, "error", err)
			}
			continue
		}
		log.Info("renewed the mesh certificate", "expires", k.Current().Expires)
		if failures = 0; renewed != nil {
			renewed()
		}
	}
}

func (k *Keeper) renew(ctx context.Context) error {
	key, err := pki.NewKey()
	if err != nil {
		return err
	}
	der, err := x509.CreateCertificateRequest(rand.Reader, &x509.CertificateRequest{}, key)
	if err != nil {
		return err
	}
	c := &Credentials{}
	csr := pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE REQUEST", Bytes: der})
	if c.Identity, err = k.issue(ctx, api.IdentityRequest{Service: k.service, CSR: string(csr)}); err != nil {
		return err
	}
	if c.Key, err = pki.EncodeKey(key); err != nil {
		return err
	}
	if c.certificate, err = tls.X509KeyPair([]byte(c.Chain), c.Key); err != nil {
		return err
	}
	if c.bundle, err = x509bundle.Parse(trustDomain(), []byte(c.Bundle)); err != nil {
		return err
	}
	if _, _, err := x509svid.ParseAndVerify(c.certificate.Certificate, c.bundle); err != nil {
		return fmt.Errorf("the new certificate is not usable; check this host's clock: %w", err)
	}
	c.renewAt = time.Now().Round(0).Add(c.Expires.Sub(c.Issued) / 2)
	k.current.Store(c)
	return nil
}

// TLS returns a configuration for either end of mutual TLS 1.3. Admit is given
// the SPIFFE ID of a peer whose certificate is the mesh's, also when a session
// is resumed.
func (k *Keeper) TLS(admit func(id string) error) *tls.Config {
	return &tls.Config{
		MinVersion:           tls.VersionTLS13,
		GetCertificate:       func(*tls.ClientHelloInfo) (*tls.Certificate, error) { return &k.Current().certificate, nil },
		GetClientCertificate: func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return &k.Current().certificate, nil },
		ClientAuth:           tls.RequireAnyClientCert,
		// The usual check wants a host name. VerifyConnection takes its place.
		InsecureSkipVerify: true,
		VerifyConnection: func(state tls.ConnectionState) error {
			id, _, err := x509svid.Verify(state.PeerCertificates, k.Current().bundle)
			if err != nil {
				return err
			}
			return admit(id.String())
		},
		ClientSessionCache: tls.NewLRUClientSessionCache(0),
		// Small first records help browsers on slow links, and only cost a proxy.
		DynamicRecordSizingDisabled: true,
	}
}

// PeerID returns the SPIFFE ID of the peer of a finished handshake.
func PeerID(conn *tls.Conn) string {
	for _, leaf := range conn.ConnectionState().PeerCertificates {
		id, _ := x509svid.IDFromCert(leaf) // the handshake has checked it
		return id.String()
	}
	return ""
}
