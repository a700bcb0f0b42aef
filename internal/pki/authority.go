package pki

import (
	"crypto/rand"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"encoding/base64"
	"errors"
	"fmt"
	"slices"
	"time"
)

const (
	authorityLifetime = 10 * 365 * 24 * time.Hour
	// authoritySkew is for hosts whose clock is set to the wrong time zone.
	authoritySkew = 24 * time.Hour
	// maxLinks is how many replacements a caller may miss, and still trust the servers.
	maxLinks = 8
)

// Authority is a cluster's CA. Each is signed by the one that it replaces, so
// whoever still trusts an earlier CA accepts the servers, and can fetch the new one.
type Authority struct {
	// ID is the same for all CAs of a cluster, and Serial counts them from 1.
	ID     string `json:"id"`
	Serial int    `json:"serial"`
	// First is the node that made the first.
	First string `json:"first"`
	Cert  []byte `json:"cert"`
	Key   []byte `json:"key"`
	// Links lead from this CA back to the earliest one, in PEM.
	Links [][]byte `json:"links"`
	// Retiring are the CAs just before this one, which some server may still need.
	Retiring [][]byte `json:"retiring,omitempty"`
}

// NewAuthority makes the first CA of a cluster.
func NewAuthority(now time.Time) (Authority, error) {
	ca, err := newClusterCA(1, now)
	if err != nil {
		return Authority{}, err
	}
	return Authority{ID: rand.Text()[:12], Serial: 1, Cert: ca.Cert, Key: ca.Key, Links: [][]byte{ca.Cert}}, nil
}

func newClusterCA(serial int, now time.Time) (*CA, error) {
	return NewCA(fmt.Sprint("Berth cluster CA ", serial), now, authorityLifetime, func(c *x509.Certificate) {
		c.NotBefore, c.MaxPathLen, c.MaxPathLenZero = now.Add(-authoritySkew), -1, false
	})
}

// Replaced returns the next CA.
func (a Authority) Replaced(now time.Time) (Authority, error) {
	old, err := ParseCA(Pair{a.Cert, a.Key})
	if err != nil {
		return a, err
	}
	next, err := newClusterCA(a.Serial+1, now)
	if err != nil {
		return a, err
	}
	link, err := old.Sign(next.cert, next.key.Public())
	links := slices.Concat([][]byte{link}, a.Links[:min(len(a.Links), maxLinks)])
	return Authority{ID: a.ID, First: a.First, Serial: a.Serial + 1, Cert: next.Cert, Key: next.Key, Links: links, Retiring: slices.Concat([][]byte{a.Cert}, a.Retiring)}, err
}

// Oldest is the serial of the oldest CA that is trusted.
func (a Authority) Oldest() int { return a.Serial - len(a.Retiring) }

// After reports whether a is a later state of the same cluster's CA than b.
func (a Authority) After(b Authority) bool {
	return a.ID == b.ID && (a.Serial > b.Serial || a.Serial == b.Serial && a.Oldest() > b.Oldest())
}

// Bundle returns the certificates to trust, in PEM.
func (a Authority) Bundle() []byte { return slices.Concat(a.Cert, slices.Concat(a.Retiring...)) }

// Issue makes a server's key and chain. Every server has the CA's key, so a
// certificate that ended sooner than the CA would protect nothing.
func (a Authority) Issue(hosts ...string) (Pair, error) {
	ca, err := ParseCA(Pair{a.Cert, a.Key})
	if err != nil {
		return Pair{}, err
	}
	from := ca.cert.NotBefore.Add(ClockSkew)
	p, err := ca.IssueServer(hosts, from, ca.cert.NotAfter.Sub(from))
	p.Cert = slices.Concat(p.Cert, slices.Concat(a.Links...))
	return p, err
}

// Pin identifies a CA by its key, whoever has signed it.
func Pin(ca *x509.Certificate) string {
	sum := sha256.Sum256(ca.RawSubjectPublicKeyInfo)
	return base64.RawURLEncoding.EncodeToString(sum[:])
}

// Pinned trusts a server whose chain leads to the CA of a pin. That CA signs
// only servers, so any name will do.
func Pinned(pin string) *tls.Config {
	return &tls.Config{
		MinVersion:         tls.VersionTLS12,
		InsecureSkipVerify: true, // VerifyConnection does it
		VerifyConnection: func(state tls.ConnectionState) error {
			roots, links, found := x509.NewCertPool(), x509.NewCertPool(), false
			for _, cert := range state.PeerCertificates[1:] {
				if links.AddCert(cert); Pin(cert) == pin {
					roots.AddCert(cert)
					found = true
				}
			}
			if !found {
				return errors.New("the server is not of the invite's cluster")
			}
			_, err := state.PeerCertificates[0].Verify(x509.VerifyOptions{Roots: roots, Intermediates: links})
			return err
		},
	}
}
