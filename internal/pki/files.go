package pki

import (
	"bytes"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"sync"
	"time"
)

// LoadPool reads a file of CA certificates.
func LoadPool(file string) (*x509.CertPool, error) {
	data, err := os.ReadFile(file)
	if err != nil {
		return nil, fmt.Errorf("reading the CA: %w", err)
	}
	pool := x509.NewCertPool()
	if !pool.AppendCertsFromPEM(data) {
		return nil, fmt.Errorf("%s holds no PEM certificate", file)
	}
	return pool, nil
}

// ReadHosts returns the names and addresses for which the first certificate in a file is valid.
func ReadHosts(file string) ([]string, error) {
	data, err := os.ReadFile(file)
	if err != nil {
		return nil, err
	}
	block, _ := pem.Decode(data)
	if block == nil {
		return nil, fmt.Errorf("%s holds no PEM certificate", file)
	}
	cert, err := x509.ParseCertificate(block.Bytes)
	if err != nil {
		return nil, fmt.Errorf("reading %s: %w", file, err)
	}
	hosts := cert.DNSNames
	for _, address := range cert.IPAddresses {
		hosts = append(hosts, address.String())
	}
	return hosts, nil
}

// ClientConfig returns the TLS configuration of a client. Without a CA file it
// trusts the system's CAs. Its own certificate, if it has one, is reloaded.
func ClientConfig(caFile, certFile, keyFile string, log *slog.Logger) (cfg *tls.Config, err error) {
	cfg = &tls.Config{MinVersion: tls.VersionTLS12}
	if caFile != "" {
		if cfg.RootCAs, err = LoadPool(caFile); err != nil {
			return nil, err
		}
	}
	if certFile != "" || keyFile != "" {
		files, err := LoadFiles(certFile, keyFile, log)
		if err != nil {
			return nil, err
		}
		cfg.GetClientCertificate = func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return files.Certificate(), nil }
	}
	return cfg, nil
}

// Files is a certificate and key on disk. It notices when they are replaced.
type Files struct {
	certFile, keyFile string
	log               *slog.Logger

	mu      sync.Mutex
	checked time.Time
	seen    Pair // the files' content at the last check, usable or not
	current *tls.Certificate
}

// LoadFiles reads a certificate and its key.
func LoadFiles(certFile, keyFile string, log *slog.Logger) (*Files, error) {
	if certFile == "" || keyFile == "" {
		return nil, errors.New("a certificate needs both its file and its key's")
	}
	f := &Files{certFile: certFile, keyFile: keyFile, log: log}
	if _, err := f.reload(); err != nil {
		return nil, err
	}
	return f, nil
}

func (f *Files) reload() (changed bool, err error) {
	f.checked = time.Now()
	cert, certErr := os.ReadFile(f.certFile)
	key, keyErr := os.ReadFile(f.keyFile)
	if f.current != nil && bytes.Equal(cert, f.seen.Cert) && bytes.Equal(key, f.seen.Key) {
		return false, nil
	}
	f.seen = Pair{cert, key}
	if err := errors.Join(certErr, keyErr); err != nil {
		return false, fmt.Errorf("reading the certificate: %w", err)
	}
	loaded, err := tls.X509KeyPair(cert, key)
	if err != nil {
		return false, fmt.Errorf("reading %s and %s: %w", f.certFile, f.keyFile, err)
	}
	f.current = &loaded
	return true, nil
}

// Certificate returns the newest usable pair. It looks at the files at most
// once a second, and keeps the old pair while they are broken or half written.
func (f *Files) Certificate() *tls.Certificate {
	f.mu.Lock()
	defer f.mu.Unlock()
	if time.Since(f.checked) >= time.Second {
		if changed, err := f.reload(); err != nil {
			f.log.Warn("keeping the old certificate", "error", err)
		} else if changed {
			f.log.Info("loaded a new certificate", "file", f.certFile, "expires", f.current.Leaf.NotAfter)
		}
	}
	return f.current
}

// Expires returns when the current certificate ends. Its issuers do not count,
// since a caller may trust it through others than those in the file.
func (f *Files) Expires() time.Time { return f.Certificate().Leaf.NotAfter }

// ServerConfig returns the TLS configuration of a server with this certificate.
func (f *Files) ServerConfig() *tls.Config {
	return &tls.Config{
		MinVersion:     tls.VersionTLS12,
		GetCertificate: func(*tls.ClientHelloInfo) (*tls.Certificate, error) { return f.Certificate(), nil },
	}
}
