package cluster

import (
	"context"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"strings"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/client"
	"github.com/berth/berth/internal/control/store"
	"github.com/berth/berth/internal/membership"
	"github.com/berth/berth/internal/pki"
	"github.com/berth/berth/internal/wait"
)

// Peers are servers that are listed in advance, as the chart's Pods are. They share
// the admin's token and a certificate, so each can invite itself at another's API.
type Peers struct {
	// Hosts are their host names. Only the first ever begins the cluster.
	Hosts []string
	// Self is this server's, among those.
	Self string
	// Listen is the address of this server's API. The others have the same port.
	Listen      string
	Certificate pki.Certificate
	AdminSecret func() string
}

// PeerName returns the name of the server at a host: the first label.
func PeerName(host string) string {
	name, _, _ := strings.Cut(host, ".")
	return name
}

// Gather makes the host one of the peers' servers, and waits as long as that takes.
// A list of one begins no cluster, but takes the others out of one that there is.
func (m *Member) Gather(ctx context.Context, p Peers) error {
	if record := m.Host.Record(); m.IsServer() || len(p.Hosts) == 1 && !m.Host.Joined() {
		m.alone = len(p.Hosts) == 1 && m.IsServer() && !record.IsOnlyServer() && !record.Joining && store.HasData(m.Dir)
		return nil
	}
	stop, err := p.answerMeanwhile(m.Log)
	if err != nil {
		return err
	}
	defer stop()
	for told := time.Now(); ; {
		err := m.meet(ctx, p)
		if err == nil {
			return nil
		}
		if time.Since(told) > 10*time.Second {
			told = time.Now()
			m.Log.Warn("waiting for the other servers", "reason", err)
		}
		if !wait.For(ctx, 500*time.Millisecond) {
			return ctx.Err()
		}
	}
}

// meet joins the peers' cluster, or begins it. The first server may have lost its
// disk, and a second cluster would be worse than a wait. So every other must say that it is in none.
func (m *Member) meet(ctx context.Context, p Peers) error {
	name, seat := PeerName(p.Self), api.ServerAddress{Host: p.Self, Port: DefaultPort}
	if m.Host.Joined() { // it was removed, and the others may have begun anew since
		if err := m.Host.Update(func(r *membership.Record) { *r = membership.Record{} }); err != nil {
			return err
		}
	}
	var unheard []error
	for _, host := range p.Hosts {
		if host == p.Self {
			continue
		}
		switch invite, err := p.invite(ctx, host); {
		case err == nil:
			return m.Join(ctx, invite, name, seat)
		case api.CodeOf(err) != api.CodeNotFound:
			unheard = append(unheard, fmt.Errorf("%s: %w", PeerName(host), err))
		}
	}
	switch {
	case p.Self != p.Hosts[0]:
		return errors.Join(append(unheard, fmt.Errorf("%s has not begun the cluster", PeerName(p.Hosts[0])))...)
	case len(unheard) > 0:
		return errors.Join(unheard...)
	}
	return m.Found(ctx, name, seat)
}

// invite fails with api.CodeNotFound if the peer is in no cluster.
func (p Peers) invite(ctx context.Context, host string) (membership.Invite, error) {
	_, port, _ := net.SplitHostPort(p.Listen) // it is being listened on
	berth, err := client.New(client.Config{
		Servers: []string{"https://" + net.JoinHostPort(host, port)}, Token: p.AdminSecret(), TLS: p.Certificate.TrustOnlyItself(), RetryFor: -1, Timeout: askAfter,
	})
	if err != nil {
		return membership.Invite{}, err
	}
	defer berth.Close()
	return membership.NewInvite(ctx, berth, membership.InviteToken(api.Duration(time.Minute), true, PeerName(p.Self)))
}

// answerMeanwhile stands in for the API until stop. It is alive, is not ready, and is in no cluster.
func (p Peers) answerMeanwhile(log *slog.Logger) (stop func(), err error) {
	listener, err := tls.Listen("tcp", p.Listen, p.Certificate.ServerConfig())
	if err != nil {
		return nil, err
	}
	refuse := func(code api.Code) http.HandlerFunc {
		return func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Content-Type", "application/problem+json")
			w.WriteHeader(code.Status())
			_ = json.NewEncoder(w).Encode(api.Errorf(code, "this server has not found its peers yet; its log says why")) // the caller may have gone
		}
	}
	routes := http.NewServeMux()
	routes.HandleFunc("/healthz", func(http.ResponseWriter, *http.Request) {})
	routes.Handle("/v1/cluster", refuse(api.CodeNotFound))
	routes.Handle("/", refuse(api.CodeUnavailable))
	server := &http.Server{Handler: routes, ReadHeaderTimeout: askAfter, ErrorLog: slog.NewLogLogger(log.Handler(), slog.LevelDebug)}
	go func() { _ = server.Serve(listener) }() // until stop
	return func() { _, _ = listener.Close(), server.Close() }, nil
}
