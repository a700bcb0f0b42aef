// Package sidecar is the mesh's built-in layer-4 proxy. It reads the same xDS
// resources that an Envoy would get, and can set an Envoy up in its own place.
package sidecar

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"sync"
	"time"

	"github.com/berth/berth/internal/discovery/xds"
	"github.com/berth/berth/internal/mesh/identity"
)

// configureWithin is how long a sidecar waits for its first configuration.
const configureWithin = 30 * time.Second

// Config says which sidecar to be, and where its certificates and configuration come from.
type Config struct {
	xds.Sidecar
	Issue identity.Issuer
	// Dial connects to an xDS server or relay that speaks plain text. Token is sent to it.
	Dial  func(context.Context) (net.Conn, error)
	Token func() string
	// Drain is how long open connections get at the stop. Zero means 5 seconds.
	Drain time.Duration
	Log   *slog.Logger
}

// Start runs the built-in proxy, and returns once that has its certificate and
// configuration and is listening. Ctx bounds only that wait. From then on the
// proxy needs no server to keep working.
func Start(ctx context.Context, cfg Config) (stop func(), err error) {
	keeper, err := identity.Obtain(ctx, cfg.Issue, cfg.Service)
	if err != nil {
		return nil, err
	}
	p := newProxy(keeper, cfg.Log)
	f, err := newFollower(cfg, p)
	if err != nil {
		return nil, err
	}
	running, cancel := context.WithCancel(context.WithoutCancel(ctx))
	var tasks sync.WaitGroup
	tasks.Go(func() { keeper.Renew(running, cfg.Log, nil) })
	tasks.Go(func() { f.run(running) })
	stop = sync.OnceFunc(func() {
		cancel()
		tasks.Wait()
		p.drain(cmp.Or(cfg.Drain, 5*time.Second))
	})
	select {
	case err = <-f.started:
	case <-ctx.Done():
		err = ctx.Err()
	case <-time.After(configureWithin):
		stop()
		err = fmt.Errorf("no configuration came within %s: %w", configureWithin, cmp.Or(f.problem, errors.New("no xDS server answered")))
	}
	if err != nil {
		stop()
		return nil, fmt.Errorf("starting the sidecar: %w", err)
	}
	return stop, nil
}
