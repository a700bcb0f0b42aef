package xds

import (
	"fmt"
	"net/netip"
	"strings"

	"github.com/berth/berth/api"
)

// The keys of a client's node metadata that the server reads.
const (
	// tokenKey holds the token of a client that cannot send headers of its own.
	tokenKey = "berth.token"
	// listenersKey lists the listeners that an Envoy wants.
	listenersKey = "berth.listeners"
)

// Target is a port of a service. Its text, SERVICE:PORT or SERVICE:PORT/udp, is
// the name of its cluster and endpoints, and of a gRPC client's listener and route.
type Target struct {
	Service string
	// Port is a name or alias. Empty means each claim's first port.
	Port     string
	Protocol api.Protocol
}

// ParseTarget reads the text of a Target.
func ParseTarget(text string) (Target, error) {
	t := Target{Protocol: api.TCP}
	text, udp := strings.CutSuffix(text, "/udp")
	if udp {
		t.Protocol = api.UDP
	}
	var named bool
	t.Service, t.Port, named = strings.Cut(text, ":")
	if err := api.CheckName("service", t.Service); err != nil || !named {
		return t, err
	}
	return t, api.CheckShortName("port", t.Port)
}

func (t Target) String() string {
	text := t.Service
	if t.Port != "" {
		text += ":" + t.Port
	}
	if t.Protocol == api.UDP {
		text += "/udp"
	}
	return text
}

// Listener is a socket of an Envoy. Its text, which is also its name, is
// http://ADDR for one that routes by Host header to every service, and
// tcp://ADDR=SERVICE:PORT or udp://ADDR=SERVICE:PORT for one that forwards.
type Listener struct {
	Address netip.AddrPort
	// To is the zero Target for an HTTP listener.
	To Target
}

// DefaultListener is for an Envoy that asks for none. It is on loopback, since
// a proxy would carry outsiders past a range's sources.
const DefaultListener = "http://127.0.0.1:10000"

// ParseListener reads the text of a Listener.
func ParseListener(text string) (l Listener, err error) {
	scheme, rest, _ := strings.Cut(text, "://")
	address, to, forwards := strings.Cut(rest, "=")
	l.Address, err = netip.ParseAddrPort(address)
	known := scheme == "http" && !forwards || (scheme == "tcp" || scheme == "udp") && forwards
	if err != nil || l.Address.Port() == 0 || !known || strings.Contains(to, "/") {
		return l, fmt.Errorf("listener %.100q is not http://IP:PORT, tcp://IP:PORT=SERVICE:PORT or udp://IP:PORT=SERVICE:PORT", text)
	}
	if forwards {
		if l.To, err = ParseTarget(to); err != nil || l.To.Port == "" {
			return l, fmt.Errorf("listener %.100q must end in =SERVICE:PORT, with the port's name", text)
		}
		l.To.Protocol = api.Protocol(scheme)
	}
	return l, nil
}

func (l Listener) String() string {
	if l.To == (Target{}) {
		return "http://" + l.Address.String()
	}
	return fmt.Sprintf("%s://%s=%s:%s", l.To.Protocol, l.Address, l.To.Service, l.To.Port)
}
