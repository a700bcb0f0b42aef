package adapter

import (
	"context"
	"crypto/hmac"
	"crypto/tls"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/webhook/admission"

	"github.com/berth/berth/internal/pki"
	"github.com/berth/berth/internal/wait"
)

// caLifetime is long because only the API server trusts this CA, and only for the webhooks.
const caLifetime = 20 * 365 * 24 * time.Hour

// authority returns the CA that the replicas share through a Secret.
func (a *Adapter) authority(ctx context.Context) (*pki.CA, error) {
	const certKey, keyKey = "ca.crt", "ca.key"
	var ca *pki.CA
	secret := &corev1.Secret{ObjectMeta: metav1.ObjectMeta{Namespace: a.namespace, Name: ownName}}
	err := a.ensure(ctx, secret, func() (err error) {
		if len(secret.Data[certKey]) > 0 {
			ca, err = pki.ParseCA(pki.Pair{Cert: secret.Data[certKey], Key: secret.Data[keyKey]})
		} else if ca, err = pki.NewCA("Berth webhook CA", time.Now(), caLifetime, nil); err == nil {
			secret.Data = map[string][]byte{certKey: ca.Cert, keyKey: ca.Key}
		}
		return err
	})
	if err != nil {
		return nil, fmt.Errorf("the webhooks' CA in Secret %s/%s: %w", a.namespace, ownName, err)
	}
	return ca, nil
}

// certificate issues this replica's own, whose key never leaves its memory.
func (a *Adapter) certificate(ca *pki.CA) (tls.Certificate, error) {
	host := ownName + "." + a.namespace + ".svc"
	if a.webhookURL != nil {
		host = a.webhookURL.Hostname()
	}
	pair, err := ca.IssueServer([]string{host}, time.Now(), caLifetime)
	if err != nil {
		return tls.Certificate{}, err
	}
	return tls.X509KeyPair(pair.Cert, pair.Key)
}

// webhookServer runs on every replica, once the caches are filled. It is ready
// without Berth, since Pods that ask for no port must be bound in an outage too.
type webhookServer struct {
	*Adapter
	listener net.Listener
	ca       *pki.CA
}

// NeedLeaderElection implements manager.LeaderElectionRunnable.
func (webhookServer) NeedLeaderElection() bool { return false }

// Start implements manager.Runnable.
func (s webhookServer) Start(ctx context.Context) error {
	certificate, err := s.certificate(s.ca)
	if err != nil {
		return err
	}
	// Where Berth is up, no request should find the mirror empty.
	select {
	case <-s.mirror.ready:
	case <-time.After(2 * time.Second):
	}
	if err := s.register(ctx, s.ca); err != nil {
		return err
	}
	server := &http.Server{
		Handler: s.routes(), ReadTimeout: 2 * webhookTimeoutSeconds * time.Second, IdleTimeout: 2 * time.Minute,
		TLSConfig: &tls.Config{MinVersion: tls.VersionTLS12, Certificates: []tls.Certificate{certificate}},
		ErrorLog:  slog.NewLogLogger(s.log.Handler(), slog.LevelDebug),
	}
	failed := make(chan error, 1)
	go func() { failed <- server.ServeTLS(s.listener, "", "") }()
	s.log.Info("ready", "webhooks", s.listener.Addr().String())
	select {
	case err := <-failed:
		return err
	case <-ctx.Done():
		finishing, cancel := context.WithTimeout(context.WithoutCancel(ctx), webhookTimeoutSeconds*time.Second)
		defer cancel()
		return server.Shutdown(finishing)
	}
}

func (s webhookServer) routes() http.Handler {
	mux := http.NewServeMux()
	mux.HandleFunc("GET /readyz", func(w http.ResponseWriter, _ *http.Request) { fmt.Fprintln(w, "ok") })
	for _, h := range s.hooks() {
		key, webhook := []byte(h.key(s.ca)), &admission.Webhook{Handler: h.handle}
		mux.HandleFunc("POST /"+h.name+"/{key}", func(w http.ResponseWriter, r *http.Request) {
			if !hmac.Equal([]byte(r.PathValue("key")), key) {
				http.NotFound(w, r)
				return
			}
			webhook.ServeHTTP(w, r)
		})
	}
	return mux
}

// keepRegistered has the leader undo changes to the webhook configurations,
// such as a deployment tool's that puts the chart's empty ones back.
func (s webhookServer) keepRegistered(ctx context.Context) error {
	for wait.For(ctx, 10*time.Second) {
		if err := s.register(ctx, s.ca); err != nil && ctx.Err() == nil {
			s.log.Error("cannot keep the webhooks registered", "error", err)
		}
	}
	return nil
}
