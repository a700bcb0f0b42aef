package relaytest

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	discoveryv3 "github.com/envoyproxy/go-control-plane/envoy/service/discovery/v3"
	"github.com/envoyproxy/go-control-plane/pkg/resource/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/metadata"
)

// Proxies are ADS clients that ask for clusters, their endpoints and then
// listeners, and subscribe again, with the versions that they have, whenever their stream ends. Each has a
// connection and a Consul token of its own.
type Proxies struct {
	// Bearer, if set, is sent as Berth's token.
	Bearer string
	// Extensions is how many extensions each proxy lists. An Envoy lists some hundreds.
	Extensions int

	started                      int
	configured, ended, listeners atomic.Int64
}

// Dial returns a plain connection that lasts until the test ends.
func Dial(t testing.TB, target string) *grpc.ClientConn {
	t.Helper()
	conn, err := grpc.NewClient(target, grpc.WithTransportCredentials(insecure.NewCredentials()), grpc.WithReadBufferSize(0))
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = conn.Close() })
	return conn
}

// Start runs n more proxies until the test ends.
func (p *Proxies) Start(t testing.TB, target string, n int) {
	var running sync.WaitGroup
	t.Cleanup(running.Wait)
	for range n {
		p.started++
		ads := discoveryv3.NewAggregatedDiscoveryServiceClient(Dial(t, target))
		node := &corev3.Node{Id: ProxyID(p.started)}
		for i := range p.Extensions {
			name := fmt.Sprintf("envoy.extensions.filters.http.example%d", i)
			node.Extensions = append(node.Extensions, &corev3.Extension{Name: name, Category: "envoy.filters.http", TypeUrls: []string{name + ".v3.Config"}})
		}
		running.Go(func() {
			for has := (versions{}); t.Context().Err() == nil; {
				p.subscribe(t.Context(), ads, node, has)
				p.ended.Add(1)
				time.Sleep(20 * time.Millisecond)
			}
		})
	}
}

// versions are those of a proxy's resources, by type and name.
type versions map[string]map[string]string

func (v versions) note(response *discoveryv3.DeltaDiscoveryResponse) {
	byName := v[response.GetTypeUrl()]
	if byName == nil {
		byName = map[string]string{}
		v[response.GetTypeUrl()] = byName
	}
	for _, r := range response.GetResources() {
		byName[r.GetName()] = r.GetVersion()
	}
	for _, name := range response.GetRemovedResources() {
		delete(byName, name)
	}
}

func (p *Proxies) subscribe(ctx context.Context, ads discoveryv3.AggregatedDiscoveryServiceClient, node *corev3.Node, has versions) {
	ctx = metadata.AppendToOutgoingContext(ctx, "x-consul-token", TokenOf(node.GetId()), "authorization", "Bearer "+p.Bearer)
	stream, err := ads.DeltaAggregatedResources(ctx, grpc.WaitForReady(true))
	if err != nil {
		return
	}
	ask := func(req *discoveryv3.DeltaDiscoveryRequest) {
		req.InitialResourceVersions = has[req.GetTypeUrl()]
		_ = stream.Send(req) // a failure shows in Recv
	}
	ask(&discoveryv3.DeltaDiscoveryRequest{Node: node, TypeUrl: resource.ClusterType})
	configured := sync.OnceFunc(func() {
		p.configured.Add(1)
		context.AfterFunc(stream.Context(), func() { p.configured.Add(-1) })
	})
	for {
		response, err := stream.Recv()
		if err != nil {
			return
		}
		_ = stream.Send(&discoveryv3.DeltaDiscoveryRequest{TypeUrl: response.GetTypeUrl(), ResponseNonce: response.GetNonce()})
		has.note(response)
		switch typeURL := response.GetTypeUrl(); {
		case typeURL == resource.ListenerType:
			p.listeners.Add(int64(len(response.GetResources())))
			configured()
		case typeURL == resource.ClusterType && len(has[typeURL]) > 0:
			ask(&discoveryv3.DeltaDiscoveryRequest{TypeUrl: resource.EndpointType, ResourceNamesSubscribe: slices.Sorted(maps.Keys(has[typeURL]))[:1]})
		default:
			ask(&discoveryv3.DeltaDiscoveryRequest{TypeUrl: resource.ListenerType})
		}
	}
}

// Listeners returns how many listeners the proxies were sent. Envoy drains its connections at each.
func (p *Proxies) Listeners() int { return int(p.listeners.Load()) }

// Ended returns how many streams the proxies have seen end.
func (p *Proxies) Ended() int { return int(p.ended.Load()) }

// AllConfigured fails unless every proxy has a stream on which it got its listeners.
func (p *Proxies) AllConfigured() error {
	if n := int(p.configured.Load()); n != p.started {
		return fmt.Errorf("%d of %d proxies have their configuration", n, p.started)
	}
	return nil
}
