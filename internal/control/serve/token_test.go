package serve_test

import (
	"context"
	"testing"
	"time"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	discoveryv3 "github.com/envoyproxy/go-control-plane/envoy/service/discovery/v3"
	"github.com/envoyproxy/go-control-plane/pkg/resource/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/control/serve"
	"github.com/berth/berth/internal/testkit/lab"
)

func TestAStreamEndsWithItsToken(t *testing.T) {
	var cfg serve.Config
	s := start(t, &cfg)
	conn := must(grpc.NewClient(cfg.XDS.Addr().String(), grpc.WithTransportCredentials(insecure.NewCredentials())))(t)
	t.Cleanup(func() { _ = conn.Close() })
	token := must(s.Client.CreateToken(t.Context(), api.Token{Name: "brief", Role: api.RoleReader, For: api.Duration(3 * time.Second)}))(t)
	ctx, cancel := context.WithTimeout(metadata.AppendToOutgoingContext(t.Context(), "authorization", "Bearer "+token.Secret), lab.Patience)
	defer cancel()
	stream := must(discoveryv3.NewAggregatedDiscoveryServiceClient(conn).StreamAggregatedResources(ctx))(t)
	must(stream, stream.Send(&discoveryv3.DiscoveryRequest{Node: &corev3.Node{Id: "proxy"}, TypeUrl: resource.ClusterType}))(t)
	must(stream.Recv())(t)
	if _, err := stream.Recv(); status.Code(err) != codes.Unauthenticated {
		t.Errorf("the stream ended with %v", err)
	}
}
