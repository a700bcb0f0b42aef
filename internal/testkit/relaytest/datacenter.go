package relaytest

import (
	"encoding/json"
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"sync"
	"testing"
	"time"

	consulapi "github.com/hashicorp/consul/api"
)

// AgentToken is the only token that may read an agent's HTTP API.
const AgentToken = "token-of-the-relay"

// TokenOf returns the only token that may have a proxy's configuration.
func TokenOf(proxy string) string { return "token-of-" + proxy }

// ProxyID names the nth proxy, from 1, both in a catalog and among Proxies.
func ProxyID(n int) string { return fmt.Sprintf("proxy-%d", n) }

// Datacenter is what the Consul stand-ins of dc1 share: a catalog, tokens, and
// knowledge of each other's health. Set its fields before starting any.
type Datacenter struct {
	// Second is how long a second lasts for a server that drains streams.
	Second time.Duration
	// CapsOwnProxies has a server count the proxies of its own node against its
	// cap too, as the first releases of Consul 1.14 do.
	CapsOwnProxies bool

	t testing.TB
	// mu also guards the state of every agent.
	mu      sync.Mutex
	agents  []*Consul
	catalog catalog
	// changed is closed and replaced whenever a registration changes.
	changed chan struct{}
}

// catalog has the proxies, and with each its token.
type catalog map[string]registration

type registration struct {
	node            string
	broken, revoked bool
	// updates counts the changes to its configuration.
	updates int
}

// NewDatacenter returns one without agents or proxies.
func NewDatacenter(t testing.TB) *Datacenter {
	return &Datacenter{Second: time.Second, t: t, catalog: catalog{}, changed: make(chan struct{})}
}

func (d *Datacenter) change(f func()) {
	d.mu.Lock()
	defer d.mu.Unlock()
	f()
	close(d.changed)
	d.changed = make(chan struct{})
}

// Register puts the next n proxies into the catalog, on a node.
func (d *Datacenter) Register(node string, n int) {
	d.change(func() {
		for range n {
			d.catalog[ProxyID(len(d.catalog)+1)] = registration{node: node}
		}
	})
}

func (d *Datacenter) edit(proxy string, f func(*registration)) {
	d.change(func() {
		r := d.catalog[proxy]
		f(&r)
		d.catalog[proxy] = r
	})
}

// Update changes a proxy's listener.
func (d *Datacenter) Update(proxy string) { d.edit(proxy, func(r *registration) { r.updates++ }) }

// Break gives a proxy a configuration that no agent can render.
func (d *Datacenter) Break(proxy string) { d.edit(proxy, func(r *registration) { r.broken = true }) }

// Revoke deletes a proxy's token.
func (d *Datacenter) Revoke(proxy string) { d.edit(proxy, func(r *registration) { r.revoked = true }) }

// knows reports whether a token exists. No token at all is the anonymous one.
func (c catalog) knows(token string) bool {
	if token == "" || token == AgentToken {
		return true
	}
	var n int
	_, _ = fmt.Sscanf(token, TokenOf("proxy-%d"), &n) // any other token leaves 0, which no proxy has
	r, found := c[ProxyID(n)]
	return found && !r.revoked
}

// fairCap is an even share of the catalog's proxies and a tenth more, rounded up. The caller holds d.mu.
func (d *Datacenter) fairCap() int {
	healthy := 0
	for _, c := range d.agents {
		if c.isServer && c.alive {
			healthy++
		}
	}
	if healthy == 0 || len(d.catalog) == 0 {
		return Unlimited
	}
	return (11*len(d.catalog) + 10*healthy - 1) / (10 * healthy)
}

// drainPause is the time between two drained streams: 1 to 10 go in a second, more in a larger catalog.
func (d *Datacenter) drainPause() time.Duration {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.Second / time.Duration(min(max(len(d.catalog)/256-1, 1), 10))
}

// ServeAPI serves the part of the agent's HTTP API that a relay reads, and returns its URL.
func (c *Consul) ServeAPI() string {
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		c.dc.mu.Lock()
		defer c.dc.mu.Unlock()
		reply := json.NewEncoder(w).Encode // a caller that has gone needs no reply
		switch {
		case !c.alive:
			panic(http.ErrAbortHandler)
		case r.Header.Get("X-Consul-Token") != AgentToken:
			http.Error(w, "Permission denied", http.StatusForbidden)
		case r.URL.Path == "/v1/agent/self":
			_ = reply(c.self())
		case r.URL.Path == "/v1/agent/members":
			_ = reply(c.dc.members())
		case r.URL.Path == "/v1/agent/services":
			_ = reply(c.services())
		default:
			http.NotFound(w, r)
		}
	}))
	c.dc.t.Cleanup(server.Close)
	return server.URL
}

func (c *Consul) self() json.RawMessage {
	_, port, _ := net.SplitHostPort(c.Address)
	plain, secured := port, "-1"
	if c.tls != nil {
		plain, secured = secured, plain
	}
	return fmt.Appendf(nil, `{"Config": {"NodeName": %q, "Datacenter": "dc1", "Server": %t}, "DebugConfig": {"DNSDomain": "consul."},
		"xDS": {"Port": %s, "Ports": {"Plaintext": %s, "TLS": %s}}}`, c.Name, c.isServer, port, plain, secured)
}

func (d *Datacenter) members() (members []consulapi.AgentMember) {
	const alive, failed = 1, 4
	for _, c := range d.agents {
		host, port, _ := net.SplitHostPort(c.Address)
		m := consulapi.AgentMember{Name: c.Name, Addr: host, Status: failed, Tags: map[string]string{"role": "node", "dc": "dc1"}}
		if c.alive {
			m.Status = alive
		}
		if c.isServer && c.tls != nil {
			m.Tags["role"], m.Tags["grpc_tls_port"] = "consul", port
		} else if c.isServer {
			m.Tags["role"], m.Tags["grpc_port"] = "consul", port
		}
		members = append(members, m)
	}
	return members
}

func (c *Consul) services() map[string]consulapi.AgentService {
	services := map[string]consulapi.AgentService{"app": {ID: "app"}}
	for id, r := range c.dc.catalog {
		if r.node == c.Name {
			services[id] = consulapi.AgentService{ID: id, Kind: consulapi.ServiceKindConnectProxy}
		}
	}
	return services
}
