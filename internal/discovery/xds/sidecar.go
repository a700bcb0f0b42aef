package xds

import (
	"fmt"
	"net/netip"
	"strconv"
	"strings"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/berth/berth/api"
)

// sidecarKey, in a client's node metadata, lists the listeners of a sidecar.
const sidecarKey = "berth.sidecar"

// The names under which Envoy finds its certificates, on a server beside it.
const (
	SecretsCluster = "berth/secrets"
	IdentitySecret = "berth/identity"
	TrustSecret    = "berth/trust"
)

// The names of the mesh's resources start with these.
const (
	inboundPrefix  = "mesh/in/"    // a listener: SERVICE/IP:PORT/LOCALPORT
	outboundPrefix = "mesh/out/"   // a listener: SERVICE/LOCALPORT
	localPrefix    = "mesh/local/" // a cluster: LOCALPORT
	upstreamPrefix = "mesh/to/"    // a cluster and its endpoints: SERVICE
)

// Sidecar is what a mesh proxy says of itself.
type Sidecar struct {
	Claim, Service string
	// Listen is where it takes mutual TLS, and Local the loopback port behind it.
	Listen    netip.AddrPort
	Local     api.TargetPort
	Upstreams []api.Upstream
}

// SidecarOf returns the sidecar of a granted claim that has Mesh set, on a node with this address.
func SidecarOf(c api.Claim, node netip.Addr) Sidecar {
	behind, _ := c.Port(c.Mesh.Port)
	s := Sidecar{Claim: c.Name, Service: c.Service, Local: behind.Target(), Upstreams: c.Mesh.Upstreams}
	// Not the node's address itself, which may belong to a NAT.
	all := netip.IPv4Unspecified()
	if node.Is6() {
		all = netip.IPv6Unspecified()
	}
	for _, p := range c.Ports {
		if p.Sidecar {
			s.Listen = netip.AddrPortFrom(all, uint16(p.Target()))
			break
		}
	}
	return s
}

// Node returns what the sidecar sends with its first request.
func (s Sidecar) Node() *corev3.Node {
	list := &structpb.ListValue{Values: []*structpb.Value{
		structpb.NewStringValue(fmt.Sprintf("%s%s/%s/%d", inboundPrefix, s.Service, s.Listen, s.Local)),
	}}
	for _, u := range s.Upstreams {
		list.Values = append(list.Values, structpb.NewStringValue(fmt.Sprintf("%s%s/%d", outboundPrefix, u.Service, u.LocalPort)))
	}
	return &corev3.Node{Id: s.Claim, Cluster: s.Service, Metadata: &structpb.Struct{Fields: map[string]*structpb.Value{sidecarKey: structpb.NewListValue(list)}}}
}

// meshListener is a sidecar's listener, as its name spells it out.
type meshListener struct {
	inbound bool
	// service is the sidecar's own if inbound, and else the upstream.
	service string
	address netip.AddrPort
	cluster string
}

func parseMeshListener(name string) (l meshListener, ok bool) {
	rest, inbound := strings.CutPrefix(name, inboundPrefix)
	parts := strings.Split(strings.TrimPrefix(rest, outboundPrefix), "/")
	local, ok := parseLoopback(parts[len(parts)-1])
	if l.service = parts[0]; !ok || api.CheckName("service", l.service) != nil {
		return l, false
	}
	if !inbound {
		l.address, l.cluster = local, upstreamPrefix+l.service
		return l, len(parts) == 2 && strings.HasPrefix(name, outboundPrefix)
	}
	if len(parts) != 3 {
		return l, false
	}
	l.inbound, l.cluster = true, localPrefix+parts[2]
	l.address, _ = netip.ParseAddrPort(parts[1])
	return l, l.address.Port() != 0 && l.address.Addr().Zone() == ""
}

func parseLoopback(port string) (netip.AddrPort, bool) {
	n, err := strconv.ParseUint(port, 10, 16)
	return netip.AddrPortFrom(netip.AddrFrom4([4]byte{127, 0, 0, 1}), uint16(n)), err == nil && n != 0
}
