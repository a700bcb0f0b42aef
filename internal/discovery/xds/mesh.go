package xds

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"time"

	clusterv3 "github.com/envoyproxy/go-control-plane/envoy/config/cluster/v3"
	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	listenerv3 "github.com/envoyproxy/go-control-plane/envoy/config/listener/v3"
	rbacv3 "github.com/envoyproxy/go-control-plane/envoy/config/rbac/v3"
	rbacfilterv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/network/rbac/v3"
	tlsv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/transport_sockets/tls/v3"
	matcherv3 "github.com/envoyproxy/go-control-plane/envoy/type/matcher/v3"
	"github.com/envoyproxy/go-control-plane/pkg/resource/v3"
	"github.com/envoyproxy/go-control-plane/pkg/wellknown"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/discovery"
)

const meshConnectWithin = 3 * time.Second

// admit says what a client's wildcard subscriptions stand for, or refuses it. A
// sidecar gets the listeners that its node metadata lists, and their clusters.
func admit(node *corev3.Node, token api.Token) (w wildcards, err error) {
	wanted, ok := node.GetMetadata().GetFields()[sidecarKey]
	if !ok {
		return admitEnvoy(node)
	}
	names := wanted.GetListValue().GetValues()
	if len(names) == 0 || len(names) > api.MaxClaimPorts+1 {
		return w, fmt.Errorf("node metadata %s must list between 1 and %d listeners", sidecarKey, api.MaxClaimPorts+1)
	}
	for _, value := range names {
		name := value.GetStringValue()
		l, ok := parseMeshListener(name)
		if !ok {
			return w, fmt.Errorf("node metadata %s: %.100q is not %sSERVICE/IP:PORT/LOCALPORT or %sSERVICE/LOCALPORT", sidecarKey, name, inboundPrefix, outboundPrefix)
		}
		if err := mayRead(token, name); err != nil {
			return w, err
		}
		w.listeners, w.clusters = append(w.listeners, name), append(w.clusters, l.cluster)
	}
	return w, nil
}

// mayRead keeps a service's inbound listener, which holds its policy, to the
// tokens that may claim it. The rest is open to every token, as in the HTTP API.
func mayRead(token api.Token, name string) error {
	if l, ok := parseMeshListener(name); ok && l.inbound {
		return token.MayClaim(l.service)
	}
	return nil
}

// meshResource returns a resource for sidecars, built-in or Envoy, or nil.
func meshResource(v *View, typeURL, name string) proto.Message {
	if l, ok := parseMeshListener(name); ok && typeURL == resource.ListenerType {
		return sidecarListener(v, name, l)
	}
	if port, ok := strings.CutPrefix(name, localPrefix); ok && typeURL == resource.ClusterType {
		if local, ok := parseLoopback(port); ok {
			c := newCluster(name, clusterv3.Cluster_STATIC, meshConnectWithin)
			c.LoadAssignment = assignment(name, []netip.AddrPort{local})
			return c
		}
	}
	if service, ok := strings.CutPrefix(name, upstreamPrefix); ok && api.CheckName("service", service) == nil {
		switch typeURL {
		case resource.ClusterType:
			c := newCluster(name, clusterv3.Cluster_EDS, meshConnectWithin)
			c.TransportSocket = transportSocket(&tlsv3.UpstreamTlsContext{CommonTlsContext: mutualTLS(exactly(service))})
			c.OutlierDetection = &clusterv3.OutlierDetection{
				Consecutive_5Xx: wrapperspb.UInt32(1), BaseEjectionTime: durationpb.New(10 * time.Second), MaxEjectionPercent: wrapperspb.UInt32(50),
			}
			return c
		case resource.EndpointType:
			return assignment(name, sidecarAddresses(v.Instances(service)))
		}
	}
	return nil
}

// sidecarAddresses leaves out other systems' sidecars, which have other identities.
func sidecarAddresses(instances []discovery.Instance) []netip.AddrPort {
	var addresses []netip.AddrPort
	for _, in := range instances {
		for _, p := range in.Ports {
			if to, ok := in.Dial(p, discovery.Private); ok && p.Sidecar && in.Mesh != nil {
				addresses = append(addresses, to)
			}
		}
	}
	return discovery.Distinct(addresses)
}

func sidecarListener(v *View, name string, l meshListener) *listenerv3.Listener {
	chain, proxy := &listenerv3.FilterChain{}, newTCPProxy(l.cluster)
	if l.inbound {
		// The handshake has to decide. Envoy's RBAC filter waits for the caller's first
		// byte, so a silent caller would hear a program that speaks first. The filter
		// stays, since built-in sidecars read the policy from it.
		allowed := callers(v.Policy(l.service))
		chain.TransportSocket = transportSocket(&tlsv3.DownstreamTlsContext{RequireClientCertificate: wrapperspb.Bool(true), CommonTlsContext: mutualTLS(allowed...)})
		chain.Filters = append(chain.Filters, networkFilter(wellknown.RoleBasedAccessControl, &rbacfilterv3.RBAC{StatPrefix: "berth", Rules: allowOnly(allowed)}))
	} else {
		proxy.MaxConnectAttempts = wrapperspb.UInt32(5)
	}
	chain.Filters = append(chain.Filters, networkFilter(wellknown.TCPProxy, proxy))
	return newTCPListener(name, l.address, chain)
}

// callers lists whom a policy allows. It sorts them, since Envoy drains a
// listener's connections at any change.
func callers(policy api.ServicePolicy, narrowed bool) (allowed []*matcherv3.StringMatcher) {
	if !narrowed {
		return []*matcherv3.StringMatcher{anyService()}
	}
	for _, service := range slices.Sorted(slices.Values(policy.AllowFrom)) {
		allowed = append(allowed, exactly(service))
	}
	return allowed
}

// allowOnly renders RBAC rules. Rules that allow without any policy allow nobody.
func allowOnly(allowed []*matcherv3.StringMatcher) *rbacv3.RBAC {
	rule := &rbacv3.Policy{Permissions: []*rbacv3.Permission{{Rule: &rbacv3.Permission_Any{Any: true}}}}
	for _, id := range allowed {
		rule.Principals = append(rule.Principals, &rbacv3.Principal{Identifier: &rbacv3.Principal_Authenticated_{
			Authenticated: &rbacv3.Principal_Authenticated{PrincipalName: id},
		}})
	}
	rules := &rbacv3.RBAC{Action: rbacv3.RBAC_ALLOW}
	if len(rule.Principals) > 0 {
		rules.Policies = map[string]*rbacv3.Policy{"allowFrom": rule}
	}
	return rules
}

func exactly(service string) *matcherv3.StringMatcher {
	return &matcherv3.StringMatcher{MatchPattern: &matcherv3.StringMatcher_Exact{Exact: api.ServiceID(service)}}
}

func anyService() *matcherv3.StringMatcher {
	return &matcherv3.StringMatcher{MatchPattern: &matcherv3.StringMatcher_Prefix{Prefix: api.ServiceID("")}}
}

func transportSocket(tlsContext proto.Message) *corev3.TransportSocket {
	return &corev3.TransportSocket{Name: wellknown.TransportSocketTLS, ConfigType: &corev3.TransportSocket_TypedConfig{TypedConfig: pack(tlsContext)}}
}

func mutualTLS(peers ...*matcherv3.StringMatcher) *tlsv3.CommonTlsContext {
	if len(peers) == 0 {
		// Without a name to match, Envoy would take every certificate. No service has the empty name.
		peers = append(peers, exactly(""))
	}
	var names []*tlsv3.SubjectAltNameMatcher
	for _, peer := range peers {
		names = append(names, &tlsv3.SubjectAltNameMatcher{SanType: tlsv3.SubjectAltNameMatcher_URI, Matcher: peer})
	}
	return &tlsv3.CommonTlsContext{
		TlsParams:                      &tlsv3.TlsParameters{TlsMinimumProtocolVersion: tlsv3.TlsParameters_TLSv1_3, TlsMaximumProtocolVersion: tlsv3.TlsParameters_TLSv1_3},
		TlsCertificateSdsSecretConfigs: []*tlsv3.SdsSecretConfig{localSecret(IdentitySecret)},
		ValidationContextType: &tlsv3.CommonTlsContext_CombinedValidationContext{CombinedValidationContext: &tlsv3.CommonTlsContext_CombinedCertificateValidationContext{
			ValidationContextSdsSecretConfig: localSecret(TrustSecret),
			DefaultValidationContext:         &tlsv3.CertificateValidationContext{MatchTypedSubjectAltNames: names},
		}},
	}
}

// localSecret has Envoy ask on its own host, so that no key passes through Berth's servers.
func localSecret(name string) *tlsv3.SdsSecretConfig {
	service := &corev3.GrpcService{TargetSpecifier: &corev3.GrpcService_EnvoyGrpc_{EnvoyGrpc: &corev3.GrpcService_EnvoyGrpc{ClusterName: SecretsCluster, Authority: "berth"}}}
	return &tlsv3.SdsSecretConfig{Name: name, SdsConfig: &corev3.ConfigSource{
		ResourceApiVersion: corev3.ApiVersion_V3,
		ConfigSourceSpecifier: &corev3.ConfigSource_ApiConfigSource{ApiConfigSource: &corev3.ApiConfigSource{
			ApiType: corev3.ApiConfigSource_GRPC, TransportApiVersion: corev3.ApiVersion_V3, GrpcServices: []*corev3.GrpcService{service},
		}},
	}}
}
