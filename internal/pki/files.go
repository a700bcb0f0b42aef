package pki

import (
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"time"

	"github.com/berth/berth/internal/disk"
)

// LoadPool reads a file of CA certificates.
func LoadPool(file string) (*x509.CertPool, error) {
	data, err := os.ReadFile(file)
	if err != nil {
		return nil, fmt.Errorf("reading the CA: %w", err)
	}
	return ParsePool(file, data)
}

// ParsePool reads CA certificates in PEM. The file's name is for errors.
func ParsePool(file string, data []byte) (*x509.CertPool, error) {
	pool := x509.NewCertPool()
	if !pool.AppendCertsFromPEM(data) {
		return nil, fmt.Errorf("%s holds no PEM certificate", file)
	}
	return pool, nil
}

// FirstCertificate reads the first certificate in PEM data. The name is for errors.
func FirstCertificate(name string, data []byte) (*x509.Certificate, error) {
	block, _ := pem.Decode(data)
	if block == nil {
		return nil, fmt.Errorf("%s holds no PEM certificate", name)
	}
	cert, err := x509.ParseCertificate(block.Bytes)
	if err != nil {
		return nil, fmt.Errorf("reading %s: %w", name, err)
	}
	return cert, nil
}

// ReadHosts returns the names and addresses for which the first certificate in a file is valid.
func ReadHosts(file string) ([]string, error) {
	data, err := os.ReadFile(file)
	if err != nil {
		return nil, err
	}
	cert, err := FirstCertificate(file, data)
	if err != nil {
		return nil, err
	}
	hosts := cert.DNSNames
	for _, address := range cert.IPAddresses {
		hosts = append(hosts, address.String())
	}
	return hosts, nil
}

// Client gives the TLS configuration for a new connection. It gives the same until a file changes.
type Client func() *tls.Config

// FollowClient returns a Client that follows its files. Without a CA file it trusts the system's CAs.
func FollowClient(caFile, certFile, keyFile string, log *slog.Logger) (Client, error) {
	base := &tls.Config{MinVersion: tls.VersionTLS12}
	if certFile != "" || keyFile != "" {
		own, err := LoadFiles(certFile, keyFile, log)
		if err != nil {
			return nil, err
		}
		base.GetClientCertificate = func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return own(), nil }
	}
	if caFile == "" {
		return func() *tls.Config { return base }, nil
	}
	current, err := disk.Follow(log, func(contents [][]byte) (cfg *tls.Config, err error) {
		cfg = base.Clone()
		cfg.RootCAs, err = ParsePool(caFile, contents[0])
		return cfg, err
	}, caFile)
	if err != nil {
		return nil, fmt.Errorf("reading the CA: %w", err)
	}
	return current, nil
}

// ClientConfig is FollowClient for a CA that is read once.
func ClientConfig(caFile, certFile, keyFile string, log *slog.Logger) (*tls.Config, error) {
	current, err := FollowClient(caFile, certFile, keyFile, log)
	if err != nil {
		return nil, err
	}
	return current(), nil
}

// Certificate gives the newest usable certificate of a server.
type Certificate func() *tls.Certificate

// LoadFiles reads a certificate and its key, and notices when they are replaced.
func LoadFiles(certFile, keyFile string, log *slog.Logger) (Certificate, error) {
	if certFile == "" || keyFile == "" {
		return nil, errors.New("a certificate needs both its file and its key's")
	}
	current, err := disk.Follow(log, func(contents [][]byte) (*tls.Certificate, error) {
		loaded, err := tls.X509KeyPair(contents[0], contents[1])
		if err != nil {
			return nil, fmt.Errorf("%s and %s: %w", certFile, keyFile, err)
		}
		return &loaded, nil
	}, certFile, keyFile)
	if err != nil {
		return nil, fmt.Errorf("reading the certificate: %w", err)
	}
	return current, nil
}

// Expires returns when the current certificate ends. Its issuers do not count,
// since a caller may trust it through others than those in the file.
func (c Certificate) Expires() time.Time { return c().Leaf.NotAfter }

// ServerConfig returns the TLS configuration of a server with this certificate.
func (c Certificate) ServerConfig() *tls.Config {
	return &tls.Config{
		MinVersion:     tls.VersionTLS12,
		GetCertificate: func(*tls.ClientHelloInfo) (*tls.Certificate, error) { return c(), nil },
	}
}

// TrustOnlyItself returns the TLS configuration of a client whose servers have this very key, under any name.
func (c Certificate) TrustOnlyItself() *tls.Config {
	return &tls.Config{
		MinVersion:         tls.VersionTLS12,
		InsecureSkipVerify: true, // VerifyConnection does it
		VerifyConnection: func(state tls.ConnectionState) error {
			if Pin(state.PeerCertificates[0]) != Pin(c().Leaf) {
				return errors.New("it has another certificate than this server")
			}
			return nil
		},
	}
}
