package xds

import (
	"fmt"
	"net/netip"
	"strings"
	"time"

	clusterv3 "github.com/envoyproxy/go-control-plane/envoy/config/cluster/v3"
	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	endpointv3 "github.com/envoyproxy/go-control-plane/envoy/config/endpoint/v3"
	listenerv3 "github.com/envoyproxy/go-control-plane/envoy/config/listener/v3"
	routev3 "github.com/envoyproxy/go-control-plane/envoy/config/route/v3"
	routerv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/http/router/v3"
	hcmv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/network/http_connection_manager/v3"
	udpproxyv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/udp/udp_proxy/v3"
	upstreamhttpv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/upstreams/http/v3"
	"github.com/envoyproxy/go-control-plane/pkg/resource/v3"
	"github.com/envoyproxy/go-control-plane/pkg/wellknown"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/anypb"
	"google.golang.org/protobuf/types/known/wrapperspb"

	xdscorev3 "github.com/cncf/xds/go/xds/core/v3"
	matcherv3 "github.com/cncf/xds/go/xds/type/matcher/v3"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/discovery"
)

// hostRoutes names the routes of Envoy's HTTP listeners. No Target has a name like it.
const hostRoutes = "berth/hosts"

// admitEnvoy gives an Envoy the listeners that its node metadata lists, and all clusters.
func admitEnvoy(node *corev3.Node) (wildcards, error) {
	wanted, ok := node.GetMetadata().GetFields()[listenersKey]
	if !ok {
		return wildcards{listeners: []string{DefaultListener}, allTargets: true}, nil
	}
	if wanted.GetListValue() == nil {
		return wildcards{}, fmt.Errorf("node metadata %s must be a list", listenersKey)
	}
	w := wildcards{allTargets: true}
	for _, value := range wanted.GetListValue().GetValues() {
		l, err := ParseListener(value.GetStringValue())
		if err != nil {
			return wildcards{}, fmt.Errorf("node metadata %s: %w", listenersKey, err)
		}
		w.listeners = append(w.listeners, l.String())
	}
	return w, nil
}

// buildResource returns a resource, or nil if there is none of this name. It
// depends on its type and name alone, so streams that ask for the same share it.
//
// Every well-formed target exists, if only without endpoints. A gRPC client
// then fails at once instead of waiting for a name, and picks the service up
// when it appears.
func buildResource(v *View, typeURL, name string) proto.Message {
	if m := meshResource(v, typeURL, name); m != nil {
		return m
	}
	if typeURL == resource.RouteType && name == hostRoutes {
		return routesByHost(v.Targets())
	}
	if l, err := ParseListener(name); typeURL == resource.ListenerType && err == nil {
		return envoyListener(name, l)
	}
	target, err := ParseTarget(name)
	if err != nil {
		return nil
	}
	switch typeURL {
	case resource.ListenerType:
		return &listenerv3.Listener{Name: name, ApiListener: &listenerv3.ApiListener{ApiListener: pack(httpManager(name))}}
	case resource.RouteType:
		return &routev3.RouteConfiguration{Name: name, VirtualHosts: []*routev3.VirtualHost{virtualHost(name, "*")}}
	case resource.ClusterType:
		return cluster(target)
	case resource.EndpointType:
		return assignment(name, addressesOf(v.Instances(target.Service), target))
	}
	return nil
}

func addressesOf(instances []discovery.Instance, t Target) []netip.AddrPort {
	var addresses []netip.AddrPort
	for _, in := range instances {
		p, found := in.Port(t.Port)
		if t.Port == "" {
			p, found = discovery.FirstPort(in.Claim, t.Protocol)
		}
		if to, ok := in.Dial(p, discovery.Private); found && ok && p.Protocol.Overlaps(t.Protocol) {
			addresses = append(addresses, to)
		}
	}
	return discovery.Distinct(addresses) // gRPC rejects an address that is listed twice
}

// pack wraps a message so that equal messages give equal bytes, and so equal
// versions on every server.
func pack(m proto.Message) *anypb.Any {
	packed := &anypb.Any{}
	// This fails only for text that is not UTF-8, which names never are.
	_ = anypb.MarshalFrom(packed, m, proto.MarshalOptions{Deterministic: true})
	return packed
}

func overADS() *corev3.ConfigSource {
	return &corev3.ConfigSource{
		ResourceApiVersion:    corev3.ApiVersion_V3,
		ConfigSourceSpecifier: &corev3.ConfigSource_Ads{Ads: &corev3.AggregatedConfigSource{}},
	}
}

func socket(host string, port uint16) *corev3.Address {
	return &corev3.Address{Address: &corev3.Address_SocketAddress{SocketAddress: &corev3.SocketAddress{
		Address: host, PortSpecifier: &corev3.SocketAddress_PortValue{PortValue: uint32(port)},
	}}}
}

func lbEndpoint(address *corev3.Address) *endpointv3.LbEndpoint {
	return &endpointv3.LbEndpoint{HostIdentifier: &endpointv3.LbEndpoint_Endpoint{Endpoint: &endpointv3.Endpoint{Address: address}}}
}

func assignment(name string, addresses []netip.AddrPort) *endpointv3.ClusterLoadAssignment {
	a := &endpointv3.ClusterLoadAssignment{ClusterName: name}
	if len(addresses) == 0 {
		return a
	}
	// gRPC sends nothing to a locality without a name and a weight.
	all := &endpointv3.LocalityLbEndpoints{Locality: &corev3.Locality{Zone: "berth"}, LoadBalancingWeight: wrapperspb.UInt32(1)}
	for _, to := range addresses {
		all.LbEndpoints = append(all.LbEndpoints, lbEndpoint(socket(to.Addr().String(), to.Port())))
	}
	a.Endpoints = []*endpointv3.LocalityLbEndpoints{all}
	return a
}

func httpOptions(o *upstreamhttpv3.HttpProtocolOptions) map[string]*anypb.Any {
	return map[string]*anypb.Any{string(proto.MessageName(o)): pack(o)}
}

func cluster(t Target) *clusterv3.Cluster {
	c := newCluster(t.String(), clusterv3.Cluster_EDS, 5*time.Second)
	if t.Protocol == api.TCP {
		// Speak to the workload as the caller spoke, so that gRPC passes through.
		c.TypedExtensionProtocolOptions = httpOptions(&upstreamhttpv3.HttpProtocolOptions{
			UpstreamProtocolOptions: &upstreamhttpv3.HttpProtocolOptions_UseDownstreamProtocolConfig{
				UseDownstreamProtocolConfig: &upstreamhttpv3.HttpProtocolOptions_UseDownstreamHttpConfig{
					HttpProtocolOptions: &corev3.Http1ProtocolOptions{}, Http2ProtocolOptions: &corev3.Http2ProtocolOptions{},
				},
			},
		})
	}
	return c
}

func virtualHost(clusterName string, domains ...string) *routev3.VirtualHost {
	return &routev3.VirtualHost{Name: clusterName, Domains: domains, Routes: []*routev3.Route{{
		Match: &routev3.RouteMatch{PathSpecifier: &routev3.RouteMatch_Prefix{Prefix: ""}},
		Action: &routev3.Route_Route{Route: &routev3.RouteAction{
			ClusterSpecifier: &routev3.RouteAction_Cluster{Cluster: clusterName},
			// Envoy would cut a stream after 15 s, and a quiet one after five minutes.
			Timeout: never(), IdleTimeout: never(),
		}},
	}}}
}

// routesByHost sends SERVICE.berth to a service's first TCP port, and
// PORT.SERVICE.berth to the others. Envoy rejects all routes for one repeated
// domain, so where two spell the same, a service's own name goes first.
func routesByHost(targets []Target) *routev3.RouteConfiguration {
	domains, taken := map[Target][]string{}, map[string]bool{}
	for _, withPort := range []bool{false, true} {
		for _, t := range targets {
			domain := t.Service + ".berth"
			if withPort {
				domain = t.Port + "." + domain
			}
			if domain = strings.ToLower(domain); t.Protocol == api.TCP && !taken[domain] {
				taken[domain], domains[t] = true, append(domains[t], domain)
			}
		}
	}
	routes := &routev3.RouteConfiguration{Name: hostRoutes, IgnorePortInHostMatching: true}
	for _, t := range targets {
		if len(domains[t]) > 0 {
			routes.VirtualHosts = append(routes.VirtualHosts, virtualHost(t.String(), domains[t]...))
		}
	}
	return routes
}

func httpManager(routes string) *hcmv3.HttpConnectionManager {
	return &hcmv3.HttpConnectionManager{
		StatPrefix:     "berth",
		RouteSpecifier: &hcmv3.HttpConnectionManager_Rds{Rds: &hcmv3.Rds{ConfigSource: overADS(), RouteConfigName: routes}},
		HttpFilters:    []*hcmv3.HttpFilter{{Name: wellknown.Router, ConfigType: &hcmv3.HttpFilter_TypedConfig{TypedConfig: pack(&routerv3.Router{})}}},
	}
}

func envoyListener(name string, l Listener) *listenerv3.Listener {
	var filter *listenerv3.Filter
	switch l.To.Protocol {
	case api.UDP:
		return udpListener(name, l)
	case api.TCP:
		filter = networkFilter(wellknown.TCPProxy, newTCPProxy(l.To.String()))
	default:
		manager := httpManager(hostRoutes)
		manager.UpgradeConfigs = []*hcmv3.HttpConnectionManager_UpgradeConfig{{UpgradeType: "websocket"}}
		// A gRPC client has one connection, on which Envoy would allow 1,024 streams.
		manager.Http2ProtocolOptions = &corev3.Http2ProtocolOptions{MaxConcurrentStreams: unlimited()}
		filter = networkFilter(wellknown.HTTPConnectionManager, manager)
	}
	return newTCPListener(name, l.Address, &listenerv3.FilterChain{Filters: []*listenerv3.Filter{filter}})
}

// udpListener leaves enable_reuse_port on, since an Envoy with several workers rejects it otherwise.
func udpListener(name string, l Listener) *listenerv3.Listener {
	address := socket(l.Address.Addr().String(), l.Address.Port())
	address.GetSocketAddress().Protocol = corev3.SocketAddress_UDP
	return &listenerv3.Listener{Name: name, Address: address, ListenerFilters: []*listenerv3.ListenerFilter{{
		Name: "envoy.filters.udp_listener.udp_proxy", ConfigType: &listenerv3.ListenerFilter_TypedConfig{TypedConfig: pack(udpProxy(l.To))},
	}}}
}

func udpProxy(to Target) *udpproxyv3.UdpProxyConfig {
	route := &xdscorev3.TypedExtensionConfig{Name: "route", TypedConfig: pack(&udpproxyv3.Route{Cluster: to.String()})}
	return &udpproxyv3.UdpProxyConfig{StatPrefix: "berth", RouteSpecifier: &udpproxyv3.UdpProxyConfig_Matcher{
		Matcher: &matcherv3.Matcher{OnNoMatch: &matcherv3.Matcher_OnMatch{OnMatch: &matcherv3.Matcher_OnMatch_Action{Action: route}}},
	}}
}
