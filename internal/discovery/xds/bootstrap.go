package xds

import (
	"bytes"
	"cmp"
	"encoding/json"
	"fmt"
	"net"
	"net/netip"
	"strconv"
	"strings"
	"time"

	bootstrapv3 "github.com/envoyproxy/go-control-plane/envoy/config/bootstrap/v3"
	clusterv3 "github.com/envoyproxy/go-control-plane/envoy/config/cluster/v3"
	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	endpointv3 "github.com/envoyproxy/go-control-plane/envoy/config/endpoint/v3"
	tlsv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/transport_sockets/tls/v3"
	upstreamhttpv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/upstreams/http/v3"
	matcherv3 "github.com/envoyproxy/go-control-plane/envoy/type/matcher/v3"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/berth/berth/internal/loopback"
)

// Bootstrap tells an xDS client how to reach a server.
type Bootstrap struct {
	// Server is HOST:PORT or unix:///PATH.
	Server string
	NodeID string
	Token  string
	// CAFile turns TLS on. It is a path on the client's host.
	CAFile string
	// Listeners are for Envoy. None means DefaultListener.
	Listeners []Listener
	// StateOfTheWorld has Envoy use that protocol instead of delta.
	StateOfTheWorld bool
	// Sidecar, if set, makes Envoy that sidecar, with its certificates from the
	// SDS server at Secrets, a unix:///PATH.
	Sidecar *Sidecar
	Secrets string
}

// address checks the server's address. The host is empty for a unix socket.
func (b Bootstrap) address() (host string, address *corev3.Address, err error) {
	if path, ok := strings.CutPrefix(b.Server, "unix://"); ok && strings.HasPrefix(path, "/") {
		if b.CAFile != "" {
			return "", nil, fmt.Errorf("%s takes no TLS; leave the CA out", b.Server)
		}
		return "", &corev3.Address{Address: &corev3.Address_Pipe{Pipe: &corev3.Pipe{Path: path}}}, nil
	}
	host, portText, _ := net.SplitHostPort(b.Server)
	port, err := strconv.ParseUint(portText, 10, 16)
	if err != nil || host == "" || port == 0 {
		return "", nil, fmt.Errorf("xDS server %q is not HOST:PORT or unix:///PATH", b.Server)
	}
	if b.CAFile == "" && !loopback.Is(host) {
		return "", nil, fmt.Errorf("a server off loopback, such as %s, speaks TLS only; give the file with the CA that signed its certificate", b.Server)
	}
	return host, socket(host, uint16(port)), nil
}

// GRPC returns the file that GRPC_XDS_BOOTSTRAP names.
func (b Bootstrap) GRPC() ([]byte, error) {
	if _, _, err := b.address(); err != nil {
		return nil, err
	}
	type credentials struct {
		Type   string            `json:"type"`
		Config map[string]string `json:"config,omitempty"`
	}
	type server struct {
		URI         string        `json:"server_uri"`
		Credentials []credentials `json:"channel_creds"`
		Features    []string      `json:"server_features"`
	}
	var file struct {
		Servers []server `json:"xds_servers"`
		Node    struct {
			ID       string            `json:"id"`
			Metadata map[string]string `json:"metadata,omitempty"`
		} `json:"node"`
	}
	creds := credentials{Type: "insecure"}
	if b.CAFile != "" {
		creds = credentials{Type: "tls", Config: map[string]string{"ca_certificate_file": b.CAFile}}
	}
	file.Servers = []server{{b.Server, []credentials{creds}, []string{"xds_v3"}}}
	file.Node.ID = cmp.Or(b.NodeID, "grpc")
	if b.Token != "" {
		file.Node.Metadata = map[string]string{tokenKey: b.Token}
	}
	return json.MarshalIndent(file, "", "  ")
}

// Envoy returns the file that "envoy -c" takes, as JSON.
func (b Bootstrap) Envoy() ([]byte, error) {
	server, err := b.serverCluster("berth/xds") // no Target has a name like it
	if err != nil {
		return nil, err
	}
	clusters := []*clusterv3.Cluster{server}
	if b.Sidecar != nil {
		secrets, err := Bootstrap{Server: b.Secrets}.serverCluster(SecretsCluster)
		if err != nil {
			return nil, err
		}
		clusters = append(clusters, secrets)
	}
	service := &corev3.GrpcService{TargetSpecifier: &corev3.GrpcService_EnvoyGrpc_{EnvoyGrpc: &corev3.GrpcService_EnvoyGrpc{ClusterName: server.GetName(), Authority: "berth"}}}
	if b.Token != "" {
		service.InitialMetadata = []*corev3.HeaderValue{{Key: "authorization", Value: "Bearer " + b.Token}}
	}
	protocol := corev3.ApiConfigSource_DELTA_GRPC
	if b.StateOfTheWorld {
		protocol = corev3.ApiConfigSource_GRPC
	}
	compact, err := protojson.MarshalOptions{UseProtoNames: true}.Marshal(&bootstrapv3.Bootstrap{
		Node:            b.envoyNode(),
		StaticResources: &bootstrapv3.Bootstrap_StaticResources{Clusters: clusters},
		DynamicResources: &bootstrapv3.Bootstrap_DynamicResources{
			LdsConfig: overADS(), CdsConfig: overADS(),
			AdsConfig: &corev3.ApiConfigSource{
				ApiType: protocol, TransportApiVersion: corev3.ApiVersion_V3,
				GrpcServices: []*corev3.GrpcService{service}, SetNodeOnFirstMessageOnly: true,
			},
		},
	})
	if err != nil {
		return nil, err
	}
	var out bytes.Buffer // protojson's own spacing varies on purpose
	err = json.Indent(&out, compact, "", "  ")
	return out.Bytes(), err
}

func (b Bootstrap) envoyNode() *corev3.Node {
	if b.Sidecar != nil {
		return b.Sidecar.Node()
	}
	list := &structpb.ListValue{}
	for _, l := range b.Listeners {
		list.Values = append(list.Values, structpb.NewStringValue(l.String()))
	}
	if len(list.Values) == 0 {
		list.Values = append(list.Values, structpb.NewStringValue(DefaultListener))
	}
	return &corev3.Node{
		Id: cmp.Or(b.NodeID, "envoy"), Cluster: "berth",
		Metadata: &structpb.Struct{Fields: map[string]*structpb.Value{listenersKey: structpb.NewListValue(list)}},
	}
}

func (b Bootstrap) serverCluster(name string) (*clusterv3.Cluster, error) {
	host, address, err := b.address()
	if err != nil {
		return nil, err
	}
	_, notIP := netip.ParseAddr(host)
	c := &clusterv3.Cluster{
		Name:                 name,
		ClusterDiscoveryType: &clusterv3.Cluster_Type{Type: clusterv3.Cluster_STATIC},
		ConnectTimeout:       durationpb.New(5 * time.Second),
		LoadAssignment: &endpointv3.ClusterLoadAssignment{
			ClusterName: name, Endpoints: []*endpointv3.LocalityLbEndpoints{{LbEndpoints: []*endpointv3.LbEndpoint{lbEndpoint(address)}}},
		},
		TypedExtensionProtocolOptions: httpOptions(keptAliveHTTP2()),
	}
	if host != "" && notIP != nil {
		c.ClusterDiscoveryType, c.DnsLookupFamily = &clusterv3.Cluster_Type{Type: clusterv3.Cluster_STRICT_DNS}, clusterv3.Cluster_V4_PREFERRED
	}
	if b.CAFile != "" {
		c.TransportSocket = transportSocket(b.upstreamTLS(host, notIP == nil))
	}
	return c, nil
}

func keptAliveHTTP2() *upstreamhttpv3.HttpProtocolOptions {
	pings := &corev3.KeepaliveSettings{Interval: durationpb.New(30 * time.Second), Timeout: durationpb.New(10 * time.Second)}
	return &upstreamhttpv3.HttpProtocolOptions{UpstreamProtocolOptions: &upstreamhttpv3.HttpProtocolOptions_ExplicitHttpConfig_{
		ExplicitHttpConfig: &upstreamhttpv3.HttpProtocolOptions_ExplicitHttpConfig{
			ProtocolConfig: &upstreamhttpv3.HttpProtocolOptions_ExplicitHttpConfig_Http2ProtocolOptions{
				Http2ProtocolOptions: &corev3.Http2ProtocolOptions{ConnectionKeepalive: pings},
			},
		},
	}}
}

// upstreamTLS spells out what Envoy would not do by itself: check the server's
// name, offer HTTP/2, and go up to TLS 1.3.
func (b Bootstrap) upstreamTLS(host string, isIP bool) *tlsv3.UpstreamTlsContext {
	name := &tlsv3.SubjectAltNameMatcher{
		SanType: tlsv3.SubjectAltNameMatcher_DNS,
		Matcher: &matcherv3.StringMatcher{MatchPattern: &matcherv3.StringMatcher_Exact{Exact: host}},
	}
	sni := host
	if isIP {
		name.SanType, sni = tlsv3.SubjectAltNameMatcher_IP_ADDRESS, ""
	}
	return &tlsv3.UpstreamTlsContext{Sni: sni, CommonTlsContext: &tlsv3.CommonTlsContext{
		AlpnProtocols: []string{"h2"},
		TlsParams:     &tlsv3.TlsParameters{TlsMaximumProtocolVersion: tlsv3.TlsParameters_TLSv1_3},
		ValidationContextType: &tlsv3.CommonTlsContext_ValidationContext{ValidationContext: &tlsv3.CertificateValidationContext{
			TrustedCa:                 &corev3.DataSource{Specifier: &corev3.DataSource_Filename{Filename: b.CAFile}},
			MatchTypedSubjectAltNames: []*tlsv3.SubjectAltNameMatcher{name},
		}},
	}}
}
