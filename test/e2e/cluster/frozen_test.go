//go:build e2e && linux

package cluster_test

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/client"
	"github.com/berth/berth/internal/testkit/lab"
)

// warm returns clients that each have an open connection to a server, so that
// their next request goes straight into its socket buffer.
func (c *cluster) warm(count int, cfg client.Config, m *machine) (clients []*client.Client) {
	for range count {
		berth := c.client(cfg, m)
		_, err := berth.Info(c.t.Context())
		must(c.t, err)
		clients = append(clients, berth)
	}
	return clients
}

// writeGhost makes one of several kinds of change.
func writeGhost(ctx context.Context, berth *client.Client, i int) (err error) {
	name := fmt.Sprint("ghost", i)
	switch i % 4 {
	case 0:
		_, err = berth.Apply(ctx, api.Apply{Ranges: []api.Range{{Name: name, Ports: api.Spans{{First: api.HostPort(i + 1), Last: api.HostPort(i + 1)}}}}})
	case 1:
		_, err = berth.CreateToken(ctx, api.Token{Name: name, Role: api.RoleAdmin})
	default:
		_, err = berth.PutClaim(ctx, claim(name))
	}
	return err
}

// expectNoGhosts waits until a thawed server has dealt with every request that
// it was holding, and checks that none has landed.
func (c *cluster) expectNoGhosts(m *machine, requests int) {
	t := c.t
	lab.Eventually(t, "the server has refused them", func() error {
		metrics, err := c.clients.Output("curl", "-sS", "--cacert", c.file("ca.pem"), "-H", "Authorization: Bearer "+adminSecret, urls([]*machine{m}, "4780")[0]+"/metrics")
		berth := c.client(client.Config{}, m)
		claims, claimsErr := berth.Claims(t.Context(), api.ClaimFilter{})
		ranges, rangesErr := berth.Ranges(t.Context())
		tokens, tokensErr := berth.Tokens(t.Context())
		if landed := fmt.Sprint(claims, ranges, tokens); strings.Contains(landed, "ghost") {
			t.Fatalf("the store has %s", landed)
		}
		var refused int
		_, counter, _ := strings.Cut(metrics, `berth_refusals_total{code="unavailable"} `)
		if _, scanErr := fmt.Sscan(counter, &refused); scanErr != nil || refused < requests {
			err = errors.Join(err, fmt.Errorf("it has refused %d", refused))
		}
		return errors.Join(err, claimsErr, rangesErr, tokensErr)
	})
}

func TestAThawedServerDropsTheRequestsThatWereGivenUp(t *testing.T) {
	const requests = 60
	c := newCluster(t, etcdVersions(t)["3.4"], 1, 1)
	m := c.servers[0]
	prepare(t, c.client(client.Config{}, m))
	callers := c.warm(requests, client.Config{}, m)
	m.process.Signal(syscall.SIGSTOP)
	c.awaitStopped(m)
	var waiting sync.WaitGroup
	for i, berth := range callers {
		waiting.Go(func() {
			ctx, cancel := context.WithTimeout(t.Context(), 300*time.Millisecond)
			defer cancel()
			if err := writeGhost(ctx, berth, i); api.CodeOf(err) != api.CodeOutcomeUnknown {
				t.Errorf("a frozen server gave %v", err)
			}
		})
	}
	waiting.Wait()
	m.process.Signal(syscall.SIGCONT)
	c.expectNoGhosts(m, requests)
}

// keepsOpen is like a proxy that does not pass on that a caller has gone.
type keepsOpen struct{ http.RoundTripper }

func (k keepsOpen) RoundTrip(req *http.Request) (*http.Response, error) {
	if req.Method == http.MethodGet {
		return k.RoundTripper.RoundTrip(req)
	}
	go func() {
		if resp, err := k.RoundTripper.RoundTrip(req.WithContext(context.Background())); err == nil {
			_ = resp.Body.Close()
		}
	}()
	<-req.Context().Done()
	return nil, req.Context().Err()
}

func TestAThawedServerDropsOldRequestsWhoseConnectionsStayOpen(t *testing.T) {
	const requests = 8
	c := newCluster(t, etcdVersions(t)["3.4"], 1, 1)
	m := c.servers[0]
	prepare(t, c.client(client.Config{}, m))
	var callers []*client.Client
	for range requests {
		berth, err := client.New(client.Config{Servers: urls(c.servers, "4780"), Token: adminSecret, Transport: keepsOpen{c.transport()}, Timeout: 2 * time.Second, RetryFor: -1})
		must(t, err)
		_, err = berth.Info(t.Context())
		must(t, err)
		callers = append(callers, berth)
	}
	m.process.Signal(syscall.SIGSTOP)
	c.awaitStopped(m)
	var waiting sync.WaitGroup
	for i, berth := range callers {
		waiting.Go(func() { _ = writeGhost(t.Context(), berth, i) }) // what counts is whether it lands
	}
	waiting.Wait()
	m.process.Signal(syscall.SIGCONT)
	c.expectNoGhosts(m, requests)
}

func (c *cluster) awaitStopped(m *machine) {
	berth := c.client(client.Config{Timeout: 100 * time.Millisecond, RetryFor: -1}, m)
	lab.Eventually(c.t, m.Name+" stands still", func() error {
		if _, err := berth.Info(c.t.Context()); err == nil {
			return errors.New("it answers")
		}
		return nil
	})
}

func TestAShortTTLIsRenewedPastAFrozenServer(t *testing.T) {
	const ttl = 3 * time.Second
	c := newCluster(t, etcdVersions(t)["3.4"], 1, 2)
	berth := c.client(client.Config{}, c.servers[1])
	prepare(t, berth)
	run := append([]string{"run", "--unguarded", "--node", "n1", "--name", "job", "--ttl", ttl.String(), "--port", "p"}, c.connectFlags(c.file("admin.token"))...)
	c.clients.Start(c.berth, append(run, "--", "sleep", "999")...).Await("claimed")
	c.servers[0].process.Signal(syscall.SIGSTOP)
	first, err := berth.Claim(t.Context(), "job")
	must(t, err)
	lab.Eventually(t, "it has been renewed for twice its ttl", func() error {
		now, err := berth.Claim(t.Context(), "job")
		if err != nil || now.UID != first.UID {
			t.Fatalf("the claim ran out: %+v, %v", now, err)
		}
		if now.Expires.Sub(first.Expires) < 2*ttl {
			return fmt.Errorf("it expires at %s", now.Expires)
		}
		return nil
	})
}
