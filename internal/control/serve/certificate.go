package serve

import (
	"context"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/wait"
)

const renewCertificate = "renew it, as with berth tls init; the server notices the new files"

// certificateExpires returns the zero time for a server without TLS.
func (cfg Config) certificateExpires() time.Time {
	if cfg.CertificateExpires == nil {
		return time.Time{}
	}
	return cfg.CertificateExpires()
}

// checkCertificate returns an error once callers can no longer trust the server.
func (cfg Config) checkCertificate() error {
	if end := cfg.certificateExpires(); !end.IsZero() && time.Now().After(end) {
		return api.Errorf(api.CodeUnavailable, "this server's certificate expired at %s; %s", end.UTC().Format(time.RFC3339), renewCertificate)
	}
	return nil
}

// notReady says why /readyz must fail though the state is current, or is nil.
func (cfg Config) notReady() error {
	if err := cfg.checkCertificate(); err != nil || cfg.Starting == nil {
		return err
	}
	return cfg.Starting()
}

// watchCertificate logs, every hour and at its end, that the certificate needs renewing.
func (cfg Config) watchCertificate(ctx context.Context) error {
	for {
		end, pause := cfg.CertificateExpires(), time.Hour
		if err := cfg.checkCertificate(); err != nil {
			cfg.Log.Error("no caller can connect", "error", err)
		} else if left := time.Until(end); left < api.CertificateNotice {
			cfg.Log.Warn("the certificate expires soon; "+renewCertificate, "expires", end)
			pause = min(pause, left+time.Second)
		}
		if !wait.For(ctx, pause) {
			return nil
		}
	}
}
