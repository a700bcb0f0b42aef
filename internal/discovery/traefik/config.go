// Package traefik renders claims and their labels for Traefik's HTTP provider.
package traefik

import "maps"

// Config is Traefik's dynamic configuration. Traefik rejects a whole update
// for an unknown field or an empty object, so every part is left out when
// empty. Only "tls" and "cookie" may be empty objects.
type Config struct {
	HTTP Section `json:"http,omitzero"`
	TCP  Section `json:"tcp,omitzero"`
	UDP  Section `json:"udp,omitzero"`
}

// Section holds the routes of one protocol. Its maps are nil when empty.
type Section struct {
	Routers     map[string]Router     `json:"routers,omitempty"`
	Services    map[string]Service    `json:"services,omitempty"`
	Middlewares map[string]Middleware `json:"middlewares,omitempty"`
}

// Router sends the connections or requests that match to a service.
type Router struct {
	Rule        string   `json:"rule,omitempty"`
	RuleSyntax  string   `json:"ruleSyntax,omitempty"`
	EntryPoints []string `json:"entryPoints,omitempty"`
	Priority    int      `json:"priority,omitzero"`
	Middlewares []string `json:"middlewares,omitempty"`
	Service     string   `json:"service"`
	TLS         *TLS     `json:"tls,omitzero"`
}

// TLS makes a router take TLS connections only.
type TLS struct {
	Passthrough  bool     `json:"passthrough,omitzero"`
	Options      string   `json:"options,omitempty"`
	CertResolver string   `json:"certResolver,omitempty"`
	Domains      []Domain `json:"domains,omitempty"`
}

// Domain names a certificate that a resolver should get.
type Domain struct {
	Main string   `json:"main,omitempty"`
	SANs []string `json:"sans,omitempty"`
}

// Service is a set of backends.
type Service struct {
	LoadBalancer LoadBalancer `json:"loadBalancer"`
}

// LoadBalancer always has at least one server.
type LoadBalancer struct {
	Servers          []Server      `json:"servers"`
	Sticky           *Sticky       `json:"sticky,omitzero"`
	PassHostHeader   *bool         `json:"passHostHeader,omitzero"`
	ServersTransport string        `json:"serversTransport,omitempty"`
	HealthCheck      HealthCheck   `json:"healthCheck,omitzero"`
	ProxyProtocol    ProxyProtocol `json:"proxyProtocol,omitzero"`
}

// Server has a URL for HTTP, and else an address.
type Server struct {
	URL     string `json:"url,omitempty"`
	Address string `json:"address,omitempty"`
	Weight  *int   `json:"weight,omitzero"`
}

// Sticky keeps a client on one server.
type Sticky struct {
	Cookie Cookie `json:"cookie"`
}

// Cookie is how a sticky client is recognised.
type Cookie struct {
	Name     string `json:"name,omitempty"`
	Secure   bool   `json:"secure,omitzero"`
	HTTPOnly bool   `json:"httpOnly,omitzero"`
	SameSite string `json:"sameSite,omitempty"`
	MaxAge   int    `json:"maxAge,omitzero"`
}

// HealthCheck is Traefik's own check of the servers.
type HealthCheck struct {
	Path     string `json:"path,omitempty"`
	Hostname string `json:"hostname,omitempty"`
	Interval string `json:"interval,omitempty"`
	Timeout  string `json:"timeout,omitempty"`
}

// ProxyProtocol tells a TCP server who the client is.
type ProxyProtocol struct {
	Version int `json:"version"`
}

// Middleware is one of the rewrites that a Traefik 1 rule can hold.
type Middleware struct {
	StripPrefix *StripPrefix `json:"stripPrefix,omitzero"`
	AddPrefix   *AddPrefix   `json:"addPrefix,omitzero"`
	ReplacePath *ReplacePath `json:"replacePath,omitzero"`
}

// StripPrefix removes the first of these from a request's path.
type StripPrefix struct {
	Prefixes []string `json:"prefixes"`
}

// AddPrefix puts this before a request's path.
type AddPrefix struct {
	Prefix string `json:"prefix"`
}

// ReplacePath replaces a request's path.
type ReplacePath struct {
	Path string `json:"path"`
}

// kind is the part of the configuration that a label is for.
type kind string

const (
	kindHTTP kind = "http"
	kindTCP  kind = "tcp"
	kindUDP  kind = "udp"
)

func (c *Config) section(k kind) *Section {
	switch k {
	case kindTCP:
		return &c.TCP
	case kindUDP:
		return &c.UDP
	}
	return &c.HTTP
}

func (c *Config) merge(more *Config) {
	for _, k := range []kind{kindHTTP, kindTCP, kindUDP} {
		to, from := c.section(k), more.section(k)
		copyInto(&to.Routers, from.Routers)
		copyInto(&to.Services, from.Services)
		copyInto(&to.Middlewares, from.Middlewares)
	}
}

func (c *Config) empty() bool { return len(c.HTTP.Routers)+len(c.TCP.Routers)+len(c.UDP.Routers) == 0 }

func copyInto[T any](to *map[string]T, from map[string]T) {
	if *to == nil && len(from) > 0 {
		*to = map[string]T{}
	}
	maps.Copy(*to, from)
}
