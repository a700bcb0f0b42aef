// Package pki makes certificates, and loads them from files that may change.
package pki

import (
	"crypto"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"errors"
	"fmt"
	"net"
	"time"
)

// ClockSkew is how far back a certificate's validity starts, for hosts whose
// clocks are behind.
const ClockSkew = 5 * time.Minute

// Pair is a certificate and its private key, in PEM.
type Pair struct{ Cert, Key []byte }

// CA signs certificates.
type CA struct {
	Pair
	cert *x509.Certificate
	key  crypto.Signer
}

// NewKey makes the kind of key that all of Berth's certificates have.
func NewKey() (*ecdsa.PrivateKey, error) { return ecdsa.GenerateKey(elliptic.P256(), rand.Reader) }

// NewCA makes a self-signed CA. Edit, unless nil, may add to its certificate.
func NewCA(name string, now time.Time, lifetime time.Duration, edit func(*x509.Certificate)) (*CA, error) {
	key, err := NewKey()
	if err != nil {
		return nil, err
	}
	template := &x509.Certificate{
		Subject: pkix.Name{CommonName: name}, NotBefore: now.Add(-ClockSkew), NotAfter: now.Add(lifetime),
		IsCA: true, BasicConstraintsValid: true, MaxPathLenZero: true, KeyUsage: x509.KeyUsageCertSign | x509.KeyUsageCRLSign,
	}
	if edit != nil {
		edit(template)
	}
	cert, err := (&CA{cert: template, key: key}).Sign(template, key.Public())
	if err != nil {
		return nil, err
	}
	keyPEM, err := EncodeKey(key)
	if err != nil {
		return nil, err
	}
	return ParseCA(Pair{cert, keyPEM})
}

// ParseCA reads a CA's certificate and key.
func ParseCA(p Pair) (*CA, error) {
	loaded, err := tls.X509KeyPair(p.Cert, p.Key)
	if err != nil {
		return nil, fmt.Errorf("reading the CA: %w", err)
	}
	key, ok := loaded.PrivateKey.(crypto.Signer)
	if !ok || !loaded.Leaf.IsCA {
		return nil, errors.New("reading the CA: the certificate is not a CA's")
	}
	return &CA{Pair: p, cert: loaded.Leaf, key: key}, nil
}

// Sign issues a certificate for a public key, in PEM.
func (ca *CA) Sign(template *x509.Certificate, public crypto.PublicKey) ([]byte, error) {
	der, err := x509.CreateCertificate(rand.Reader, template, ca.cert, public, ca.key)
	if err != nil {
		return nil, fmt.Errorf("signing a certificate: %w", err)
	}
	return pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der}), nil
}

// IssueServer makes a key and a certificate for host names and addresses. It
// also serves as a client's certificate, as etcd members need.
func (ca *CA) IssueServer(hosts []string, now time.Time, lifetime time.Duration) (Pair, error) {
	if len(hosts) == 0 {
		return Pair{}, errors.New("a server certificate needs a host name or address")
	}
	template := &x509.Certificate{
		Subject: pkix.Name{CommonName: hosts[0]}, NotBefore: now.Add(-ClockSkew), NotAfter: now.Add(lifetime),
		KeyUsage: x509.KeyUsageDigitalSignature, ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth, x509.ExtKeyUsageClientAuth},
	}
	for _, host := range hosts {
		if ip := net.ParseIP(host); ip != nil {
			template.IPAddresses = append(template.IPAddresses, ip)
		} else {
			template.DNSNames = append(template.DNSNames, host)
		}
	}
	key, err := NewKey()
	if err != nil {
		return Pair{}, err
	}
	var p Pair
	if p.Cert, err = ca.Sign(template, key.Public()); err != nil {
		return Pair{}, err
	}
	p.Key, err = EncodeKey(key)
	return p, err
}

// EncodeKey writes a private key in PEM.
func EncodeKey(key crypto.Signer) ([]byte, error) {
	der, err := x509.MarshalPKCS8PrivateKey(key)
	if err != nil {
		return nil, err
	}
	return pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: der}), nil
}
